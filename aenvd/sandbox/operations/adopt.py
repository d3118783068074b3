"""Takes over a sandbox whose instance ran on while the node had no daemon."""

from collections.abc import Iterable
from functools import partial

from attrs import evolve

from aenvd._util.clock import now
from aenvd.sandbox.operations.start import attach
from aenvd.sandbox.runners.remote_instance import RemoteInstance
from aenvd.sandbox.sandbox import Sandbox


def adopt(sandbox: Sandbox, instance: RemoteInstance, files: Iterable[str]) -> None:
    """`files` are local blobs. The record needs each layer that the instance wrote, even one since merged."""
    context, record = sandbox.context, sandbox.record
    attach(sandbox, instance)
    instance.adopt(record.snapshot, sandbox.storage.lease)
    instance.lease_written_layers(files)
    sandbox.instances.active = context.runners.watch(instance)
    context.admission.admitted.add(sandbox.id)
    context.runs.follow(sandbox.id, instance, sandbox.activity)
    instance.timer.expire_in((record.end_at - now()).total_seconds())
    context.jobs.until_done(partial(_catch_up_with_record, sandbox))


def _flush_latest_point(sandbox: Sandbox) -> None:
    """The last daemon may have died before it had flushed a checkpoint, or the start of a fork."""
    record, lineage = sandbox.record, sandbox.context.lineage
    if sandbox.flushed_points.unflushed:
        return
    flushed = record.flushed.checkpoints if record.flushed else ()
    start = lineage.start_of(sandbox.id).content
    if (checkpoints := lineage.checkpoints(sandbox.id)) and (last := checkpoints[-1]).id not in flushed:
        assert last.content
        sandbox.flush_soon(last.content, last.created_at)
    elif not record.flushed and start and start.has_local_blobs:
        sandbox.flush_soon(evolve(start, defaults=record.snapshot.defaults), lineage[sandbox.id].created_at)


async def _catch_up_with_record(sandbox: Sandbox) -> None:
    """The transition undoes any unfinished pause or rollback. New settings may have been stored alone."""
    async with sandbox.transition():
        if instance := sandbox.running_instance:
            _flush_latest_point(sandbox)
            await instance.enforce(sandbox.record.options.egress)
            if instance.report.services != (services := sandbox.record.options.services):
                await instance.grant(services, strict=False)
