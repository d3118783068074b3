"""What each earlier release stored opens in this one. It needs the git history."""

import subprocess
from contextlib import ExitStack, contextmanager, suppress

import pytest
from e2b import Sandbox, SandboxException, Secret, Volume

from aenvd.client import Branches
from tests.support.daemon import AENVD, SMALL_GUESTS, Daemon, eventually
from tests.support.faults import marks
from tests.support.guest.actions import (
    assert_commands_end_whole,
    assert_counting,
    assert_forks_draw_apart,
    assert_slow_reader_loses_nothing,
    numbers,
    sh,
    start_counter,
)
from tests.support.guest.command_cases import differences_in, outcome
from tests.support.images import build
from tests.support.releases import RELEASES, use_release
from tests.support.servers.internet import empty_internet, resolver
from tests.support.servers.model import REFUSED, Model, ask, exposed, grant
from tests.support.servers.sites import Site
from tests.support.teams import making_teams


def _store_things(daemon):
    build(
        daemon, "built", fromTemplate="base", steps=[{"type": "RUN", "args": ["echo step > /home/user/made"]}]
    )
    daemon.api.patch("/templates/built", json={"public": True}).raise_for_status()
    Volume.create("volume").write_file("/file", "in a volume")
    box = Sandbox.create("built", timeout=3600, volume_mounts={"/data": "volume"})
    start_counter(box)
    marks.set_mark(daemon, box.sandbox_id, "checkpoint")
    Branches(box).checkpoint()
    marks.set_mark(daemon, box.sandbox_id, "snapshot")
    box.create_snapshot("saved")
    marks.set_mark(daemon, box.sandbox_id, "paused")
    [disk_only] = box.fork()
    disk_only.pause(mode="filesystem")
    return box, disk_only


@contextmanager
def _upgraded(release, store, tmp_path, monkeypatch):
    """Yields today's daemon, and what `store` returned when it was given the release's."""
    (source := tmp_path / "source").mkdir()
    daemon = Daemon(tmp_path / "home", SMALL_GUESTS)
    daemon.use_in_sdk(monkeypatch)
    todays_settings = daemon.settings
    use_release(daemon, release, source)
    try:
        stored = store(daemon.start())
        assert daemon.api.get("/nodes").json()[0]["version"] == release  # so it really was that release
        daemon.stop()
        daemon.command, daemon.settings = [*AENVD, "serve"], todays_settings
        yield daemon.start(), stored
        assert daemon.take_errors() == []
    finally:
        daemon.dispose()


@pytest.mark.timeout(900)
@pytest.mark.parametrize("release", RELEASES)
@pytest.mark.long
def test_what_it_stored_opens(release, tmp_path, monkeypatch):
    with _upgraded(release, _store_things, tmp_path, monkeypatch) as (daemon, (box, disk_only)):
        subprocess.run([*AENVD, "verify"], env=daemon.environment, check=True)

        assert [team["name"] for team in daemon.api.get("/teams").json()] == ["default"]
        usage = daemon.api.get("/teams/default/usage").json()["usage"]
        assert usage["paused"] == 2 and usage["storedBytes"] > 0
        with making_teams(daemon) as new_team:
            other = new_team().api
            assert [other.get(path).json() for path in ("/v2/sandboxes", "/snapshots", "/volumes")] == [
                []
            ] * 3
            assert other.get("/templates/built").status_code == 404  # though that release called it public
            assert other.get(f"/sandboxes/{box.sandbox_id}").status_code == 404

        assert_counting(box.connect())
        assert marks.read_mark(daemon, box.sandbox_id) == marks.mark_for("paused")
        assert sh(box, "cat /data/file") == "in a volume"
        Branches(box).rollback(*Branches(box).checkpoints())
        assert marks.read_mark(daemon, box.sandbox_id) == marks.mark_for("checkpoint")
        assert marks.mark_of(daemon, "saved") == marks.mark_for("snapshot")
        marks.resume(daemon, disk_only.sandbox_id)
        assert marks.read_mark(daemon, disk_only.sandbox_id) == (None, marks.mark_for("paused").disk)
        assert sh(Sandbox.create("built"), "cat made") == "step"
        assert sh(Sandbox.create(), "which less") == "/usr/bin/less"  # so `base` has been renewed


def _store_commands(_):
    box = Sandbox.create(timeout=3600)
    box.create_snapshot("saved")
    scripts = ("read; seq $REPLY; touch /tmp/printed", "sleep 801 | cat")
    return box, *(box.commands.run(each, background=True, stdin=True, timeout=0).pid for each in scripts)


def _runs_commands(box):
    with suppress(SandboxException):
        return outcome(box, "nohup sleep 600 & echo launched") == (0, "launched\n", "")
    return False


