"""The backup and restore commands of docs/operations.md, run as they are written."""

import os
import re
import shlex
import shutil
import subprocess
from pathlib import Path

from e2b import Sandbox, Secret, Volume

from aenvd.client import Branches, Client
from tests.support.daemon import AENVD, SMALL_GUESTS, TIMEOUT
from tests.support.faults import marks
from tests.support.guest.actions import assert_counting, sh, start_counter
from tests.support.servers.internet import empty_internet, resolver
from tests.support.servers.sites import Site
from tests.support.teams import Member

_PAGE = Path(__file__).parents[3] / "docs/operations.md"
# The backup excludes the home's own `deps`, and must not exclude a volume's folder of that name.
_IN_VOLUME = "/aenv/deps/file"


def _break_hard_links(folder):
    """Give the daemon its own copy of each file that it shares with other tests' daemons.

    Those daemons change a shared file's links and attributes, and tar fails if that happens while it reads.
    """
    for path in [path for path in folder.rglob("*") if path.is_file() and path.stat().st_nlink > 1]:
        subprocess.run(["cp", "--archive", path, copy := folder / "copy"], check=True)
        copy.replace(path)


def _follow(heading, daemon, archive_folder):
    """Run the commands under a heading of the page, with `daemon` in place of the installed service."""
    block = re.search(rf"### {heading}\n.*?```sh\n(.*?)```", _PAGE.read_text(), re.DOTALL)[1]
    folders = {"/var/lib/aenv": str(daemon.home), "/root": str(archive_folder)}
    for line in block.replace("\\\n", "").splitlines():
        words = shlex.split(re.sub("|".join(folders), lambda found: folders[found[0]], line))
        paths = [word for word in words if word.startswith("/") and word != os.devnull]
        assert all(path.startswith(tuple(folders.values())) for path in paths), f"{line} is for the real host"
        match words:
            case ["sudo", "systemctl", "stop", "aenvd"]:
                if daemon.running:
                    daemon.stop()
                    _break_hard_links(daemon.home)
            case ["sudo", "systemctl", "start", "aenvd"]:
                daemon.start()
            case ["sudo", "aenvd", *arguments]:
                subprocess.run([*AENVD, *arguments], env=daemon.environment, check=True)
            case ["sudo", "install" | "tar" | "mv" | "mkdir", *_]:
                subprocess.run(words[1:], check=True)
            case _:
                raise AssertionError(f"this test cannot run: {line}")


def _checksums(daemon):
    """The layers' extended attributes. A layer that has lost them still opens, but is no longer checked."""
    return {
        (path.name, name): os.getxattr(path, name)
        for path in daemon.layers.iterdir()
        for name in os.listxattr(path)
    }


def _back_up_destroy_and_restore(daemon, folder):
    _follow("Making a backup", daemon, folder)
    assert (folder / "aenv.tar").stat().st_mode & 0o777 == 0o600
    daemon.stop()
    checksums = _checksums(daemon)
    shutil.rmtree(daemon.home)
    daemon.home.mkdir()  # a new installation has a home, which the restore moves aside
    _follow("Restoring a backup", daemon, folder)
    Path(f"{daemon.home}.old").rmdir()
    assert checksums and _checksums(daemon) == checksums


def test_all_that_a_node_stored_opens_after_a_restore(new_daemon, tmp_path, monkeypatch):
    site = Site(tmp_path)
    monkeypatch.setenv("SSL_CERT_FILE", str(site.authority_path))
    with empty_internet() as new_socket, site.serving(new_socket(), ("", 443)), resolver() as dns_server:
        daemon = new_daemon({**SMALL_GUESTS, "network.dns_servers": [dns_server]})
        team = daemon.api.post("/teams", json={"name": "team"}).raise_for_status().json()
        member = Member(daemon, team["teamID"], team["name"])
        member.api.post("/volumes", json={"name": "teams"}).raise_for_status()
        Volume.create("volume").write_file(_IN_VOLUME, "in a volume", force=True)
        headers = {"Authorization": Secret.fill(Secret.create("token", site.authorization))}
        box = Sandbox.create(
            timeout=3600,
            request_timeout=TIMEOUT,
            volume_mounts={"/data": "volume"},
            network={"rules": {"site.test": [{"transform": {"headers": headers}}]}},
        )
        with Client() as client:
            run = client.run(box, "echo ended; exit 3")
        start_counter(box)
        at_checkpoint = marks.set_mark(daemon, box.sandbox_id)
        checkpoint = Branches(box).checkpoint()
        at_snapshot = marks.set_mark(daemon, box.sandbox_id)
        box.create_snapshot("saved")
        at_pause = marks.set_mark(daemon, box.sandbox_id)
        box.pause()

        _back_up_destroy_and_restore(daemon, tmp_path)

        assert [volume["name"] for volume in member.api.get("/volumes").json()] == ["teams"]
        stored = daemon.api.get(f"/sandboxes/{box.sandbox_id}/runs/{run.id}").json()
        assert (stored["ended"], stored["exitCode"], stored["stdout"]) == ("exited", 3, "ended\n")
        assert_counting(box.connect(timeout=3600))
        assert marks.read_mark(daemon, box.sandbox_id) == at_pause
        assert sh(box, f"cat /data{_IN_VOLUME}") == "in a volume"
        assert sh(box, "curl -s https://site.test/private") == "got 0"  # that page needs the secret
        Branches(box).rollback(checkpoint)
        assert marks.read_mark(daemon, box.sandbox_id) == at_checkpoint
        assert marks.mark_of(daemon, "saved") == at_snapshot
