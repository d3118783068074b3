"""The console shows what is so, offers what can work, and overwrites nothing newer."""

import os
import re
import signal
from contextlib import suppress
from datetime import UTC, datetime

import pytest
from e2b import Sandbox, SandboxException, TimeoutException, Volume
from playwright.sync_api import expect

from tests.support.browser import in_both_browsers, signed_in
from tests.support.daemon import eventually
from tests.support.guest.actions import sh
from tests.support.images import build, busybox, ending_of, publish, start_build
from tests.support.servers.internet import OTHER, PORT, PUBLIC, internet

long = pytest.mark.long
PHONE, TINY = {"width": 360, "height": 640}, {"cpuCount": 1, "memoryMB": 256}


def described(daemon, box):
    return daemon.api.get(f"/sandboxes/{box.sandbox_id}").json()


def post(daemon, box, what, **body):
    return daemon.api.post(f"/sandboxes/{box.sandbox_id}/{what}", json=body).raise_for_status().json()


@in_both_browsers
def test_a_stale_network_form_shows_the_conflict_and_a_fresh_one_keeps_the_rules(daemon, me, box):
    rules = {"api.test": [{"transform": {"headers": {"Key": "value"}}}]}
    me.visit(box, "network")
    newer = {"allow_internet_access": False, "allowOut": ["api.test"], "rules": rules}
    daemon.api.put(f"/sandboxes/{box.sandbox_id}/network", json=newer).raise_for_status()
    before = described(daemon, box)
    me.page.locator("[name=denyOut]").fill("example.test")
    me.press("Save the policy")
    me.is_refused(409, "the policy has changed since this form was opened")
    me.sees(re.compile(r"internet\s*Off"), "#in-force")
    assert described(daemon, box) == before

    me.open_tab("Edit this policy")
    me.page.locator("[name=allowOut]").fill("api.test\nnot a valid entry")
    me.press("Save the policy")
    me.is_refused(400, "Allow, line 2: must be an address")
    me.page.locator("[name=allowOut]").fill("api.test\nmore.test")
    me.press("Save the policy")
    me.sees("Saved the network policy")
    after = described(daemon, box)
    assert after["allowInternetAccess"] is False
    assert after["network"] == {**before["network"], "allowOut": ["api.test", "more.test"], "rules": rules}


@long
def test_a_saved_policy_blocks_traffic_and_keeps_the_egress_proxy(daemon, me, box):
    def reached():
        attempt = '[ -n "$(timeout 5 cat 2>/dev/null < /dev/tcp/$host/%d)" ] && echo $host' % PORT  # noqa: UP031
        return sh(box, f"for host in {PUBLIC} {OTHER}; do {attempt}; done; true").split()

    with internet():
        assert reached() == [PUBLIC, OTHER]
        me.visit(box, "network")
        me.page.get_by_label("Allow access to the internet").uncheck()
        me.page.locator("[name=allowOut]").fill(OTHER)
        me.press("Save the policy")
        me.sees("Saved the network policy")
        assert reached() == [OTHER]

        proxy = {"address": f"{OTHER}:1080", "username": "me"}
        policy = {"egressProxy": {**proxy, "password": "hidden"}}
        daemon.api.put(f"/sandboxes/{box.sandbox_id}/network", json=policy).raise_for_status()
        me.visit(box, "network")
        me.page.locator("[name=denyOut]").fill(PUBLIC)
        me.press("Save the policy")
        me.sees(re.compile(rf"Denied\s*{PUBLIC}"), "#in-force")
        assert described(daemon, box)["network"]["egressProxy"] == proxy


@long
def test_a_resume_after_a_restart_keeps_the_remaining_time(new_daemon, browser):
    daemon, box = new_daemon(), Sandbox.create(timeout=36000, lifecycle={"on_timeout": "kill"})
    daemon.restart()
    with signed_in(browser, daemon.url) as me:
        me.visit(box, "network")
        me.press("Resume")
        me.sees("Is killed")
    left = datetime.fromisoformat(described(daemon, box)["endAt"]) - datetime.now(UTC)
    assert round(left.total_seconds() / 3600) == 10


