"""The time limit on a guest's start, and whose fault it is when that limit passes.

A trainer scores a guest that has hung against the policy. It must not do so with one that the node held up.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import trio

from aenvd.errors import AenvError, GuestError, NodeStalled
from aenvd.snap.block.stalls import STALLED_SHARE
from aenvd.vm.vmm.jail import Jail
from aenvd.vm.vmm.thread_waits import ThreadWaits

# Only the second half of the limit is sampled, so that a usual start reads nothing from /proc.
_SAMPLES = 20
# A guest that hangs by spinning also waits for a CPU on a busy host, so a small share would prove nothing.
_HELD_UP_SHARE = 0.75


class StartDeadline:
    def __init__(
        self, seconds: float, jail: Jail, stalled_seconds: Callable[[], float], tasks: trio.Nursery
    ) -> None:
        self._seconds, self._jail, self._stalled_seconds, self._tasks = seconds, jail, stalled_seconds, tasks
        self._limit, self._sampling = trio.CancelScope(), trio.CancelScope()
        self._sampled_seconds = self._held_up_seconds = self._stalled_before = 0.0

    @contextmanager
    def enforced(self) -> Iterator[None]:
        """Raise GuestError or NodeStalled if the limit passes in the block, before a call of `stop`."""
        with self._limit:
            self.start()
            yield
        if self._limit.cancelled_caught:
            raise self._error()

    def start(self) -> None:
        """Allow the whole limit, from now."""
        self._limit.deadline, self._sampling = trio.current_time() + self._seconds, trio.CancelScope()
        self._sampled_seconds = self._held_up_seconds = 0
        self._stalled_before = self._stalled_seconds()
        self._tasks.start_soon(self._sample, self._sampling)

    def stop(self) -> None:
        self._limit.deadline = math.inf
        self._sampling.cancel()

    async def _sample(self, scope: trio.CancelScope) -> None:
        with scope:
            await trio.sleep(self._seconds / 2)
            earlier, began = self._thread_waits(), trio.current_time()
            while True:
                await trio.sleep(self._seconds / 2 / _SAMPLES)
                waits, ended = self._thread_waits(), trio.current_time()
                self._sampled_seconds += ended - began
                self._held_up_seconds += waits.seconds_since(earlier, ended - began)
                earlier, began = waits, ended

    def _thread_waits(self) -> ThreadWaits:
        return ThreadWaits.of(self._jail.pid) if self._jail.is_alive else ThreadWaits()

    def _error(self) -> AenvError:
        message = f"the guest did not start within {self._seconds:g} s"
        if self._stalled_seconds() - self._stalled_before > STALLED_SHARE * self._seconds:
            return NodeStalled(f"{message}, because it waited for the node's storage")
        # With no sample at all, the host held up this process too.
        if self._held_up_seconds >= _HELD_UP_SHARE * self._sampled_seconds:
            return NodeStalled(f"{message}, because it waited for the host's CPU or memory")
        return GuestError(message)
