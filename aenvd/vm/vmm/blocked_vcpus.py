"""Keeps a pause from reaching a Firecracker whose vCPU cannot answer.

A vCPU that waits for a page of remote memory may be beyond the reach of signals. Firecracker gives up on such
a pause after 30 s, and from then on takes each of that vCPU's answers for the answer to the next request.
"""

import os
from contextlib import suppress
from pathlib import Path

import trio

from aenvd.vm.vmm.task_stat import TaskStat

_VCPU_THREAD = b"fc_vcpu "
_FIRST_POLL_SECONDS, _LONGEST_POLL_SECONDS = 0.001, 0.05


def _is_blocked_vcpu(pid: int, thread: str) -> bool:
    with suppress(OSError):
        task = TaskStat.read(Path(f"/proc/{pid}/task/{thread}"))
        return task.name.startswith(_VCPU_THREAD) and task.is_blocked
    return False


async def wait_for_blocked_vcpus(pid: int) -> None:
    """Return once each vCPU has been seen outside an uninterruptible wait, or the VMM has gone.

    There is no deadline here, since a read that waits past the store's stall limit ends the instance.
    """
    threads, delay = [], _FIRST_POLL_SECONDS
    with suppress(OSError):
        threads = os.listdir(f"/proc/{pid}/task")
    while threads := [thread for thread in threads if _is_blocked_vcpu(pid, thread)]:
        await trio.sleep(delay)
        delay = min(2 * delay, _LONGEST_POLL_SECONDS)
