"""Real processes, of which one gets almost no CPU and one wants none."""

import os
import subprocess
import time
from contextlib import ExitStack

from aenvd.vm.vmm.thread_waits import ThreadWaits

SPIN = ["sh", "-c", "while :; do :; done"]


def test_a_starved_process_is_held_up_and_a_sleeping_one_is_not():
    with ExitStack() as stack:

        def start(command):
            process = stack.enter_context(subprocess.Popen(command))
            stack.callback(process.kill)
            os.sched_setaffinity(process.pid, {min(os.sched_getaffinity(0))})
            return process.pid

        pids = sleeping, starved, *_ = [start(["sleep", "600"]), *(start(SPIN) for _ in range(10))]
        time.sleep(1)
        earlier, began = {pid: ThreadWaits.of(pid) for pid in pids}, time.monotonic()
        time.sleep(2)
        interval = time.monotonic() - began
        share = {pid: ThreadWaits.of(pid).seconds_since(earlier[pid], interval) / interval for pid in pids}
    assert share[starved] > 0.5 and share[sleeping] < 0.1
    assert ThreadWaits.of(starved) == ThreadWaits()
