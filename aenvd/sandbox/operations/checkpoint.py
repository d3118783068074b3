"""Captures a sandbox without stopping it: for a checkpoint, a fork, a snapshot or a diff."""

from functools import partial

from attrs import evolve

from aenvd import metrics
from aenvd._util.tasks import in_thread
from aenvd.errors import Conflict
from aenvd.sandbox.model import Point
from aenvd.sandbox.operations.capture import capture
from aenvd.sandbox.operations.start import resume_if_suspended
from aenvd.sandbox.sandbox import Sandbox
from aenvd.sandbox.states import Action
from aenvd.snap.format.manifest import Snapshot
from aenvd.snap.store.leases import BlobLease


async def _current_snapshot(sandbox: Sandbox, lease: BlobLease, *, memory: bool = True) -> Snapshot:
    if sandbox.instances.active:
        return await capture(sandbox, lease, memory=memory)
    snapshot = await sandbox.storage.recover_snapshot(sandbox.record)
    lease.add(snapshot.blobs())
    return snapshot


async def current_snapshot(sandbox: Sandbox, lease: BlobLease) -> Snapshot:
    """The sandbox as it is now, running or paused, with the blobs in `lease`. No point is added for it."""
    async with sandbox.transition(Action.BRANCH):
        sandbox.record.check(Action.USE_DISKS)
        return await _current_snapshot(sandbox, lease)


async def _add_point(sandbox: Sandbox, point: Point, *, memory: bool = True) -> Point:
    sandbox.record.check(Action.USE_MEMORY)
    with sandbox.context.host.store.lease() as lease:
        content = await _current_snapshot(sandbox, lease, memory=memory)
        if sandbox.instances.active:
            sandbox.flush_soon(content)
        return sandbox.context.lineage.add_point(evolve(point, content=content))


async def add_fork_point(sandbox: Sandbox, action: Action, *, memory: bool = True) -> Point:
    """Add a point for the sandbox as it is now. `action` is BRANCH for a fork, and CAPTURE for a snapshot.

    Nothing else keeps the point, so the caller must enter `Lineage.retaining` before it awaits anything.
    """
    async with sandbox.transition(action):
        if action is Action.CAPTURE:
            await resume_if_suspended(sandbox)
        return await _add_point(sandbox, Point("fork", sandbox.id), memory=memory)


async def add_checkpoint(sandbox: Sandbox, point: Point) -> Point:
    """Capture the sandbox as the content of `point`. The caller must be in a transition."""
    context = sandbox.context
    with metrics.operation("checkpoint"):
        point = await _add_point(sandbox, point)
        try:
            await context.lineage.save()
        except BaseException:
            context.lineage.update(evolve(point, deleted=True))
            raise
    sandbox.journal.note("Checkpoint taken", checkpoint=point.id)
    sandbox.journal.note_lifecycle("checkpointed", checkpoint_id=point.id, checkpoint_name=point.name)
    if not sandbox.instances.active:  # its layers are the pause's, so only its row needs a flush
        context.jobs.until_done(partial(in_thread, context.database.flush))
    context.on_change(sandbox.id)
    return point


def _check_limit(sandbox: Sandbox) -> None:
    """Automatic checkpoints do not count, since a sandbox has only a few."""
    limit = sandbox.context.host.config.orchestrator.max_checkpoints
    if sum(not each.automatic for each in sandbox.context.lineage.checkpoints(sandbox.id)) >= limit:
        raise Conflict(
            f"sandbox {sandbox.id} has reached the limit of {limit} checkpoints; delete some",
            reason="checkpoint_limit",
        )


async def take_checkpoint(sandbox: Sandbox, name: str | None, *, durable: bool | None = None) -> Point:
    """With `durable` as None, the sandbox's policy decides."""
    async with sandbox.transition(Action.BRANCH):
        _check_limit(sandbox)
        if durable is None:
            durable = sandbox.record.options.durability.checkpoints
        point = Point("checkpoint", sandbox.id, name=name, durability="uploading" if durable else "local")
        return await add_checkpoint(sandbox, point)


async def make_durable(sandbox: Sandbox, checkpoint_id: str) -> Point:
    """Have a checkpoint uploaded, unless it has been. An automatic one is kept like any other from now on."""
    lineage = sandbox.context.lineage
    async with sandbox.transition(Action.BRANCH):
        point = lineage.checkpoint(sandbox.id, checkpoint_id)
        if point.automatic:
            _check_limit(sandbox)
            lineage.update(point := evolve(point, automatic=False))
        if point.durability != "durable":
            lineage.ask_for_upload(point)
        sandbox.context.on_change(sandbox.id)
        await lineage.save()
        return lineage[point.id]


def remove_checkpoint(sandbox: Sandbox, checkpoint: Point) -> None:
    """The caller must be in a transition."""
    context = sandbox.context
    context.lineage.update(evolve(checkpoint, deleted=True))
    context.jobs.until_done(context.lineage.save)  # in the background, so that this works on a full disk
    context.on_change(sandbox.id)


async def delete_checkpoint(sandbox: Sandbox, checkpoint_id: str) -> None:
    async with sandbox.transition(Action.BRANCH):
        remove_checkpoint(sandbox, sandbox.context.lineage.checkpoint(sandbox.id, checkpoint_id))
