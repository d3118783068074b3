"""Pools of spares: items that are made ahead of need. Each is handed out once, and is never put back."""

import os
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Hashable, Iterator
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager, contextmanager
from typing import Any, Generic, TypeVar

import trio
from attrs import Factory, define, frozen

from aenvd import metrics
from aenvd._util.tasks import background, despite_cancellation, keep_running, logging_failure, stack_if_bug
from aenvd.log import log

Key = TypeVar("Key", bound=Hashable)
Item = TypeVar("Item")

_BURST_SECONDS = 5
# On a small host, refills wait this long after a user's operation. A sandbox's first command follows its
# start at once, and should not have to share the CPU with a refill.
_SETTLE_SECONDS = 0.25
_REVIEW_SECONDS, _RETRY_SECONDS = 5, 30


@frozen
class PoolBounds:
    """How many spares a pool may hold. A key gets no spares until it has had `min_takes` takes."""

    min_per_key: int = 0  # for each key that has been asked for lately
    max_per_key: int = 0
    max_total: int = 0
    min_takes: int = 1


@frozen(eq=False)
class Spare(Generic[Item]):
    """A pooled item, and the exit stack that destroys it."""

    item: Item
    undo: AsyncExitStack


@define
class _Bucket(Generic[Item]):
    """The spares for one key, and the record of demand that says how many to keep.

    The number to keep is `peak`: the most takes in any recent window of _BURST_SECONDS.
    """

    spares: deque[Spare[Item]] = Factory(deque)
    recent: deque[float] = Factory(deque)
    takes: int = 0
    # The spares being made: for each, the scope that cancels the work, and an event that is set at its end.
    making: dict[trio.CancelScope, trio.Event] = Factory(dict)
    peak: int = 0
    peak_at: float = 0
    retry_at: float = 0

    def note_take(self, peak_lifetime: float) -> None:
        now = trio.current_time()
        self.takes += 1
        self.recent.append(now)
        while self.recent[0] < now - _BURST_SECONDS:
            self.recent.popleft()
        if len(self.recent) >= self.peak or self.peak_at < now - peak_lifetime:
            self.peak, self.peak_at = len(self.recent), now


class Pool(Generic[Key, Item]):
    """Spares of one type, grouped by key. `Pools` refills them in the background."""

    def __init__(
        self,
        pools: "Pools",
        name: str,
        bounds: PoolBounds,
        make: Callable[[Key], AbstractAsyncContextManager[Item]],
        usable: Callable[[Item], bool] = lambda _: True,
        improve: Callable[[Item], Awaitable[None]] | None = None,
    ) -> None:
        """`make(key)` is a context manager that makes one item, and destroys it on exit.

        One task enters it and another leaves it, so it must hold no nursery or cancel scope. `improve` is
        applied only to spares: it is for work that would not be worth a user's wait.
        """
        self.name, self._bounds, self._pools = name, bounds, pools
        self._make, self._usable, self._improve = make, usable, improve
        self._buckets: dict[Key, _Bucket[Item]] = {}
        pools.members.append(self)

    def __len__(self) -> int:
        return sum(len(bucket.spares) for bucket in self._buckets.values())

    def take(self, key: Key) -> Spare[Item] | None:
        """Take a spare if one is ready. The caller must close its `undo`. A miss also counts as demand."""
        if not self._bounds.max_total:
            return None
        bucket = self._buckets.setdefault(key, _Bucket())
        bucket.note_take(self._pools.idle_seconds)
        self._pools.wake()
        spare = next((spare for spare in bucket.spares if self._usable(spare.item)), None)
        if spare:
            bucket.spares.remove(spare)
        metrics.record(("take", self.name, "hit" if spare else "miss", 0))
        return spare

    @asynccontextmanager
    async def acquire(self, key: Key) -> AsyncIterator[Item]:
        """Yield a spare, or a newly made item if there is none. The item is destroyed when the block ends."""
        if spare := self.take(key):
            async with spare.undo:
                yield spare.item
        else:
            async with self._make(key) as item:
                yield item

    def _target(self, bucket: _Bucket[Item]) -> int:
        bounds = self._bounds
        if self._pools.suspended or bucket.takes < bounds.min_takes:
            return 0
        return min(max(bucket.peak, bounds.min_per_key), bounds.max_per_key)

    @property
    def target(self) -> int:
        return min(sum(map(self._target, self._buckets.values())), self._bounds.max_total)

    def next_to_fill(self) -> tuple[Key, _Bucket[Item]] | None:
        """Of the keys that are below their target, the one with the fewest spares, if there is one."""
        buckets, now = self._buckets, trio.current_time()
        held = {key: len(bucket.spares) + len(bucket.making) for key, bucket in buckets.items()}
        short = [
            key for key in held if held[key] < self._target(buckets[key]) and buckets[key].retry_at <= now
        ]
        if not short or sum(held.values()) >= self._bounds.max_total:
            return None
        key = min(short, key=held.__getitem__)
        return key, buckets[key]

    async def fill(self, key: Key, bucket: _Bucket[Item]) -> None:
        bucket.making[scope := trio.CancelScope()] = trio.Event()
        try:
            with scope, metrics.operation(f"refill_{self.name}"):
                async with AsyncExitStack() as undo:
                    item = await undo.enter_async_context(self._make(key))
                    if self._improve:
                        await self._improve(item)
                    if self._buckets.get(key) is bucket:
                        bucket.spares.append(Spare(item, undo.pop_all()))
        except Exception as error:
            log.warning(
                "could not fill a pool", pool=self.name, error=str(error), exc_info=stack_if_bug(error)
            )
            bucket.retry_at = trio.current_time() + _RETRY_SECONDS
        finally:
            bucket.making.pop(scope).set()

    async def _close(self, spares: list[Spare[Item]]) -> None:
        for spare in spares:
            await despite_cancellation(logging_failure(spare.undo.aclose))

    async def forget(self, unwanted: Callable[[Key], bool] = lambda _: True) -> None:
        """Destroy the `unwanted` keys' spares, and make no more until those keys are asked for again."""
        buckets = [self._buckets.pop(key) for key in list(self._buckets) if unwanted(key)]
        unfinished = [fill for bucket in buckets for fill in bucket.making.items()]
        for scope, _ in unfinished:
            scope.cancel()
        await self._close([spare for bucket in buckets for spare in bucket.spares])
        for _, ended in unfinished:
            await despite_cancellation(ended.wait())

    async def trim(self) -> None:
        """Destroy the spares that are unusable, above their key's target, or for a key that has gone idle."""
        long_ago, surplus = trio.current_time() - self._pools.idle_seconds, []
        for key, bucket in list(self._buckets.items()):
            idle = bucket.recent[-1] < long_ago
            usable = [spare for spare in bucket.spares if self._usable(spare.item)]
            kept = [] if idle else usable[: self._target(bucket)]
            surplus += [spare for spare in bucket.spares if spare not in kept]
            bucket.spares = deque(kept)
            if idle:
                del self._buckets[key]
        await self._close(surplus)


