"""Works out why an instance ended."""

import signal

from aenvd._util import linux
from aenvd.errors import StorageError
from aenvd.log import log
from aenvd.sandbox.states import Cause
from aenvd.vm.vmm.jail import VmmExited


def _oom_kills_since(count: int) -> bool:
    try:
        return linux.oom_kill_count() > count
    except OSError as error:
        log.warning("cannot tell whether the host ran out of memory", error=str(error))
        return False


def diagnose(error: Exception, oom_kills_before: int) -> tuple[Cause, str]:
    """Work out the cause and the detail to record for the error that ended an instance."""
    if isinstance(error, StorageError):
        return Cause.STORAGE, str(error)
    if not isinstance(error, VmmExited):
        log.error("instance failed", exc_info=error)
    elif error.status == -signal.SIGKILL and _oom_kills_since(oom_kills_before):
        return Cause.HOST_OOM, "the host ran out of memory and killed the VMM"
    elif error.status == 0:
        # The VMM exits with status 0 after both a kernel panic and a reboot. Only the guest's console tells
        # which happened.
        _, panic, rest = error.console.rpartition("Kernel panic")
        if panic:
            return Cause.GUEST_PANIC, (panic + rest).splitlines()[0][:200]
        return Cause.GUEST_SHUTDOWN, "the guest rebooted, halted or powered off"
    return Cause.VMM_CRASH, str(error)
