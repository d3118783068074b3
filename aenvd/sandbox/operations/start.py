"""Starts a sandbox's instance, for a create, a resume or a rollback. The caller must be in a transition."""

from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext
from datetime import timedelta
from functools import partial

import trio
from attrs import evolve

from aenvd import metrics
from aenvd._util.clock import now
from aenvd.errors import StorageError, VmError
from aenvd.log import log
from aenvd.sandbox.context import usage_of
from aenvd.sandbox.instance.disk_only import check_memory_can_run
from aenvd.sandbox.model import FlushedPoint, Record
from aenvd.sandbox.operations import expiry
from aenvd.sandbox.runners.messages import Assignment
from aenvd.sandbox.runners.remote_instance import RemoteInstance
from aenvd.sandbox.runners.warm_pool import SpareInstance
from aenvd.sandbox.runs.model import REBOOTED, ROLLED_BACK
from aenvd.sandbox.sandbox import Sandbox
from aenvd.sandbox.states import STOPPED_STATES, Action, State, Status
from aenvd.snap.format.manifest import Snapshot


@asynccontextmanager
async def _permit(sandbox: Sandbox) -> AsyncIterator[None]:
    context, team = sandbox.context, sandbox.team
    async with (
        context.starting(team, sandbox.id, sandbox.record.snapshot),
        context.admission.queue.permit(team),
    ):
        yield


def permit_if_paused(sandbox: Sandbox) -> AbstractAsyncContextManager[None]:
    """Wait in the node's queues. Enter this before the transition, or a kill would wait too.

    A suspended sandbox skips the queue, since its user believes that it is running.
    """
    is_paused = sandbox.record.state in STOPPED_STATES
    return _permit(sandbox) if is_paused else nullcontext()


async def _store_crash(sandbox: Sandbox, is_stored: trio.Event) -> None:
    try:
        await sandbox.notice_crash()
    finally:
        is_stored.set()


def attach(sandbox: Sandbox, instance: RemoteInstance) -> None:
    """Have the sandbox hear of all that happens to the instance."""
    jobs = sandbox.context.jobs
    instance.on_events, instance.on_console = sandbox.journal.note_events, sandbox.journal.note_serial
    instance.on_idleness = sandbox.activity.note_runners_view
    instance.on_failure = lambda is_stored: jobs.until_done(partial(_store_crash, sandbox, is_stored))
    instance.timer.on_expiry = lambda: jobs.once(partial(expiry.expire_running, sandbox))


async def launch(
    sandbox: Sandbox, instance: RemoteInstance, origin: Snapshot, *, is_spare: bool = False
) -> None:
    """Restore `origin` in the instance, or give a spare its identity. The caller must stop it on failure."""
    record = sandbox.record
    # After a rollback or a reboot, the guest would reuse PIDs that clients still have handles on.
    last_pid = 0 if origin is record.snapshot else sandbox.journal.last_pid
    runs = sandbox.context.runs.unended_ids(sandbox.id) if origin is record.snapshot else ()
    # A new sandbox is refused if a service's port is taken. A resume or a recovery must work anyway.
    is_new = record.status is Status.GONE and not record.recovered_from
    assignment = Assignment(record.access, origin.defaults, last_pid, runs, needs_service_ports=is_new)
    attach(sandbox, instance)
    if is_spare:
        await instance.assign(origin, assignment)
    else:
        await instance.start(sandbox.context.vmm, origin, assignment)


async def _launch_active(sandbox: Sandbox, origin: Snapshot, spare: SpareInstance | None) -> RemoteInstance:
    if spare:
        sandbox.instances.active = instance = spare.take()
        try:
            await launch(sandbox, instance, origin, is_spare=True)
        except (VmError, StorageError) as error:
            # The pool hears of a spare's death only once its runner has given back the spare's devices.
            log.warning("a spare failed, so another instance starts", sandbox=sandbox.id, error=str(error))
            await sandbox.stop_instance()
        else:
            return instance
    sandbox.instances.active = instance = sandbox.context.runners.new_instance(sandbox.storage.lease)
    await launch(sandbox, instance, origin)
    return instance


def _flushed_point(sandbox: Sandbox) -> FlushedPoint | None:
    """The point that a power loss takes a sandbox back to, once it has started again."""
    record = sandbox.record
    if record.status is not Status.PAUSED or record.unflushed_in:
        return record.flushed
    return FlushedPoint(record.snapshot, record.end_at, sandbox.context.lineage.checkpoint_ids(sandbox.id))


async def start_instance(
    sandbox: Sandbox, origin: Snapshot, timeout: float, spare: SpareInstance | None = None
) -> None:
    """On failure the sandbox is as it was, since its record changes only once the guest has answered."""
    # Most callers have reserved this already, before they queued. No start can pass here without it.
    async with sandbox.context.quotas.reserving(sandbox.team, sandbox.id, usage_of(origin)):
        await _start_instance(sandbox, origin, timeout, spare)


async def _start_instance(
    sandbox: Sandbox, origin: Snapshot, timeout: float, spare: SpareInstance | None
) -> None:
    context, previous = sandbox.context, sandbox.record
    is_resume = previous.status is Status.PAUSED
    if (
        previous.options.egress.ineffective_allow
    ):  # a create refuses such a policy, but a stored one may have it
        warning = "this sandbox's allow list confines nothing, as all that it does not deny is open"
        log.warning(warning, sandbox=sandbox.id)
        sandbox.journal.note(warning.capitalize())
    await sandbox.stop_instance()
    try:
        if not spare:
            context.check_room(sandbox.id, already_admitted=previous.state is State.SUSPENDED)
        with context.admission.admitting(sandbox.id), context.host.pools.user_operation():
            instance = await _launch_active(sandbox, origin, spare)
        context.check_room(already_admitted=True)  # a shutdown begun meanwhile would miss this sandbox
        instance.timer.expire_in(timeout)
        running = evolve(
            sandbox.instances.with_current_disks(previous),
            status=Status.RUNNING,
            flushed=_flushed_point(sandbox),
            memory_lost=False,
            rewound_to=None,
            delete_at=None,
            suspended_until=None,
            started_at=(started_at := now()),
            end_at=started_at + timedelta(seconds=timeout),
        )
        # A resume is flushed: after a power loss, the old pause must not be mistaken for the latest state.
        await sandbox.stored.save(running, flush=is_resume)
        if origin is not previous.snapshot:
            context.runs.lose(sandbox.id, ROLLED_BACK if origin.memory else REBOOTED)
        context.runs.follow(sandbox.id, instance, sandbox.activity)
        instance.serve()
    except BaseException:
        await sandbox.stop_instance()
        if not previous.writable:  # otherwise the lease holds layers that a crash left, and they must stay
            sandbox.storage.lease.keep_only(previous.snapshot.blobs() if is_resume else ())
        raise


def suspended_time_left(record: Record) -> float:
    """The seconds that remain of a suspended sandbox's timeout. It is 0 for any other sandbox."""
    return max((record.suspended_until - now()).total_seconds(), 0) if record.suspended_until else 0


async def restore_paused(sandbox: Sandbox, timeout: float) -> None:
    sandbox.record.check(Action.RESUME)
    check_memory_can_run(sandbox.record.snapshot, sandbox.context.vmm)
    with metrics.operation("resume"):
        await start_instance(sandbox, sandbox.record.snapshot, timeout)


async def resume_if_suspended(sandbox: Sandbox) -> None:
    if sandbox.record.suspended_until:
        await restore_paused(sandbox, suspended_time_left(sandbox.record))