@long
def test_a_failed_pull_is_listed_after_a_restart_and_more_builds(new_daemon, browser, registry):
    daemon = new_daemon()
    ending_of(daemon, start_build(daemon, "unlucky", fromImage=f"{registry.host}/absent"))
    for number in range(11):
        daemon.api.post("/v3/templates", json={"name": f"later{number}"}).raise_for_status()
    daemon.restart()
    with signed_in(browser, daemon.url) as me:
        me.open_tab("Templates")
        me.open_tab("All builds of the last 7 days")
        me.page.get_by_role("link", name="unlucky").click()
        me.sees("absent", "#build-log")
    first = daemon.api.get("/builds?limit=11")
    rest = daemon.api.get("/builds", params={"nextToken": first.headers["X-Next-Token"]})
    assert rest.json()[0]["name"] == "unlucky"  # any older builds are other tests', in the shared repository


@long
def test_builds_tags_and_suggestions_follow_the_template(daemon, me, registry):
    page, image = me.page, publish(registry, "tiny", busybox())
    old = build(daemon, "tiny:1.0", TINY, fromImage=image)
    page.goto("/console/sandboxes/new")
    offered = page.locator("#choices option").evaluate_all("all => all.map(each => each.value)")
    assert sorted(offered) == ["base", "tiny:1.0"]

    page.goto(f"/console/templates/{old['templateID']}")
    me.press("Remove the tag 1.0")
    new = build(daemon, "tiny:1.0", TINY, fromImage=image)
    page.get_by_role("dialog").get_by_role("button", name="Remove the tag 1.0").click()
    me.is_refused(409, "the tag 1.0 has been set or moved meanwhile")
    me.sees("Untagged", f"#build-{old['buildID']}")

    page.set_viewport_size(PHONE)
    me.answer("Tag", "Add", tags=(tag := "w" * 26))
    remover = page.get_by_role("button", name=f"Remove the tag {tag}")
    remover.evaluate("button => scrollTo(0, button.getBoundingClientRect().top + scrollY - 100)")
    expect(remover).to_be_in_viewport(ratio=1)

    page.goto("/console/templates")
    me.sees("Ready", f"#build-{new['buildID']}")
    page.locator(f"#build-{old['buildID']} a").click()
    me.open_tab("Open the template")
    me.sees(f"{old['buildID'][:8]}, which has no tag", "#layers")
    page.goto("/console/templates")
    daemon.api.delete("/templates/tiny").raise_for_status()
    expect(page.locator("main")).not_to_contain_text("tiny")


@long
def test_variables_are_as_meant_and_the_active_window_sets_the_size(me):
    page = me.page
    page.goto("/console/sandboxes/new")
    page.locator("[name=environment]").fill('export FOO="a b"\nLANG=de_DE.UTF-8')
    me.press("Create")
    me.type('echo "<$FOO|$LANG>"', "<a b|de_DE.UTF-8>")

    narrow = page.context.new_page()
    narrow.set_viewport_size(PHONE)
    narrow.goto(page.url)
    narrow.locator("#terminal[data-state=attached]").click()
    narrow.keyboard.insert_text("echo narrow$((COLUMNS < 60))")
    narrow.keyboard.press("Enter")
    me.sees("narrow1", "#terminal")
    narrow.close()
    me.type("echo wide$(($(stty size | cut -d' ' -f2) > 100))", "wide1")


@long
def test_a_refused_folder_gets_its_reason_and_files_are_renewed(me, box):
    box.files.write("taken/note", "first")
    me.visit(box, "files")
    for name, status, reason in [("taken", 409, "already has something called taken"), ("a/b", 400, "slash")]:
        me.answer("New folder", "Make it", name=name)
        box.files.write(f"added{status}", "")
        me.sees(f"added{status}", "#browser")
        expect(me.page.get_by_role("dialog").get_by_role("alert")).to_contain_text(reason)
        me.forgive(status)
        me.page.keyboard.press("Escape")
    me.open_tab("taken")
    me.open_tab("note")
    me.sees("first", ".source")
    box.files.write("taken/note", "second")
    me.sees("second", ".source")


