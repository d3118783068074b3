"""A process stands in for Firecracker. As vfork's parent, it is uninterruptible until a FIFO opens."""

import os
import subprocess
import sys

import psutil
import pytest
import trio

from aenvd.vm.vmm.blocked_vcpus import wait_for_blocked_vcpus
from tests.support.daemon import eventually

_BLOCK = """
import os, sys
name, fifo = sys.argv[1:]
open("/proc/self/comm", "wb", buffering=0).write(name.encode())
print(flush=True)
os.posix_spawn("/bin/true", ["true"], {}, file_actions=[(os.POSIX_SPAWN_OPEN, 0, fifo, os.O_RDONLY, 0)])
sys.stdin.read()
"""


@pytest.mark.parametrize(("thread", "is_waited_for"), [("fc_vcpu 0", True), ("fc_api", False)])
def test_a_pause_waits_only_for_a_blocked_vcpu(tmp_path, thread, is_waited_for):
    async def returns_within(seconds):
        with trio.move_on_after(seconds) as scope:
            await wait_for_blocked_vcpus(vmm.pid)
        return not scope.cancelled_caught

    os.mkfifo(fifo := tmp_path / "fifo")
    command = [sys.executable, "-c", _BLOCK, thread, fifo]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as vmm:
        try:
            vmm.stdout.readline()
            process = psutil.Process(vmm.pid)
            eventually(lambda: process.children() and process.status() == psutil.STATUS_DISK_SLEEP)
            assert trio.run(returns_within, 0.2) != is_waited_for
        finally:
            fifo.write_text("")
        assert trio.run(returns_within, 60)
