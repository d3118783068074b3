"""The ublk server, and the daemon's choice between it and FUSE."""

import fcntl
import mmap
import os
import random
import struct
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import pytest
from e2b import Sandbox

from aenvd._util.files import MIB, opened
from aenvd.host.guest_kit import GuestKit
from aenvd.snap.block import ublk
from aenvd.snap.format.layer import writing_layer
from tests.support.daemon import DISKS, TIMEOUT, eventually
from tests.support.guest.actions import read_from_disk, sh, write_random
from tests.support.page_cache import cached_bytes
from tests.support.prepare import DEPS

needs_ublk = pytest.mark.skipif(DISKS != "ublk", reason="this needs ublk, which `scripts/test --lab` has")

_SIZE, _MARK = 16 * MIB, 7
_ZERO_OUT = 0x127F  # BLKZEROOUT
# A script that serves ublk devices from a separate process, as a block worker does.
_SERVER = """
import sys
from pathlib import Path
from aenvd.snap.block.engine import Engine
from aenvd.snap.format.layer import LocalFile
from aenvd.snap.block.stack import Stack

library, folder, size, *devices = sys.argv[1:]
engine = Engine(Path(library))
for device in devices:
    engine.c.ublk_start(int(device), int(size))
stack = Stack(engine, [LocalFile(Path(folder, "lowest"))], Path(folder, "top"))
engine.c.ublk_attach(int(devices[-1]), stack.pointer)
print("ready", flush=True)
sys.stdin.read()
"""


