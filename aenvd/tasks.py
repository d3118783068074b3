"""Small additions to Trio."""

import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, contextmanager, suppress
from functools import partial
from typing import ParamSpec, TypeVar

import trio

Item = TypeVar("Item")
Params = ParamSpec("Params")
Result = TypeVar("Result")


@asynccontextmanager
async def task_group() -> AsyncIterator[trio.Nursery]:
    """A nursery that raises its first error bare, so that callers can catch it by type."""
    try:
        async with trio.open_nursery() as nursery:
            yield nursery
    except BaseExceptionGroup as group:
        error = group.split(trio.Cancelled)[1]
        if error is None:
            raise
        first: BaseException = error
        while isinstance(first, BaseExceptionGroup):
            first = first.exceptions[0]
        raise first from first.__cause__


@asynccontextmanager
async def background() -> AsyncIterator[trio.Nursery]:
    """A task group whose tasks last only as long as the block."""
    async with task_group() as nursery:
        yield nursery
        nursery.cancel_scope.cancel()


@contextmanager
def deadline(seconds: float, error: Exception) -> Iterator[trio.CancelScope]:
    """Raise `error` if the block takes longer than `seconds`."""
    with trio.move_on_after(seconds) as scope:
        yield scope
    if scope.cancelled_caught:
        raise error


async def in_thread(
    function: Callable[Params, Result], *args: Params.args, **kwargs: Params.kwargs
) -> Result:
    """Run blocking code. Once it has begun it is waited for, even if the caller is cancelled."""
    return await trio.to_thread.run_sync(partial(function, *args, **kwargs))


async def in_abandoned_thread(
    function: Callable[Params, Result], *args: Params.args, **kwargs: Params.kwargs
) -> Result:
    """Run blocking code that leaves nothing behind. A cancelled caller does not wait for it."""
    return await trio.to_thread.run_sync(partial(function, *args, **kwargs), abandon_on_cancel=True)


def in_parallel(function: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
    """For blocking code that has many slow calls to make."""
    with ThreadPoolExecutor(16) as pool:
        return list(pool.map(function, items))


def blocking_sleep(seconds: float) -> None:
    """In a thread that Trio started, this raises Cancelled once the task that waits for it is."""
    end = time.monotonic() + seconds
    while True:
        with suppress(RuntimeError):
            trio.from_thread.check_cancelled()
        if (left := end - time.monotonic()) <= 0:
            return
        time.sleep(min(left, 0.1))


async def despite_cancellation(cleanup: Awaitable[Result]) -> Result:
    with trio.CancelScope(shield=True):
        result = await cleanup
    return result


class Lines:
    """Iterates over a stream's lines. Raises BrokenResourceError at one longer than `limit`."""

    def __init__(self, stream: trio.abc.ReceiveStream, limit: int = 1 << 20) -> None:
        self._stream, self._limit, self._pending = stream, limit, b""

    def __aiter__(self) -> "Lines":
        return self

    async def __anext__(self) -> bytes:
        while b"\n" not in self._pending:
            if len(self._pending) > self._limit:
                raise trio.BrokenResourceError(f"a line is longer than {self._limit} bytes")
            data = await self._stream.receive_some()
            if not data:
                raise StopAsyncIteration
            self._pending += data
        line, _, self._pending = self._pending.partition(b"\n")
        return line