@long
def test_uploads_replace_keep_the_owner_take_a_folder_and_can_be_cancelled(me, box, tmp_path):
    page = me.page
    sh(box, "cd /home/user; touch $(seq 500); echo old > unlisted; chgrp daemon unlisted", user="root")
    me.visit(box, "files")
    me.upload("unlisted", b"new")
    me.press("Replace")
    me.sees("Uploaded unlisted")
    assert sh(box, "cat unlisted; stat -c ' %U:%G' unlisted") == "new root:daemon"

    box.files.make_dir("empty")
    page.goto(f"{page.url}?path=/home/user/empty")
    (tmp_path / "tree/deep").mkdir(parents=True)
    for name in ("top", "deep/leaf"):
        (tmp_path / "tree" / name).write_text(name)
    page.locator("#chosen-folder").set_input_files(tmp_path / "tree")
    me.sees("Uploaded 2 files")
    assert box.files.read("empty/tree/deep/leaf") == "deep/leaf"

    for name in ("top", "deep/leaf", "added"):
        (tmp_path / "tree" / name).write_text("new")
    for answer, result, contents in (
        ("Cancel", "Nothing was uploaded", "topdeep/leaf"),
        ("Replace", "Uploaded 3 files", "newnewnew"),
    ):
        page.locator("#chosen-folder").set_input_files(tmp_path / "tree")
        for part in ("Replace 2 files?", "tree/top", "tree/deep/leaf"):
            me.sees(part, "#confirm")
        me.press(answer)
        me.sees(result, "#toasts")
        assert sh(box, "cd empty/tree; cat top deep/leaf; [ ! -e added ] || cat added") == contents

    sh(box, "cd empty; touch $(seq 12)")
    many = [{"name": str(number + 1), "mimeType": "text/plain", "buffer": b"new"} for number in range(12)]
    page.locator("#chosen-files").set_input_files(many)
    me.sees("These exist already: 1, 2, 3, 4, 5, 6, 7, 8, 9, 10 and 2 more.", "#confirm")
    me.press("Cancel")
    page.route(re.compile("exists.*%2F2$"), lambda route: route.fulfill(status=503, json={"message": "busy"}))
    page.locator("#chosen-files").set_input_files(many)
    me.is_refused(503, "Nothing was uploaded. 2: busy")
    assert sh(box, "cd empty; cat $(seq 12) && rm $(seq 12)") == ""

    with (tmp_path / "large").open("wb") as file:
        file.truncate(4 << 30)
    page.locator("#chosen-files").set_input_files(tmp_path / "large")
    page.wait_for_selector("#toasts progress[value]")
    me.press("Cancel the upload")
    me.sees("It was cancelled")
    eventually(lambda: sh(box, "ls -A empty") == "tree")
    expect(page.locator("#browser tbody th")).to_have_text(["tree"])


@long
def test_the_list_survives_a_double_click_and_a_mixed_selection(daemon, me, box):
    page, other, gone = me.page, Sandbox.create(timeout=3600), Sandbox.create(timeout=3600)
    page.goto("/console/sandboxes")
    page.locator(f"#row-{box.sandbox_id} button").hover()
    page.mouse.down()
    page.mouse.up()
    expect(page.locator(f"[aria-label='Resume {box.sandbox_id}']:not([aria-busy])")).to_be_visible()
    requests = []
    page.on("request", lambda request: requests.append(request.url))
    page.mouse.down(click_count=2)
    page.mouse.up(click_count=2)

    page.get_by_label("Select all on this page").check()
    gone.kill()
    me.sees("No longer listed", f"#row-{gone.sandbox_id}")
    me.press("Kill")
    for each in (box, other, gone):
        me.sees(each.sandbox_id, "#confirm")
    me.press("Cancel")
    me.press("Pause")
    for part in ("Paused 1 sandbox.", "1 was paused already.", "1 was no longer there."):
        me.sees(part)
    assert not [url for url in requests if url.endswith("/resume")]
    expect(page.locator("#sandboxes .badge")).to_have_text(["Paused"] * 2)
    expect(page.locator("#selection")).to_be_hidden()

    page.get_by_label("Select all on this page").check()
    me.press("Add an hour")
    me.is_refused(409, "2 were paused, and so not extended.")

    page.get_by_label("Select all on this page").check()
    page.get_by_label("Search", exact=True).fill(box.sandbox_id)
    expect(page.locator("#sandboxes tbody th a")).to_have_text([box.sandbox_id])
    expect(page.locator("#selection")).to_be_hidden()
    page.get_by_label("Search", exact=True).clear()
    expect(page.locator("#sandboxes tbody tr")).to_have_count(2)

    page.get_by_label("Select all on this page").check()
    other.kill()
    me.answer("Kill", "Kill")
    me.sees("Killed 1 sandbox. 1 was no longer there.")
    expect(page.locator("#sandboxes tbody tr")).to_have_count(0)


