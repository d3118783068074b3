"""An error in one task is logged or retried, and does not spread to other tasks."""

import errno
import socket
import threading
from contextlib import asynccontextmanager, nullcontext
from types import SimpleNamespace

import pytest
import trio
from structlog.testing import capture_logs

from aenvd._util.background_jobs import BackgroundJobs
from aenvd._util.pools import Pool, PoolBounds, Pools
from aenvd._util.tasks import (
    Lines,
    background,
    in_thread,
    in_thread_despite_shortages,
    keep_running,
    task_group,
)
from aenvd.errors import StorageError
from aenvd.node import startup
from aenvd.snap.block.worker_process import WorkerProcess


async def test_every_error_of_a_task_group_is_logged():
    async def fail(error):
        raise error

    with capture_logs() as logs, pytest.raises((StorageError, KeyError)):
        async with task_group() as tasks:
            tasks.start_soon(fail, StorageError("one"))
            tasks.start_soon(fail, KeyError("other"))
    assert "StorageError('one')" in str(logs)
    assert "KeyError('other')" in str(logs)


def _failing(times, error):
    calls = []

    async def work():
        calls.append(trio.current_time())
        if len(calls) <= times:
            raise error

    return work, calls


async def test_a_task_that_others_depend_on_is_started_again(autojump_clock):
    errors = [OSError("full")] * 130 + [KeyError("bug")]

    async def work():
        if errors:
            raise errors.pop(0)

    with capture_logs() as logs:
        await keep_running(work)
    assert trio.current_time() == 131
    assert [each["error"] for each in logs] == ["full", "full", "full", "'bug'"]  # a repeat, once a minute


async def test_a_job_is_tried_until_it_is_done_or_the_node_shuts_down(autojump_clock):
    (passing, few), (lasting, many) = _failing(3, OSError("short")), _failing(1000, OSError("broken"))
    with capture_logs() as logs:
        async with task_group() as nursery:
            jobs = BackgroundJobs(nursery, draining := trio.Event())
            jobs.until_done(passing)
            jobs.until_done(lasting)
            await trio.sleep(100)
            draining.set()
    assert (len(few), many[-1]) == (4, 100)
    assert sorted(each["error"] for each in logs) == ["broken", "short"]


async def test_each_due_sandbox_is_tried(monkeypatch):
    (refused, _), (deleted, calls) = _failing(1, StorageError("full")), _failing(0, None)
    due = [refused, deleted]
    monkeypatch.setattr(startup, "expire_stopped", lambda expire: expire())
    with capture_logs() as logs:
        await startup.expire_due_sandboxes(SimpleNamespace(index=SimpleNamespace(due=lambda _: due)))
    assert (len(calls), [each["error"] for each in logs]) == (1, ["full"])


@pytest.mark.parametrize("error", [OSError(24, "Too many open files"), MemoryError(), KeyError("bug")])
async def test_a_pool_outlives_any_error_in_making_or_closing_a_spare(autojump_clock, error):
    fail_once, _ = _failing(1, error)

    @asynccontextmanager
    async def make(_):
        await fail_once()
        yield "spare"
        raise error

    pool = Pool(pools := Pools(600), "things", PoolBounds(2, 2, 2), make)
    with capture_logs() as logs:
        async with pools.refilling(1):
            assert pool.take("kind") is None
            await trio.sleep(60)
            assert len(pool) == 2
    assert [each["event"] for each in logs] == ["could not fill a pool", *["background work failed"] * 2]


async def test_blocking_code_waits_for_a_thread_that_the_host_cannot_start(monkeypatch):
    run_sync, refusals = trio.to_thread.run_sync, [RuntimeError("can't start new thread")] * 2

    async def scarce(*arguments, **options):
        if refusals:
            raise refusals.pop()
        return await run_sync(*arguments, **options)

    monkeypatch.setattr(trio.to_thread, "run_sync", scarce)
    assert await in_thread(threading.get_ident) != threading.get_ident()
    with pytest.raises(RuntimeError, match="un-acquired"):
        await in_thread(threading.RLock().release)


@pytest.mark.parametrize(
    ("reply", "is_valid"),
    [
        (b'{"id": 0, "result": "%s"}' % (b"x" * (5 << 20)), True),
        (b'{"id": 0, "result": "cut', False),
        (b'{"id": 0, "result": "\xff"}', False),
        (b'{"id": 0}', False),
    ],
    ids=["long", "cut", "not text", "empty"],
)
async def test_a_workers_reply_affects_only_its_own_call(reply, is_valid):
    worker = WorkerProcess(print)
    theirs = trio.SocketStream(trio.socket.from_stdlib_socket(socket.socket(fileno=worker._theirs.detach())))

    async def answer():
        requests = Lines(theirs)
        for line in (reply, b'nonsense\n[1]\n{"id": 1, "result": "fine"}'):
            await anext(requests)
            await theirs.send_all(line + b"\n")

    async with theirs, worker._control, background() as tasks:
        tasks.start_soon(answer)
        tasks.start_soon(worker._receive_replies, lifetime := trio.CancelScope())
        with nullcontext() if is_valid else pytest.raises(StorageError, match="no valid reply to first"):
            assert len(await worker.call("first")) == 5 << 20
        assert await worker.call("second") == "fine"
        assert not lifetime.cancel_called


async def test_a_clean_up_is_repeated_through_a_shortage_and_through_no_other_error():
    errors = [errno.EMFILE, errno.ENOMEM, errno.EPERM, errno.EMFILE]

    def clean_up():
        raise OSError(errors.pop(0), "failed")

    with pytest.raises(PermissionError):
        await in_thread_despite_shortages(clean_up)
    assert errors == [errno.EMFILE]
