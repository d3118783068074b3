"""Queues starts, so that a burst is served at the rate that the host can finish them.

If all the starts of a burst ran at once, each would take as long as the whole burst, and nearly every client
would time out.
"""

import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import trio

from aenvd import metrics
from aenvd._util.fair_queue import FairQueue
from aenvd._util.tasks import background
from aenvd.callers import DEFAULT_TEAM
from aenvd.errors import NodeBusy

# Enough to keep every CPU busy while some starts wait for a disk. It is capped because the daemon does its
# part of every start on a single CPU.
MAX_CONCURRENT_STARTS = min(max(4 * len(os.sched_getaffinity(0)), 8), 64)
# A start that takes longer than this is probably waiting for something other than a CPU, such as a slow
# store or a ready command. It then runs on without a permit, so that it cannot block the queue.
PERMIT_SECONDS = 10


class StartQueue:
    def __init__(self, timeout: float, permits: int = MAX_CONCURRENT_STARTS) -> None:
        self._timeout, self._permits = timeout, FairQueue.with_capacity(permits)

    @property
    def waiting(self) -> int:
        return self._permits.waiting

    @asynccontextmanager
    async def permit(self, team: str = DEFAULT_TEAM) -> AsyncIterator[None]:
        """Wait until a start may begin. Teams take turns. Raises NodeBusy if the wait is too long."""
        ticket = object()

        async def release_when_overdue() -> None:
            await trio.sleep(PERMIT_SECONDS)
            self._permits.leave(ticket)

        try:
            with trio.move_on_after(self._timeout) as waiting, metrics.phase("queue"):
                await self._permits.join(team, ticket).wait()
            if waiting.cancelled_caught:
                metrics.REFUSALS.labels("queue").inc()
                raise NodeBusy(
                    f"this node is busy starting other sandboxes, and this one waited {self._timeout:g} s in "
                    "its queue; try again, or start fewer at once"
                )
            async with background() as timers:
                timers.start_soon(release_when_overdue)
                yield
        finally:
            self._permits.leave(ticket)