@long
def test_after_a_crash_a_boot_from_disk_is_offered(daemon, me, box):
    with suppress(SandboxException, TimeoutException):
        sh(box, "sync; echo c > /proc/sysrq-trigger", user="root")
    eventually(lambda: daemon.stops(box) == ["guest_panic"])
    me.visit(box)
    me.sees("Choose Boot from its disk", "#connection")
    me.page.goto("/console/sandboxes")
    me.page.get_by_label(f"Select {box.sandbox_id}").check()
    me.press("Resume")
    me.is_refused(409, "choose Boot from its disk")
    me.press(f"Boot {box.sandbox_id} from its disk")
    me.sees("Running", "#sandboxes")


@long
def test_a_port_and_an_upload_say_that_the_sandbox_is_paused(daemon, browser, box, tmp_path):
    with signed_in(browser, f"http://localhost:{daemon.port}") as me:
        me.visit(box, "files")
        with (tmp_path / "large").open("wb") as file:
            file.truncate(4 << 30)
        me.page.locator("#chosen-files").set_input_files(tmp_path / "large")
        me.page.wait_for_selector("#toasts progress[value]")
        box.pause()
        me.sees("large was not uploaded. The sandbox is paused", "#toasts")
        me.sees("Resume", "#paused")
        me.page.goto(f"http://8080-{box.sandbox_id}.localhost:{daemon.port}/")
        me.sees("is paused")
        me.open_tab("Resume it in the console")
        me.page.locator("#paused button").click()
        me.sees("Nothing is listening")
        me.errors[:] = [line for line in me.errors if "Failed to load resource" not in line]


@long
def test_a_server_that_hangs_gets_the_banner(daemon, me):
    os.kill(pid := daemon.pid, signal.SIGSTOP)
    try:
        expect(me.page.locator("#stale")).to_contain_text("may be out of date")
    finally:
        os.kill(pid, signal.SIGCONT)
    expect(me.page.locator("#stale")).to_be_hidden()


@long
def test_the_lineage_offers_only_what_works_and_says_what_it_overwrites(daemon, me, box):
    page = me.page
    me.visit(box, "lineage")
    post(daemon, box, "snapshots", name="on-disk", memory=False)
    post(daemon, box, "snapshots", name="doomed")
    page.locator("#tree b", has_text="on-disk").click()
    me.sees("no saved memory", "#point")
    me.is_not_offered("Roll back")
    page.locator("#tree b", has_text="doomed").click()
    me.sees("Roll back", "#point")
    daemon.api.delete("/templates/doomed").raise_for_status()
    me.sees("no longer kept", "#point")
    me.is_not_offered("Fork from here")

    [child] = box.fork()
    page.locator("#tree b", has_text=child.sandbox_id).click()
    me.press("Copy over this sandbox")
    me.sees(f"{box.sandbox_id} (this page) loses", "#confirm")
    me.sees(f"{child.sandbox_id} (chosen in the tree) is not changed", "#confirm")
    me.press("Cancel")

    me.open_tab("Diff")
    for number in range(6):
        post(daemon, box, "checkpoints", name=f"step{number}")
    me.sees("step5", "[name=from]")
    expect(page.locator("[name=from]")).not_to_contain_text("doomed")

    page.set_viewport_size(PHONE)
    me.visit(box, "lineage")
    page.locator("#tree b", has_text="step0").click()
    expect(page.get_by_role("button", name="Roll back")).to_be_in_viewport(ratio=1)


