"""Tests template builds through E2B's SDK."""

import gzip
import os

import httpx
import pytest
from e2b import BuildException, Sandbox, SandboxException, Template, wait_for_file

from aenvd.oci.manifest import host_architecture
from tests.support.daemon import eventually
from tests.support.guest.actions import sh
from tests.support.images import (
    SMALL,
    busybox,
    digest,
    ending_of,
    entry,
    publish,
    put_image,
    start_build,
    tar,
)
from tests.support.servers.services import PASSWORD, USERNAME, password_auth, running_registry

SIZE = {"cpu_count": 1, "memory_mb": 256}


@pytest.fixture
def image(registry):
    return publish(registry, "busybox", busybox())


def _logged_build(template, name, **options):
    lines = []
    Template.build(template, name, on_build_logs=lambda line: lines.append(line.message), **SIZE, **options)
    return lines


def test_every_kind_of_step(daemon, image, tmp_path):
    for name in ("src/a.py", "src/sub dir/b é.py", "one.txt", "two.txt", "run.sh"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(f"echo {name}\n")
    (tmp_path / "run.sh").chmod(0o750)
    os.utime(tmp_path / "run.sh", (0, 1_500_000_000))
    (tmp_path / "src/link").symlink_to("a.py")
    template = (
        Template(file_context_path=tmp_path)
        .from_image(image)
        .set_envs({"PATH": "/app:$PATH", "KEPT": r"\$5 ${UNSET:-or this}"})
        .set_workdir("/app")
        .copy("src", "lib")
        .copy("*.txt", "/texts/", user="app", mode=0o600)
        .copy("run.sh", ".")
        .copy("one.txt", "renamed")
        .run_cmd("sleep 1000 & run.sh > said; echo from the step >&2")
        .set_user("builder")
        .set_workdir("deeper")
        .run_cmd("whoami > who")
        .set_start_cmd("echo $$ > /dev/shm/pid; exec sleep 1000", wait_for_file("/dev/shm/pid"))
    )
    assert "from the step" in _logged_build(template, "team/steps", min_free_disk_mb=17_000)

    box = Sandbox.create("team/steps")
    # Its disk has grown, and ext4 must not be filling the new inode tables with zeros.
    assert {"discard", "noatime", "noinit_itable"} <= set(
        sh(box, "cat /proc/fs/ext4/vda/options; grep vda /proc/mounts | tr , ' '").split()
    )
    assert sh(box, 'whoami; pwd; cat who ../said; echo "$KEPT"').splitlines() == [
        *("builder", "/app/deeper", "builder", "run.sh", "$5 or this")
    ]
    assert sorted(sh(box, "cd /app; find . /texts -type f -o -type l").splitlines()) == [
        *(
            "./deeper/who",
            "./lib/a.py",
            "./lib/link",
            "./lib/sub dir/b é.py",
            "./renamed",
            "./run.sh",
            "./said",
        ),
        *("/texts/one.txt", "/texts/two.txt"),
    ]
    assert sh(box, "stat -c '%a %U' /texts/one.txt; stat -c '%a %Y' /app/run.sh") == "600 app\n750 1500000000"
    assert sh(box, "pidof sleep") == box.files.read("/dev/shm/pid").strip()
    assert int(sh(box, "df -m / | tail -1").split()[3]) >= 17_000
    info = box.get_info()
    assert (info.cpu_count, info.memory_mb, info.name) == (1, 256, "team/steps")
    assert box.commands.list() == []

    # A sandbox of another memory size needs a new boot, which runs the start command again.
    assert sh(Sandbox.create("team/steps", memory_mb=384), "pidof sleep | wc -w") == "1"


@pytest.mark.slow
def test_steps_are_cached_until_one_changes_or_is_forced(daemon, image):
    def stamps(name, second, *, force=False):
        template = Template().from_image(image).run_cmd("cat /proc/sys/kernel/random/uuid > /first")
        template = template.skip_cache() if force else template
        Template.build(
            template.run_cmd(f"cat /proc/sys/kernel/random/uuid > /second # {second}"), name, **SIZE
        )
        box = Sandbox.create(name)
        found = sh(box, "cat /first /second").split()
        box.kill()
        return found

    first, second = stamps("cached", "a")
    assert stamps("again", "a") == [first, second]
    for other in (stamps("changed", "b"), stamps("forced", "a", force=True)):
        assert (other[0] == first, other[1] == second) == (True, False)


@pytest.mark.slow
def test_a_dockerfile_and_a_template_from_a_template_or_a_snapshot(daemon, image):
    dockerfile = f"FROM {image}\nENV A=1\nRUN echo $A > /made\n"
    Template.build(Template().from_dockerfile(dockerfile), "parent", **SIZE)
    box = Sandbox.create("parent")
    box.files.write("unsynced", "2")
    saved = box.create_snapshot().snapshot_id
    Template.build(Template().from_template(saved).run_cmd("cat /made unsynced > both"), "child")
    assert sh(Sandbox.create("child"), "whoami; cat both; echo $A") == "user\n1\n21"


@pytest.mark.slow
def test_names_and_tags(daemon, image):
    def version(reference):
        return sh(Sandbox.create(reference), "echo $VERSION")

    assert not Template.exists("tagged")
    one = Template.build(
        Template().from_image(image).set_envs({"VERSION": "1"}), "tagged:v1", tags=["old"], **SIZE
    )
    two = Template.build(Template().from_image(image).set_envs({"VERSION": "2"}), "tagged", **SIZE)
    assert Template.exists("tagged")
    assert one.template_id == two.template_id
    assert Template.assign_tags("tagged:v1", ["stable"]).build_id == one.build_id
    Template.remove_tags("tagged", ["old", "v1"])
    assert {tag.tag: tag.build_id for tag in Template.get_tags("tagged")} == {
        "default": two.build_id,
        "stable": one.build_id,
    }
    assert [version(each) for each in ("tagged:stable", "tagged", f"{one.template_id}:{one.build_id}")] == [
        *"121"
    ]
    with pytest.raises(Exception, match="must keep one tag"):
        Template.remove_tags("tagged", ["default", "stable"])

    assert daemon.api.patch("/v2/templates/tagged", json={"public": True}).json() == {"names": ["tagged"]}
    assert Template.get_info("tagged").public
    pages = Template.list(limit=1)
    assert [pages.next_items()[0].names, pages.next_items()[0].names, pages.has_next] == [
        ["tagged"],
        ["base"],
        False,
    ]
    assert len(Template.list_builds("tagged").next_items()) == 2
    assert Template.delete("tagged")
    assert not Template.delete("tagged")


@pytest.mark.slow
def test_overlapping_builds_of_one_tag_both_start(daemon, image):
    asked = [daemon.api.post("/v3/templates", json={"name": "both:t", **SMALL}).json() for _ in "12"]
    routes = [f"/templates/{each['templateID']}/builds/{each['buildID']}" for each in asked]
    for number in (1, 0):  # the build that was requested first finishes last
        recipe = {"fromImage": image, "steps": [{"type": "ENV", "args": ["VERSION", str(number)]}]}
        assert daemon.api.post(f"/v2{routes[number]}", json=recipe).status_code == 202
        assert ending_of(daemon, f"{routes[number]}/status")["status"] == "ready"
    ids = [each["buildID"] for each in asked]
    assert [sh(Sandbox.create(f"both:{each}"), "echo $VERSION") for each in (*ids, "t")] == [*"011"]
    assert [each.build_id for each in Template.list_builds("both", tags=["t"]).next_items()] == ids[1:]
    assert Template.list_builds("both", statuses=["error"]).next_items() == []

    def log(**query):
        return daemon.api.get(f"{routes[0]}/logs", params=query).json()["logs"]

    assert log(direction="backward") == log()[::-1] != []
    assert log(level="error") == log(cursor=10**13) == []


def test_a_build_under_way_is_seen_by_its_tag_and_ends_with_its_template(daemon, image):
    steps = [{"type": "RUN", "args": ["sleep 1000"]}]
    route = start_build(daemon, "held:t", SMALL, fromImage=image, steps=steps)
    _, _, template_id, _, build_id, _ = route.split("/")
    # Harbor makes these calls when another of its processes has already begun the build.
    assert [(tag.tag, tag.build_id) for tag in Template.get_tags("held")] == [("t", build_id)]
    with pytest.raises(SandboxException, match="does not exist") as refusal:
        Sandbox.create(f"held:{build_id}")
    assert refusal.value.status_code == 404
    assert daemon.api.get("/templates/aliases/held").json()["templateID"] == template_id
    assert not Template.exists("held:t")

    with pytest.raises(Exception, match="would bring back the tag"):
        Template.remove_tags("held", ["t"])

    assert Template.delete("held")
    assert "was deleted" in ending_of(daemon, route)["reason"]["message"]
    assert not Template.exists("held") and not Template.delete("held")


def test_a_template_that_is_deleted_during_a_build_stays_deleted(daemon, image):
    Template.build(Template().from_image(image), "doomed", **SIZE)
    waiting = daemon.api.post("/v3/templates", json={"name": "doomed", **SMALL}).json()
    route = start_build(daemon, "doomed", SMALL, fromImage=image)
    assert Template.delete("doomed")
    assert "was deleted" in ending_of(daemon, route)["reason"]["message"]
    late = f"/v2/templates/{waiting['templateID']}/builds/{waiting['buildID']}"
    assert "was deleted" in daemon.api.post(late, json={"fromImage": image}).json()["message"]
    assert not Template.exists("doomed")


def test_base_keeps_its_default_tag(daemon):
    Template.assign_tags("base", ["spare"])
    with pytest.raises(Exception, match="cannot be removed"):
        Template.remove_tags("base", ["default"])
    assert daemon.api.delete("/templates/base:default").status_code == 400
    Template.remove_tags("base", ["spare"])
    assert [tag.tag for tag in Template.get_tags("base")] == ["default"]


def _assert_fails(daemon, step, cause, sizes=SMALL, **recipe):
    reason = ending_of(daemon, start_build(daemon, "failed", sizes, **recipe))["reason"]
    assert (reason["step"], cause in reason["message"]) == (step, True), reason
    assert not Template.exists("failed")


def test_a_bad_image_ends_the_build_with_its_cause(daemon, registry):
    other = "arm64" if host_architecture() == "amd64" else "amd64"
    layer = tar(entry("file", os.urandom(50_000)))
    put_image(registry, "cut", [gzip.compress(layer)[:20_000]], [digest(layer)])
    put_image(registry, "lying", [layer], [digest(b"another")])
    bomb = entry("bomb", size=1 << 42)[0].tobuf()
    damaged = tar(entry("file", os.urandom(1000)))
    causes = {
        "unknown:latest was not found": f"{registry.host}/unknown",
        f"wrong architecture: the image is for linux/{other}": publish(
            registry, "other", layer, architecture=other
        ),
        "layer 1 of 1: entry 'file': the archive is truncated": f"{registry.host}/cut",
        "layer 1 of 1: digest mismatch: unpacked": f"{registry.host}/lying",
        "layer 2 of 2: the archive unpacks to more than": publish(registry, "bomb", layer, bomb),
        "layer 1 of 1: digest mismatch: the layer": publish(registry, "damaged", damaged, packer="plain"),
        "is not an image's name": "Not An Image",
        "has not been uploaded": "upload@sha256:" + "0" * 64,
    }
    registry.blob_path(digest(damaged)).write_bytes(damaged[::-1])
    for cause, name in causes.items():
        _assert_fails(daemon, "base", cause, fromImage=name)
    _assert_fails(daemon, "base", "'nope' was not found", fromTemplate="nope")
    _assert_fails(daemon, "base", "cannot shrink", {"diskSizeMB": 1024}, fromTemplate="base")


def test_a_builds_own_credentials(daemon, registry, image, tmp_path):
    with running_registry(tmp_path, registry.storage, password_auth(tmp_path)) as private:
        name = f"{private.host}/busybox"
        wrong = {"type": "registry", "username": USERNAME, "password": "wrong"}
        _assert_fails(daemon, "base", "the credentials are wrong", fromImage=name, fromImageRegistry=wrong)
        _assert_fails(daemon, "base", "it needs credentials", fromImage=name)
        Template.build(Template().from_image(name, username=USERNAME, password=PASSWORD), "private", **SIZE)
    stored = [path for path in daemon.repository.glob("[bdt][ue]*/**/*") if path.is_file()]
    assert len(stored) > 3
    assert not any("pass:w" in path.read_text() for path in [*stored, daemon.log_path])


@pytest.mark.slow
def test_a_failing_step_leaves_the_last_good_build(daemon, image):
    good = Template.build(Template().from_image(image), "kept", **SIZE)
    failing = Template().from_image(image).run_cmd("true").run_cmd("seq 60000; echo it broke; exit 3")
    with pytest.raises(BuildException, match=r"failed to run command 'seq 60000.*exit status 3.*it broke"):
        Template.build(failing, "kept", **SIZE)
    assert [tag.build_id for tag in Template.get_tags("kept")] == [good.build_id]
    [failed] = daemon.api.get("/templates/kept/builds?status=error").json()
    status = daemon.api.get(
        f"/templates/{good.template_id}/builds/{failed['buildID']}/status?logsOffset=25000"
    )
    assert status.json()["logEntries"] == []
    assert status.json()["reason"]["step"] == "2"
    assert status.json()["reason"]["logEntries"][-2]["message"] == "it broke"


@pytest.mark.slow
def test_a_start_that_fails_and_a_shutdown_end_the_build(new_daemon, image):
    daemon = new_daemon({"template.ready_timeout_secs": 2})
    never = {"startCmd": "sleep 100", "readyCmd": "echo not yet; false"}
    _assert_fails(daemon, "finalize", "did not pass within 2 s: failed to run", fromImage=image, **never)
    dies = {"startCmd": "echo no port; exit 7", "readyCmd": "false"}
    _assert_fails(daemon, "finalize", "exit status 7: no port", fromImage=image, **dies)

    as_nobody = [{"type": "RUN", "args": ["id", "who"]}]
    cause = "failed to run command 'id': command failed: unauthenticated: invalid username: 'who'"
    _assert_fails(daemon, "1", cause, fromImage=image, steps=as_nobody)

    steps = [{"type": "RUN", "args": ["echo streamed; sleep 1000"]}]
    route = start_build(daemon, "cut-short", SMALL, fromImage=image, steps=steps)
    eventually(lambda: "streamed" in daemon.api.get(route).json()["logs"])
    daemon.restart()
    reason = ending_of(daemon, route)["reason"]
    assert (reason["step"], reason["message"]) == ("1", "the node shut down")


BAD_RECIPES = {
    "either fromImage or fromTemplate": {},
    "steps[0] is 'EXPOSE'": {"fromImage": "x", "steps": [{"type": "EXPOSE", "args": ["80"]}]},
    "steps[0] is 'ENV' with 1": {"fromImage": "x", "steps": [{"type": "ENV", "args": ["A"]}]},
    "not octal": {"fromImage": "x", "steps": [{"type": "COPY", "args": ["a", "b", "", "9"]}]},
    "steps must be at most 200": {"fromImage": "x", "steps": [{"type": "RUN", "args": ["x"]}] * 201},
    "are incomplete": {"fromImage": "x", "fromImageRegistry": {"type": "gcp"}},
}


def test_bad_requests_are_refused_before_a_build_starts(daemon, image):
    asked = daemon.api.post("/v3/templates", json={"name": "refused", **SMALL}).json()
    route = f"/v2/templates/{asked['templateID']}/builds/{asked['buildID']}"
    for cause, recipe in BAD_RECIPES.items():
        reply = daemon.api.post(route, json=recipe)
        assert (reply.status_code, cause in reply.json()["message"]) == (400, True), reply.text
    assert daemon.api.post("/v3/templates", json={"name": "base"}).status_code == 400
    assert daemon.api.post("/v3/templates", json={"name": "../x"}).status_code == 400

    link = daemon.api.get(f"/templates/{asked['templateID']}/files/abc").json()
    assert httpx.put(link["url"].replace("files-abc", "files-abd"), content=b"x").status_code == 401
    assert httpx.put(link["url"], content=b"not a tar").status_code == 200
    recipe = {"fromImage": image, "steps": [{"type": "COPY", "args": ["a", "/a"], "filesHash": "abc"}]}
    assert [daemon.api.post(route, json=recipe).status_code for _ in range(2)] == [202, 409]
    assert "truncated or corrupt" in ending_of(daemon, f"{route[3:]}/status")["reason"]["message"]
    assert not daemon.api.get(f"/templates/{asked['templateID']}/files/abc").json()["present"]
