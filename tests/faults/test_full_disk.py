"""A node's disk is full during a capture or a guest's write, or is filled by a guest."""

import itertools
import mmap
import os
import struct
import subprocess
from pathlib import Path

import pytest
from e2b import Sandbox

from aenvd.client.errors import PlatformError, error_for
from tests.support.daemon import NO_POOLS, SMALL_GUESTS, TIMEOUT, eventually
from tests.support.faults import marks
from tests.support.faults.power import own_mounts
from tests.support.guest.actions import read_from_disk, sh
from tests.support.guest.runs import fetch, run
from tests.support.skips import skip_if_disk_waits_block_the_vmm

# The disk is made to fill up at every STRIDE-th write of a capture. Set it to 1 to try every write.
STRIDE = int(os.environ.get("AENVD_TEST_STRIDE", "3"))


@pytest.mark.timeout(900)
@pytest.mark.slow
def test_a_capture_that_fails_at_any_write_loses_nothing(new_daemon, tmp_path):
    shim, path = tmp_path / "full_disk.so", tmp_path / "counter"
    subprocess.run(
        ["gcc", "-O2", "-shared", "-fPIC", "-o", shim, Path(__file__).with_name("full_disk.c")], check=True
    )
    path.write_bytes(struct.pack("qq", -1, 0))
    with path.open("r+b") as file:
        counter = memoryview(mmap.mmap(file.fileno(), 0)).cast("q")
    preload = {
        "LD_PRELOAD": str(shim),
        "FULL_DISK_COUNTER": str(path),
        "FULL_DISK_FOLDER": str(tmp_path.parent),
    }
    daemon = new_daemon({**SMALL_GUESTS, **NO_POOLS}, preload)

    for action, least in (("pause", 6), ("snapshots", 20)):
        for writes in itertools.count(1, STRIDE):
            mark = marks.set_mark(daemon, id := marks.create(daemon))
            counter[1], counter[0] = 0, writes
            reply = daemon.api.post(f"/sandboxes/{id}/{action}")
            counter[0] = -1
            if reply.is_error:
                assert reply.status_code == 507, (writes, reply.text)
                assert isinstance(error_for(reply), PlatformError), reply.text
                assert daemon.api.get(f"/sandboxes/{id}").json()["state"] == "running"
                assert marks.read_mark(daemon, id) == mark
                again = marks.ask(daemon, id, action)
            if action == "pause":
                marks.resume(daemon, id)
                assert marks.read_mark(daemon, id) == mark, writes
            else:
                assert (
                    marks.mark_of(daemon, (again if reply.is_error else reply.json())["snapshotID"]) == mark
                ), writes
            daemon.remove_everything()
            if reply.is_success:
                break
        print(f"{action}: about {writes} writes")
        assert writes > least
    assert [line for line in daemon.take_errors() if "Traceback" in line] == []


@pytest.fixture
def small_disk(tmp_path):
    own_mounts()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=800m", "small", tmp_path], check=True)
    yield tmp_path
    subprocess.run(["umount", tmp_path], check=True)


@pytest.fixture
def cramped(small_disk, new_daemon):
    """A daemon that keeps its sandboxes on `small_disk`. It may log errors."""
    daemon = new_daemon({**SMALL_GUESTS, "orchestrator.persisted_sandbox_store_path": str(small_disk)})
    yield daemon
    daemon.take_errors()


@pytest.mark.slow
def test_a_guests_writes_wait_for_room(small_disk, cramped):
    skip_if_disk_waits_block_the_vmm(cramped)
    box = Sandbox.create(timeout=3600)
    checksum = sh(box, "head -c 2M /dev/urandom | tee /dev/shm/data | cksum")
    timed = run(cramped, box, "sleep 3600", timeout=20, wait=0)
    subprocess.run(["dd", "if=/dev/zero", f"of={small_disk}/filler", "bs=1M"], capture_output=True)
    copying = box.commands.run("dd if=/dev/shm/data of=data oflag=direct bs=1M", background=True, timeout=0)
    route = f"/sandboxes/{box.sandbox_id}/snapshots"
    eventually(lambda: "D" in sh(box, "ps -o state= -C dd || true"))
    eventually(lambda: "waiting to write" in cramped.api.post(route).json()["message"])
    eventually(lambda: sh(box, "pgrep -c -f '[s]leep 3600' || true") == "0", 2 * TIMEOUT)
    (small_disk / "filler").unlink()
    assert fetch(cramped, timed)["cause"] == "storage_stalled"
    assert copying.wait().exit_code == 0
    assert read_from_disk(box, "cksum < data") == checksum
    assert "I/O error" not in sh(box, "dmesg", user="root")


@pytest.mark.slow
def test_a_heavy_writer_is_paused_before_the_disk_is_full(cramped):
    box, bystander = Sandbox.create(timeout=3600), Sandbox.create(timeout=3600)
    box.commands.run("dd if=/dev/zero of=endless oflag=direct bs=4M", background=True, timeout=0)
    eventually(lambda: cramped.stops(box) == ["disk_pressure"], 120)
    assert sh(bystander, "echo fine > file; sync; cat file") == "fine"
    bystander.pause()