@contextmanager
def _served(folder, content, count=1):
    """Serve `count` devices. Yields the path of the last, which alone has `content`, and the server."""
    with writing_layer(folder / "lowest", _SIZE) as layer:
        layer.add(0, content)
    library = GuestKit.find(DEPS).block_library
    driver, devices = ublk.Driver(library), []
    ublk.prepare_host()
    with ExitStack() as undo:
        undo.callback(lambda: list(ThreadPoolExecutor(16).map(driver.delete, devices)))
        devices += (driver.add(_MARK) for _ in range(count))
        command = [sys.executable, "-c", _SERVER, library, folder, *map(str, (_SIZE, *devices))]
        server = undo.enter_context(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
        assert server.stdout.readline() == b"ready\n"
        yield ublk.block_path(devices[-1]), server


def _read(fd, offset, length):
    with mmap.mmap(-1, length) as buffer:
        assert os.preadv(fd, [buffer], offset) == length
        return buffer[:]


@needs_ublk
def test_concurrent_requests_act_as_on_a_plain_file(tmp_path):
    model, share = bytearray(random.Random(0).randbytes(_SIZE)), _SIZE // 8

    def work(number):
        chance = random.Random(number)
        for _ in range(60):
            length = 512 * chance.choice([1, 3, 8, 255, 257, 2049])
            offset = number * share + 512 * chance.randrange((share - length) // 512)
            if (action := chance.random()) < 0.3:
                with mmap.mmap(-1, length) as buffer:
                    model[offset : offset + length] = buffer[:] = chance.randbytes(length)
                    os.pwrite(fd, buffer, offset)
            elif action < 0.4:
                fcntl.ioctl(fd, _ZERO_OUT, struct.pack("QQ", offset, length))
                model[offset : offset + length] = bytes(length)
            else:
                if action < 0.7:  # evict the layer, so that the read is passed to a helper thread
                    os.posix_fadvise(lowest, 0, 0, os.POSIX_FADV_DONTNEED)
                assert _read(fd, offset, length) == model[offset : offset + length]

    with (
        _served(tmp_path, bytes(model)) as (device, _),
        opened(device, os.O_RDWR | os.O_DIRECT) as fd,
        opened(tmp_path / "lowest") as lowest,
        ThreadPoolExecutor(8) as threads,
    ):
        assert int(Path(f"/sys/block/{device.name}/mq/0/nr_tags").read_text()) >= 64
        os.fsync(lowest)
        list(threads.map(work, range(8)))
        assert _read(fd, 0, _SIZE) == model


@needs_ublk
def test_there_can_be_over_64_devices_and_a_stop_fails_the_reads_of_a_dead_server(tmp_path):
    with _served(tmp_path, b"x" * 4096, 66) as (device, server), opened(device, os.O_DIRECT) as fd:
        assert _read(fd, 0, 4096) == b"x" * 4096
        server.kill()
        server.wait()
        ublk.Driver(GuestKit.find(DEPS).block_library).stop(int(device.name.removeprefix("ublkb")))
        with suppress(OSError):  # the read fails, or finds that the device has no size any more
            assert os.preadv(fd, [mmap.mmap(-1, 4096)], 0) == 0


@needs_ublk
def test_the_server_yields_to_a_deep_queue_and_not_to_lone_requests(tmp_path):
    def policies():
        return {os.sched_getscheduler(int(thread)) for thread in os.listdir(f"/proc/{server.pid}/task")}

    with _served(tmp_path, b"x" * _SIZE) as (device, server), opened(device, os.O_DIRECT) as fd:
        job = ["--name=deep", f"--filename={device}", "--rw=randread", "--direct=1", "--ioengine=libaio"]
        job += ["--iodepth=32", "--iodepth_batch=32", "--iodepth_batch_complete=32", "--number_ios=128"]
        subprocess.run(["fio", "--thread", *job], check=True, capture_output=True)
        assert os.SCHED_BATCH in policies()
        for _ in range(3):
            assert _read(fd, 0, 4096) == b"x" * 4096
        assert policies() == {os.SCHED_OTHER}


@needs_ublk
def test_a_spare_device_has_no_scheduler(box):
    eventually(
        lambda: any(
            "[none]" in path.read_text() for path in Path("/sys/block").glob("ublkb*/queue/scheduler")
        )
    )


@needs_ublk
def test_a_device_keeps_no_copy_in_the_page_cache(daemon, box):
    checksum = write_random(box, "data", 4)
    box.pause()
    box.connect(timeout=3600)
    write_random(box, "more", 4)
    assert read_from_disk(box, "cat /usr/bin/python3 > /dev/null; cksum < data") == checksum
    [pid] = daemon.vmm_pids()
    with opened(Path(f"/proc/{pid}/root/drive0")) as fd:
        gibibytes = range(0, os.lseek(fd, 0, os.SEEK_END), 1 << 30)
        assert sum(cached_bytes(fd, start, 1 << 30) for start in gibibytes) == 0


def _break_ublk(daemon):
    """Mount /dev/zero over ublk's control device, so that ublk's commands fail as on Linux 6.1."""
    script = '[ ! -e "$0" ] || mount --bind /dev/zero "$0"; exec "$@"'
    daemon.command = ["unshare", "--mount", "sh", "-c", script, ublk.CONTROL, *daemon.command]
    return "needs Linux 6.5" if ublk.CONTROL.exists() else "modprobe ublk_drv"


def test_where_ublk_fails_its_trial_auto_says_why_and_uses_fuse(new_daemon):
    daemon = new_daemon()
    assert daemon.api.get("/nodes").json()[0]["blockDevice"] == DISKS
    daemon.stop()
    reason = _break_ublk(daemon)
    daemon.settings["block.device"] = "auto"
    daemon.start()
    [warning] = (line for line in daemon.log_path.read_text().splitlines() if "go through FUSE" in line)
    assert reason in warning
    assert daemon.api.get("/nodes").json()[0]["blockDevice"] == "fuse"
    sh(box := Sandbox.create(), "echo kept > file")
    box.pause()
    assert read_from_disk(box.connect(), "cat file") == "kept"

    daemon.remove_everything()
    daemon.stop()
    daemon.settings["block.device"] = "ublk"
    daemon.launch()
    assert daemon.process.wait(3 * TIMEOUT) == 1
    assert reason in daemon.log_path.read_text().splitlines()[-1]
