"""What survives a restart or a crash, and the cause that is recorded."""

import os
import signal
import sqlite3
from contextlib import closing, suppress

import pytest
from attrs import evolve
from e2b import Sandbox, SandboxException, SandboxState

from aenvd._util import serialization
from aenvd.sandbox.model import Record
from tests.support.daemon import eventually
from tests.support.guest.actions import (
    assert_counting,
    count,
    read_from_disk,
    sh,
    start_counter,
    write_random,
)


def _assert_only_its_disk_is_left(daemon, sandbox, cause, checksum):
    eventually(lambda: daemon.stops(sandbox) == [cause])
    assert sandbox.get_info().state == SandboxState.PAUSED
    refusal = daemon.api.post(f"/v2/sandboxes/{sandbox.sandbox_id}/connect")
    assert (refusal.status_code, refusal.json()["error_code"]) == (409, "sandbox_memory_lost")
    sandbox.connect(on_resume="reboot")
    assert sh(sandbox, "cat before-capture; cksum < data") == f"early{checksum}"


def _work(sandbox):
    sandbox.files.write("before-capture", "early")
    sh(sandbox, "sync")
    sandbox.fork()[0].kill()
    checksum = write_random(sandbox, "data", 4)
    sh(sandbox, "sync")
    return checksum


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT], ids=lambda number: number.name)
@pytest.mark.slow
def test_a_clean_stop_pauses_what_is_running(new_daemon, number):
    daemon = new_daemon()
    running = Sandbox.create(metadata={"k": "v"})
    checksum = write_random(running, "data", 2)
    start_counter(running)
    reached, saved, [paused] = count(running), running.create_snapshot(), running.fork()
    paused.pause()

    daemon.restart(number)
    assert (daemon.stops(running), daemon.stops(paused)) == (["shutdown"], ["paused"])
    assert running.get_info().metadata == {"k": "v"}
    running.connect()
    paused.connect()
    for sandbox in (running, paused, Sandbox.create(saved.snapshot_id)):
        assert_counting(sandbox, reached)
        assert read_from_disk(sandbox, "cksum < data") == checksum


@pytest.mark.slow
def test_a_clean_stop_leaves_the_latest_files_on_the_disk_for_another_vmm(new_daemon):
    daemon = new_daemon()
    box = Sandbox.create()
    box.files.write("unsynced", "latest")
    daemon.stop()
    with closing(sqlite3.connect(daemon.records)) as database, database:
        [(stored,)] = database.execute("SELECT record FROM sandboxes")
        record = serialization.decode(Record, stored, "the record")
        memory = record.snapshot.memory
        memory = evolve(memory, compatibility=evolve(memory.compatibility, vmm="another 1.0"))
        record = evolve(record, snapshot=evolve(record.snapshot, memory=memory))
        database.execute("UPDATE sandboxes SET record = ?", [serialization.encode(record)])
    refusal = daemon.start().api.post(f"/v2/sandboxes/{box.sandbox_id}/connect")
    assert refusal.json()["error_code"] == "sandbox_memory_incompatible"
    assert box.connect(on_resume="reboot").files.read("unsynced") == "latest"


@pytest.mark.slow
def test_a_killed_node_loses_only_the_memory_of_what_was_running(new_daemon):
    daemon = new_daemon()
    running, paused = Sandbox.create(), Sandbox.create()
    checksum = _work(running)
    start_counter(paused)
    paused.pause()

    daemon.restart(signal.SIGKILL)
    _assert_only_its_disk_is_left(daemon, running, "node_lost", checksum)
    paused.connect()
    assert_counting(paused)


def test_a_killed_vmm_takes_only_its_own_sandbox(daemon, box):
    checksum = _work(box)
    [pid] = daemon.vmm_pids()
    bystander = Sandbox.create()
    os.kill(pid, signal.SIGKILL)
    _assert_only_its_disk_is_left(daemon, box, "vmm_crash", checksum)
    assert sh(bystander, "echo fine") == "fine"


def test_a_killed_block_worker_is_replaced(new_daemon):
    daemon = new_daemon()
    box = Sandbox.create()
    checksum = _work(box)
    [pid] = daemon.worker_pids()
    os.kill(pid, signal.SIGKILL)
    assert read_from_disk(box, "cksum < data") == checksum
    assert daemon.stops(box) == []
    assert "block worker exited" in daemon.take_errors()[0]


_ENDINGS = {
    "panic": ("echo c > /proc/sysrq-trigger", "guest_panic"),
    "reboot": ("echo b > /proc/sysrq-trigger", "guest_shutdown"),
    "poweroff": ("echo o > /proc/sysrq-trigger", "guest_shutdown"),
    "halt": ("python3 -c 'import ctypes; ctypes.CDLL(None).reboot(0xCDEF0123)'", "guest_shutdown"),
}


@pytest.mark.parametrize(("script", "cause"), _ENDINGS.values(), ids=_ENDINGS)
def test_a_guest_that_ends_itself(daemon, box, script, cause):
    checksum = _work(box)
    with suppress(SandboxException):
        sh(box, script, user="root")
    _assert_only_its_disk_is_left(daemon, box, cause, checksum)


def test_a_snapshot_that_cannot_be_stored_loses_nothing(new_daemon):
    daemon = new_daemon()
    box = Sandbox.create()
    checksum = write_random(box, "/dev/shm/memory", 8)
    pins = daemon.repository / "pins"
    pins.rename(daemon.home / "pins")
    pins.touch()
    with pytest.raises(SandboxException, match=r"could not write .* to the repository"):
        box.create_snapshot()
    pins.unlink()
    (daemon.home / "pins").rename(pins)
    assert daemon.take_errors()
    assert sh(Sandbox.create(box.create_snapshot().snapshot_id), "cksum < /dev/shm/memory") == checksum
