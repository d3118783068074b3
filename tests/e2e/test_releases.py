"""What each earlier release stored opens in this one. It needs the git history."""

import subprocess

import pytest
from e2b import Sandbox, Volume

from aenvd.client import Branches
from tests.support import marks
from tests.support.daemon import AENVD, SMALL_GUESTS, Daemon
from tests.support.guests import assert_counting, sh, start_counter
from tests.support.images import build
from tests.support.releases import RELEASES, unpack


def _store_things(daemon):
    build(
        daemon, "built", fromTemplate="base", steps=[{"type": "RUN", "args": ["echo step > /home/user/made"]}]
    )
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


@pytest.mark.timeout(900)
@pytest.mark.parametrize("release", RELEASES)
@pytest.mark.long
def test_what_it_stored_opens(release, tmp_path, monkeypatch):
    (source := tmp_path / "source").mkdir()
    daemon = Daemon(tmp_path / "home", SMALL_GUESTS)
    daemon.use_in_sdk(monkeypatch)
    daemon.command = [*unpack(release, source), "serve"]
    try:
        box, disk_only = _store_things(daemon.start())
        assert daemon.api.get("/nodes").json()[0]["version"] == release  # so it really was that release
        daemon.stop()
        daemon.command = [*AENVD, "serve"]
        daemon.start()
        subprocess.run([*AENVD, "verify"], env=daemon.environment, check=True)

        assert_counting(box.connect())
        assert marks.read_mark(daemon, box.sandbox_id) == marks.mark_for("paused")
        assert sh(box, "cat /data/file") == "in a volume"
        Branches(box).rollback(*Branches(box).checkpoints())
        assert marks.read_mark(daemon, box.sandbox_id) == marks.mark_for("checkpoint")
        assert marks.mark_of(daemon, "saved") == marks.mark_for("snapshot")
        marks.resume(daemon, disk_only.sandbox_id)
        assert marks.read_mark(daemon, disk_only.sandbox_id) == (None, marks.mark_for("paused").disk)
        assert sh(Sandbox.create("built"), "cat made") == "step"
        assert daemon.take_errors() == []
    finally:
        daemon.dispose()