class Pools:
    """All of a process's pools. They are refilled only with the CPU that users' operations leave free."""

    def __init__(self, idle_seconds: float, share: int = 1) -> None:
        """This process has one `share`th of the host's CPUs."""
        self.members: list[Pool[Any, Any]] = []  # a pool comes after the pools that its items draw on
        self.idle_seconds = idle_seconds
        self.suspended = False
        self._changed = trio.Event()
        self._working, self._last_work = 0, -_SETTLE_SECONDS
        self._cpus_to_use = max(len(os.sched_getaffinity(0)) // share // 2, 1)

    def wake(self) -> None:
        self._changed.set()

    def suspend(self, suspended: bool) -> None:
        """Suspend or resume the pools. Suspended pools destroy their spares, and make no new ones."""
        if suspended != self.suspended:
            self.suspended = suspended
            self.wake()

    @contextmanager
    def user_operation(self) -> Iterator[None]:
        """Mark the block as an operation that a user waits for, so that refills give way to it."""
        self._working += 1
        try:
            yield
        finally:
            self._working -= 1
            self._last_work = trio.current_time()
            self.wake()

    async def empty(self) -> None:
        for pool in reversed(self.members):
            await pool.forget()

    def _delay(self) -> float:
        """The seconds to wait before a refill may begin. Zero or less means that it may begin now."""
        if self._working >= self._cpus_to_use:
            return _REVIEW_SECONDS
        if self._cpus_to_use == 1:
            return self._last_work + _SETTLE_SECONDS - trio.current_time()
        return 0

    async def _refill(self) -> None:
        while True:
            if self._changed.is_set():
                self._changed = trio.Event()
            changed = self._changed
            for pool in self.members:
                await pool.trim()
            if (delay := self._delay()) <= 0 and await self._fill_one():
                continue
            with trio.move_on_after(delay if delay > 0 else _REVIEW_SECONDS):
                await changed.wait()

    async def _fill_one(self) -> bool:
        for pool in reversed(self.members):
            if gap := pool.next_to_fill():
                await pool.fill(*gap)
                return True
        return False

    @asynccontextmanager
    async def refilling(self, at_once: int) -> AsyncIterator[None]:
        """Refill the pools with up to `at_once` tasks during the block, and empty them when it ends."""
        try:
            async with background() as tasks:
                for _ in range(min(at_once, self._cpus_to_use)):
                    tasks.start_soon(keep_running, self._refill)
                yield
        finally:
            await self.empty()
