"""Small additions to Trio."""

import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, contextmanager, suppress
from functools import partial
from typing import ParamSpec, TypeVar

import trio

from aenvd.errors import AenvError, is_shortage
from aenvd.log import log

Item = TypeVar("Item")
Params = ParamSpec("Params")
Result = TypeVar("Result")

_RESTART_SECONDS, _THREAD_RETRY_SECONDS = 1, 0.05
_REPEATED_ERROR_SECONDS = 60
_MAX_THREADS = 256


def stack_if_bug(error: BaseException) -> BaseException | None:
    """The `exc_info` with which to log an error: None for an expected one, whose message says enough."""
    expected = (AenvError, OSError, trio.BrokenResourceError, trio.ClosedResourceError)
    return None if isinstance(error, expected) or is_shortage(error) else error


def _leaves(error: BaseException) -> list[BaseException]:
    if isinstance(error, BaseExceptionGroup):
        return [leaf for member in error.exceptions for leaf in _leaves(member)]
    return [error]


@asynccontextmanager
async def task_group() -> AsyncIterator[trio.Nursery]:
    """A nursery that raises its first error outside any exception group, so callers can catch it by type.

    If there are several errors, all are logged.
    """
    try:
        async with trio.open_nursery() as nursery:
            yield nursery
    except BaseExceptionGroup as group:
        errors = [error for error in _leaves(group) if not isinstance(error, trio.Cancelled)]
        if not errors:
            raise
        for error in errors if len(errors) > 1 else ():
            stack = stack_if_bug(error)
            (log.error if stack else log.warning)(
                "one of several tasks failed", error=repr(error), exc_info=stack
            )
        raise errors[0] from errors[0].__cause__


def log_failure(work: object, error: Exception) -> None:
    work = work.func if isinstance(work, partial) else work
    name = getattr(work, "__qualname__", type(work).__name__)
    log.error("background work failed", work=name, error=str(error), exc_info=stack_if_bug(error))


async def logging_failure(
    work: Callable[Params, Awaitable[object]], *args: Params.args, **kwargs: Params.kwargs
) -> bool:
    """Run `work`, and log its error in place of raising it. Returns whether the work succeeded."""
    try:
        await work(*args, **kwargs)
    except Exception as error:
        log_failure(work, error)
        return False
    return True


async def keep_running(work: Callable[..., Awaitable[object]], *args: object) -> None:
    """Run `work` until it returns, restarting it after each error. For tasks that others depend on.

    An error that repeats is logged once a minute, since a full disk can fail thousands of tasks for hours.
    """
    logged, quiet_until = "", 0.0
    while True:
        try:
            await work(*args)
            return
        except Exception as error:
            if repr(error) != logged or trio.current_time() >= quiet_until:
                logged, quiet_until = repr(error), trio.current_time() + _REPEATED_ERROR_SECONDS
                log_failure(work, error)
        await trio.sleep(_RESTART_SECONDS)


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


def allow_many_threads() -> None:
    """Raise Trio's limit of 40, which a few slow reads from a remote store would use up."""
    trio.to_thread.current_default_thread_limiter().total_tokens = _MAX_THREADS


async def _run_in_thread(call: Callable[[], Result], *, abandon_on_cancel: bool) -> Result:
    """Run `call` in a thread. If no thread can be started, keep trying, so that no clean-up fails."""
    began = False

    def run() -> Result:
        nonlocal began
        began = True
        return call()

    while True:
        try:
            return await trio.to_thread.run_sync(run, abandon_on_cancel=abandon_on_cancel)
        except RuntimeError as error:
            if began or not is_shortage(error):
                raise
        await trio.sleep(_THREAD_RETRY_SECONDS)


async def in_thread(
    function: Callable[Params, Result], *args: Params.args, **kwargs: Params.kwargs
) -> Result:
    """Run blocking code. Once it has begun it is waited for, even if the caller is cancelled."""
    return await _run_in_thread(partial(function, *args, **kwargs), abandon_on_cancel=False)


async def in_thread_despite_shortages(
    function: Callable[Params, Result], *args: Params.args, **kwargs: Params.kwargs
) -> Result:
    """Like `in_thread`, for a clean-up: it is repeated while the host lacks descriptors or memory."""
    while True:
        try:
            return await in_thread(function, *args, **kwargs)
        except OSError as error:
            if not is_shortage(error):
                raise
        await trio.sleep(_THREAD_RETRY_SECONDS)


async def in_abandoned_thread(
    function: Callable[Params, Result], *args: Params.args, **kwargs: Params.kwargs
) -> Result:
    """Run blocking code that needs no clean-up. If the caller is cancelled, the thread runs on alone."""
    return await _run_in_thread(partial(function, *args, **kwargs), abandon_on_cancel=True)


def in_parallel(function: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
    """Call `function` on each item in a pool of threads, and block until all the calls have returned."""
    with ThreadPoolExecutor(16) as pool:
        return list(pool.map(function, items))


def blocking_sleep(seconds: float) -> None:
    """Sleep in a worker thread. If Trio started the thread, cancelling the waiting task raises Cancelled."""
    end = time.monotonic() + seconds
    while True:
        with suppress(RuntimeError):
            trio.from_thread.check_cancelled()
        if (left := end - time.monotonic()) <= 0:
            return
        time.sleep(min(left, 0.1))


async def despite_cancellation(cleanup: Awaitable[Result]) -> Result:
    """Await `cleanup` to its end, even if the calling task is cancelled."""
    with trio.CancelScope(shield=True):
        result = await cleanup
    return result


class Lines:
    """Iterates over a stream's lines. A line longer than `limit` raises BrokenResourceError."""

    def __init__(self, stream: trio.abc.ReceiveStream, limit: float = 1 << 20) -> None:
        self._stream, self._limit, self._pending = stream, limit, bytearray()

    def __aiter__(self) -> "Lines":
        return self

    async def __anext__(self) -> bytes:
        searched = 0
        while (end := self._pending.find(b"\n", searched)) < 0:
            if (searched := len(self._pending)) > self._limit:
                raise trio.BrokenResourceError(f"a line is longer than {self._limit} bytes")
            data = await self._stream.receive_some()
            if not data:
                raise StopAsyncIteration
            self._pending += data
        line = bytes(self._pending[:end])
        del self._pending[: end + 1]
        return line
