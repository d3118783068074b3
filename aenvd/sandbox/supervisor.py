"""The task that owns a sandbox's current instance. A failure stops here, and goes no further."""

from collections.abc import Callable
from contextlib import AbstractAsyncContextManager

import trio

from aenvd import linux
from aenvd.errors import StorageError
from aenvd.log import log
from aenvd.sandbox.instance import Instance
from aenvd.sandbox.lifecycle import Cause
from aenvd.vm.jail import VmmExited

_SIGKILL = 9


def _diagnose(error: Exception, oom_kills_before: int) -> tuple[Cause, str]:
    if isinstance(error, StorageError):
        return Cause.STORAGE, str(error)
    if not isinstance(error, VmmExited):
        log.error("instance failed", exc_info=error)
    elif error.status == -_SIGKILL and linux.oom_kill_count() > oom_kills_before:
        return Cause.HOST_OOM, "the host ran out of memory and killed the VMM"
    elif error.status == 0:
        # A panic and a reboot both end the VMM cleanly. Only the console tells them apart.
        _, panic, rest = error.console.rpartition("Kernel panic")
        if panic:
            return Cause.GUEST_PANIC, (panic + rest).splitlines()[0][:200]
        return Cause.GUEST_SHUTDOWN, "the guest rebooted or powered off"
    return Cause.VMM_CRASH, str(error)


class Supervisor:
    instance: Instance

    def __init__(self, on_expiry: Callable[[], None], on_failure: Callable[[], None]) -> None:
        self.failure: tuple[Cause, str] | None = None
        self.finished = trio.Event()
        self._on_expiry, self._on_failure = on_expiry, on_failure
        self._lifetime, self._timer = trio.CancelScope(), trio.CancelScope()

    @property
    def alive(self) -> bool:
        return not self.instance.guest.link.closed

    @property
    def expired(self) -> bool:
        return self._expires_at <= trio.current_time()

    def expire_in(self, seconds: float) -> None:
        self._expires_at = self._timer.deadline = trio.current_time() + seconds

    async def run(
        self, starting: AbstractAsyncContextManager[Instance], task_status: trio.TaskStatus[None]
    ) -> None:
        """A failure to start is raised to the starter. A later one is left in `failure`."""
        started, oom_kills = False, linux.oom_kill_count()
        try:
            async with starting as self.instance:
                started = True
                task_status.started()
                with self._lifetime:
                    await self._keep_time()
        except Exception as error:
            if not started:
                raise
            self.failure = _diagnose(error, oom_kills)
            self._on_failure()
        finally:
            self.finished.set()

    async def _keep_time(self) -> None:
        while True:
            with self._timer:
                await trio.sleep_forever()
            self._timer = trio.CancelScope()
            if self.expired:
                self._on_expiry()
            else:
                self._timer.deadline = self._expires_at

    async def stop(self) -> None:
        """Returns once the instance has given back everything that it was lent."""
        self._lifetime.cancel()
        await self.finished.wait()