@pytest.mark.timeout(1800)
@pytest.mark.parametrize("release", RELEASES)
@pytest.mark.long
def test_commands_behave_as_todays_beside_the_agent_that_it_froze(release, tmp_path, monkeypatch):
    with _upgraded(release, _store_commands, tmp_path, monkeypatch) as (daemon, (box, waiting, pipeline)):
        box.connect(timeout=3600)
        assert {each.pid for each in box.commands.list()} == {waiting, pipeline}
        for each in (box, Sandbox.create("saved", timeout=3600), Sandbox.create(timeout=3600)):
            assert outcome(each, "set -e; exit 0", user="user") == (0, "", "")
        assert differences_in(box) == {}
        assert_commands_end_whole(box)
        assert_slow_reader_loses_nothing(box, daemon.restart)
        assert_forks_draw_apart(Sandbox.create("saved", timeout=3600))

        box.commands.send_stdin(waiting, "200000\n")
        eventually(lambda: box.files.exists("/tmp/printed"))
        assert box.commands.connect(waiting).wait().stdout == numbers(200000)
        assert box.commands.kill(pipeline)
        eventually(lambda: sh(box, "pgrep -cfx 'sleep 801' || true") == "0")
        assert Branches(box).diff(path="/usr").changes == []

        with suppress(SandboxException):
            sh(box, "kill -9 -1", user="root")
        eventually(lambda: _runs_commands(box))


def _store_with_the_listening_agents_file_open(_):
    """The old agent's children hold that file by chance, if they are forked while it is being uploaded."""
    box, path = Sandbox.create(timeout=3600), "/dev/.aenv-ports"
    holder = f"until [ -s {path} ]; do sleep 0.1; done; sleep 2"
    sh(box, f"exec 3>> {path}; ({holder}) &> /dev/null &", user="root")
    return box


@pytest.mark.timeout(900)
@pytest.mark.parametrize("release", RELEASES)
@pytest.mark.long
def test_services_reach_a_guest_whose_agent_has_none(release, tmp_path, monkeypatch):
    with (
        _upgraded(release, _store_with_the_listening_agents_file_open, tmp_path, monkeypatch) as (
            daemon,
            box,
        ),
        exposed(Model(), daemon),
    ):
        grant(daemon, box, model=8000).raise_for_status()
        assert ask(box.connect(timeout=3600)) == box.sandbox_id
        [child] = box.fork()
        assert ask(child) == child.sandbox_id
        box.create_snapshot("granted")
        copy = Sandbox.create("granted")
        eventually(lambda: ask(copy) == REFUSED)
        sh(box, "pkill -9 -x .aenv-ports", user="root")
        eventually(lambda: ask(box) == box.sandbox_id)


@pytest.mark.timeout(900)
@pytest.mark.parametrize("release", RELEASES)
@pytest.mark.long
def test_a_guest_that_it_stored_trusts_the_nodes_authority(release, tmp_path, monkeypatch):
    site = Site(tmp_path)
    monkeypatch.setenv("SSL_CERT_FILE", str(site.authority_path))
    with (
        empty_internet() as new_socket,
        site.serving(new_socket(), ("", 443)),
        resolver() as dns_server,
        _upgraded(release, lambda _: Sandbox.create(timeout=3600), tmp_path, monkeypatch) as (daemon, box),
    ):
        daemon.settings["network.dns_servers"] = [dns_server]
        daemon.restart()
        headers = {"Authorization": Secret.fill(Secret.create("token", site.authorization))}
        box.update_network({"rules": {"site.test": [{"transform": {"headers": headers}}]}})
        assert sh(box.connect(), "sudo curl -s https://site.test/private") == "got 0"


def _store_an_allow_list_alone(_):
    return Sandbox.create(timeout=3600, network={"allow_out": ["198.51.100.7"]})


@pytest.mark.timeout(900)
@pytest.mark.long
def test_the_first_releases_open_allow_list_is_reported_and_not_inherited(tmp_path, monkeypatch):
    first = next(iter(RELEASES))
    with _upgraded(first, _store_an_allow_list_alone, tmp_path, monkeypatch) as (daemon, box):
        route = f"/sandboxes/{box.sandbox_id}"
        assert sh(box.connect(), "echo whole") == "whole"
        assert "allow list confines nothing" in daemon.api.get(f"{route}/logs").text
        with pytest.raises(SandboxException, match="a fork would inherit"):
            box.fork()
        rules = {"allowOut": ["198.51.100.7"], "denyOut": ["0.0.0.0/0"]}
        daemon.api.put(f"{route}/network", json=rules).raise_for_status()
        assert sh(*box.fork(), "echo forked") == "forked"


@pytest.mark.timeout(900)
@pytest.mark.parametrize("release", RELEASES)
@pytest.mark.long
def test_its_collector_spares_what_an_upgraded_node_stores_beside_it(release, tmp_path, monkeypatch):
    (source := tmp_path / "source").mkdir()
    shared = {**SMALL_GUESTS, "backend.posix_fs.snapshot_store": str(tmp_path / "repository")}
    old, new = Daemon(tmp_path / "old", shared), Daemon(tmp_path / "new", shared)
    use_release(old, release, source)
    with ExitStack() as undo:
        for daemon in (old, new):
            undo.callback(daemon.dispose)
            daemon.start().use_in_sdk(monkeypatch)
        box = Sandbox.create(timeout=3600)
        job = box.commands.run("echo printed; read", background=True, stdin=True, timeout=0)
        next(iter(job))
        box.create_snapshot("with-output")
        box.create_snapshot("unwanted")
        box.kill()
        new.stop()

        old.api.delete("/templates/unwanted").raise_for_status()  # which makes it collect garbage
        eventually(lambda: "garbage collect" in old.log_path.read_text())
        subprocess.run([*AENVD, "verify"], env=new.environment, check=True)
        new.start()
        assert [each.pid for each in Sandbox.create("with-output").commands.list()] == [job.pid]
