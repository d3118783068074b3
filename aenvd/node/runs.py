"""Starts a run once for an idempotency key, and finds a run, even if its sandbox has gone."""

import trio

from aenvd._util.tasks import in_thread
from aenvd._util.validation import shown
from aenvd.errors import NotFound, idempotency_mismatch
from aenvd.node.node import Node
from aenvd.sandbox.guest.runs import RunSpec
from aenvd.sandbox.operations.run import start_run
from aenvd.sandbox.operations.start import resume_if_suspended
from aenvd.sandbox.runs.model import Run, RunResult
from aenvd.sandbox.runs.tracker import OpenRun
from aenvd.sandbox.states import State


def key_lock(node: Node, run: Run) -> trio.Lock:
    """The lock that makes a repeated request wait for the first."""
    if run.key is None:
        return trio.Lock()
    return node.idempotency_locks.setdefault(f"run {run.sandbox} {run.key}", trio.Lock())


async def earlier_run(node: Node, run: Run) -> Run | None:
    """The run that an earlier request with the same key made in this sandbox. Hold `key_lock`."""
    earlier = await in_thread(node.runs.store.with_key, run.sandbox, run.key) if run.key else None
    if earlier and (earlier.kind, earlier.digest) != (run.kind, run.digest):
        raise idempotency_mismatch()
    return earlier


async def start_once(node: Node, run: Run, spec: RunSpec) -> tuple[str, OpenRun | None]:
    """Returns the run's ID and, unless its end is stored already, its entry in the tracker."""
    async with key_lock(node, run):
        entry = node.runs.with_key(run.sandbox, run.key) if run.key else None
        if entry:
            await node.runs.delete_if_never_started(entry)
        if earlier := await earlier_run(node, run):
            return earlier.id, entry
        return run.id, await start_run(await node.get(run.sandbox), run, spec)


def is_paused(node: Node, sandbox_id: str) -> bool:
    """Whether the sandbox's runs will make no progress until a client resumes it."""
    return bool((sandbox := node.find(sandbox_id)) and sandbox.record.state is State.PAUSED)


async def wait_for_run(node: Node, entry: OpenRun) -> None:
    """Wait until the run has ended, or its sandbox is paused or has left this node."""
    sandbox_id = entry.run.sandbox
    while node.runs.is_awaited(entry):
        sandbox = node.find(sandbox_id)
        if sandbox and sandbox.record.state is State.SUSPENDED:
            async with sandbox.transition():
                if sandbox.record.state is State.SUSPENDED:  # a move suspends it too, and goes on from there
                    await resume_if_suspended(sandbox)
        elif is_paused(node, sandbox_id) and not entry.lost_to:
            return
        else:
            await entry.changed.park()


async def run_result(node: Node, sandbox_id: str, id: str, entry: OpenRun | None) -> RunResult:
    if result := await node.runs.result(sandbox_id, id, entry):
        return result
    if entry:  # its rows have gone to another node
        return RunResult(entry.run, None)
    await node.stops(sandbox_id)  # raises if the sandbox is unknown
    raise NotFound(f"sandbox {sandbox_id} has no run {shown(id)}", reason="run_not_found")