@long
def test_a_diff_is_right_and_readable(me, box):
    sh(box, "mkdir w; echo grüß > w/naïve; seq 100000 > w/long; seq 400000 > w/too-long")
    me.visit(box, "diff")
    me.page.get_by_label("Under").fill("/home/user/w ")
    me.press("Compare")
    expect(me.page.locator(".patch summary")).to_have_text(["/home/user/w/long", "/home/user/w/naïve"])
    me.sees(re.compile("too-long.*too large to show"), "#left-out")


@long
def test_errors_are_in_the_forms_own_words(daemon, me, box, registry):
    page = me.page
    page.goto("/console/sandboxes/new")
    page.locator("main form").evaluate("form => form.noValidate = true")
    for name, bad, good, words in [
        ("minutes", "99999999999", "5", "Minutes must be between 1 and"),
        ("memory", "9999999", "", "Memory in MiB must be between 128 and"),
    ]:
        page.locator(f"[name={name}]").fill(bad)
        me.press("Create")
        me.is_refused(400, words)
        page.locator(f"[name={name}]").fill(good)
    me.visit(box, "network")
    for server, words in [("1.2.3", "DNS servers, line 1: must be"), (PUBLIC, "as Allow has no domain")]:
        page.locator("[name=dnsServers]").fill(server)
        me.press("Save the policy")
        me.is_refused(400, words)


@long
def test_a_failure_of_tls_is_explained_without_its_source_line(new_daemon, browser):
    with internet(), signed_in(browser, new_daemon().url) as me:
        me.open_tab("Templates")
        me.answer("Pull an image", "Pull", image=f"{PUBLIC}/image")
        me.sees(f"TLS to {PUBLIC} failed")
        expect(me.page.locator("body")).not_to_contain_text("_ssl.c")


@long
def test_a_read_only_key_is_offered_no_change(daemon, browser, new_team):
    member = new_team()
    id = member.create()["sandboxID"]
    with signed_in(browser, daemon.url, member.colleague(readOnly=True).key) as me:
        tabs = [f"sandboxes/{id}{tab}" for tab in ("", "/network", "/lineage", "/processes")]
        for path in ("sandboxes", "templates", "templates/base", *tabs):
            me.page.goto(f"/console/{path}")
            me.sees("Read-only")
            changes = "[form=act], [data-opens], form[method=post] button, a[href*='/new'], [type=checkbox]"
            expect(me.page.locator("main").locator(changes).filter(visible=True)).to_have_count(0)
            expect(me.page.get_by_role("link", name="Nodes")).to_have_count(0)


@long
def test_every_control_of_every_page_is_within_a_phones_width(daemon, me):
    box = Sandbox.create(timeout=3600, metadata={"k" * 60: "v" * 200})
    post(daemon, box, "runs?wait=60", cmd=f"echo {'x' * 300}")
    post(daemon, box, "snapshots", name="s" * 60)
    volume = Volume.create("v" * 60)
    volume.write_file(f"/{'f' * 200}", "")
    daemon.api.post("/secrets", json={"name": "s" * 100, "value": "v"}).raise_for_status()
    sections = "sandboxes sandboxes/new groups templates templates/base builds snapshots"
    sections += " volumes secrets services teams nodes"
    tabs = "timeline files processes ports metrics logs network lineage diff"
    paths = [
        "",
        "teams/default",
        f"volumes/{volume.volume_id}/files",
        *sections.split(),
        *(f"sandboxes/{box.sandbox_id}/{tab}" for tab in tabs.split()),
    ]
    beyond = "all => all.filter(it => it.getBoundingClientRect().right > innerWidth).map(it => it.outerHTML)"
    me.page.set_viewport_size(PHONE)
    found = {}
    for path in paths:
        me.page.goto(f"/console/{path}")
        expect(me.page.locator("main h1")).not_to_have_text(re.compile("Not found|went wrong"))
        found[path] = me.page.locator("button, .button, nav a, input, select").evaluate_all(beyond)
    daemon.api.delete(f"/secrets/{'s' * 100}").raise_for_status()
    assert {path: controls for path, controls in found.items() if controls} == {}
