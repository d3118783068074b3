"""Frees memory when the node runs short: first the pools' spares, and as a last resort whole sandboxes."""

from collections.abc import Callable

from aenvd._util.files import MIB
from aenvd._util.tasks import logging_failure, task_group
from aenvd.errors import AenvError
from aenvd.host.admission import Admission, Headroom
from aenvd.host.resources import Host
from aenvd.log import log
from aenvd.node.monitors.idleness import idlest_first
from aenvd.sandbox.operations.pause import suspend
from aenvd.sandbox.runners.pool import Runners
from aenvd.sandbox.sandbox import Sandbox

_RELIEF_MARGIN = 1.25
_MAX_SUSPENSIONS_PER_CHECK = 8


def relief_percent(watermark: float) -> float:
    """Hysteresis: pressure begins below a watermark, and ends only once this much is available.

    It stays under 100%, which no node would reach.
    """
    return min(watermark * _RELIEF_MARGIN, (watermark + 100) / 2)


async def _suspend(sandbox: Sandbox, detail: str, is_critical: bool) -> None:
    try:
        await suspend(sandbox, detail, even_if_in_use=is_critical)
    except AenvError as error:
        log.error("could not pause a sandbox to free memory", sandbox=sandbox.id, error=str(error))


class MemoryPressure:
    """Compares the node's free memory with the watermarks in the `memory` section of the configuration.

    Below `balloon_below_percent`, `is_pressed` is true: the pools give up their spares, and the
    `BalloonController` takes guests' caches. Below `pause_below_percent`, the idlest sandboxes are suspended.
    """

    def __init__(
        self, host: Host, runners: Runners, admission: Admission, running: Callable[[], list[Sandbox]]
    ) -> None:
        self.is_pressed = False
        self._pools, self._settings = host.pools, host.config.memory
        self._runners, self._admission, self._running = runners, admission, running

    async def check(self) -> None:
        """Measure the node's free memory and disk once, and act on the memory."""
        await self._admission.measure(self._runners.measure)
        room, watermark = self._admission.memory(), self._settings.balloon_below_percent
        self.is_pressed = room.percent < (relief_percent(watermark) if self.is_pressed else watermark)
        self._pools.suspend(self.is_pressed)
        if room.percent >= self._settings.pause_below_percent:
            return
        if any(spares for spares, _ in self._runners.pool_sizes().values()):
            await self._runners.empty_pools()
        else:
            await self._suspend_idlest(room)

    async def _suspend_idlest(self, room: Headroom) -> None:
        watermark = self._settings.pause_below_percent
        # At half the watermark, sandboxes with open requests are suspended too. That cuts their streams,
        # which is still better than the kernel's OOM killer ending them.
        is_critical = room.percent < watermark / 2
        to_free = room.short_of(relief_percent(watermark))
        detail = f"the node had {max(room.available, 0) // MIB} of {room.total // MIB} MiB of memory left"
        async with task_group() as pauses:
            # The busiest sandbox is always left running: it would only resume into the same shortage.
            for sandbox in idlest_first(self._running())[:-1][:_MAX_SUSPENSIONS_PER_CHECK]:
                if to_free > 0 and (is_critical or not sandbox.activity.is_in_use):
                    to_free -= sandbox.private_memory
                    pauses.start_soon(logging_failure, _suspend, sandbox, detail, is_critical)
