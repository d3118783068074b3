"""Starts a node: recovers the stored sandboxes, and starts the tasks that run for the node's whole life."""

from collections import defaultdict
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing, suppress
from functools import partial

import trio

from aenvd import metrics
from aenvd._util import linux
from aenvd._util.background_jobs import every
from aenvd._util.clock import now
from aenvd._util.files import MIB
from aenvd._util.tasks import background, in_thread, keep_running, logging_failure, task_group
from aenvd.errors import Unavailable
from aenvd.host.resources import Host
from aenvd.node.monitors.balloons import BalloonController
from aenvd.node.monitors.disk_pressure import DiskPressure
from aenvd.node.monitors.memory_pressure import MemoryPressure
from aenvd.node.monitors.sampling import keep_sampling
from aenvd.node.node import Node
from aenvd.node.team_usage import keep_ledgers_current
from aenvd.node.vmm_choice import choose_vmm
from aenvd.node.webhooks.sender import WebhookSender
from aenvd.sandbox.database import Database
from aenvd.sandbox.history.recorder import open_history
from aenvd.sandbox.operations.adopt import adopt
from aenvd.sandbox.operations.expiry import expire_stopped
from aenvd.sandbox.operations.kill import delete
from aenvd.sandbox.operations.rewind import rewind
from aenvd.sandbox.runners.pool import Runners
from aenvd.sandbox.runners.remote_instance import layer_stem
from aenvd.sandbox.runs.store import RunStore
from aenvd.sandbox.runs.tracker import RunTracker
from aenvd.sandbox.sandbox import Sandbox
from aenvd.sandbox.states import Cause, Status
from aenvd.sandbox.template.lookup import install_base
from aenvd.sandbox.template.memory_images import snapshot_with_memory
from aenvd.snap.format.manifest import Snapshot
from aenvd.snap.repo.gc import stop_older_collectors
from aenvd.snap.store.leases import BlobLease
from aenvd.vm.vmm.interface import Vmm

# In seconds.
_GC_INTERVAL, _ROW_DELETION_INTERVAL, _RUNNER_POLL_INTERVAL, _CHECK_INTERVAL = 1800, 600, 10, 1
_LEDGER_INTERVAL = 5


async def _recover_sandbox(sandbox: Sandbox) -> None:
    """Work out what became of a stored sandbox that has no instance."""
    record = sandbox.record
    if record.unflushed_in not in (None, linux.boot_id()):
        await rewind(sandbox)
    elif not await sandbox.storage.has_files_of(record.snapshot):
        await delete(sandbox, Cause.STORAGE, "some of its files are missing")
    elif record.writable and record.memory_lost and record.last_stop:  # an earlier recovery failed
        await sandbox.record_crash(record.last_stop.cause, record.last_stop.detail)
    elif record.writable:
        await sandbox.record_crash(Cause.NODE_LOST, "the node stopped without pausing this sandbox")
    elif record.unflushed_in:
        sandbox.flush_soon(record.snapshot)


async def _end_lost_runs(node: Node) -> None:
    """The last daemon may have died between recording a stop and recording what it did to the runs."""
    for id in node.runs.sandbox_ids:
        if sandbox := node.find(id):
            node.runs.note_record(sandbox.record)
        else:
            stops = await in_thread(node.database.stops, id, 1)
            node.runs.lose(id, stops[0].cause if stops else Cause.NODE_LOST)


async def _recover_sandboxes(node: Node) -> None:
    store = node.host.store
    files = await store.local.names()  # listed first, so that a runner's newer files are not among them
    survivors = {layer_stem(each.report.writable[0]): each for each in await node.runners.adopt_survivors()}
    by_stem = defaultdict(list)
    for name in await store.local.names() if survivors else ():
        by_stem[layer_stem(name)].append(name)
    sandboxes = [Sandbox(node.context, record) for record in await in_thread(node.database.load)]
    await node.lineage.load({sandbox.id for sandbox in sandboxes}, node.uploader.published_content)
    node.runs.track(await in_thread(node.runs.store.unended))
    for sandbox in sandboxes:
        stems = list(map(layer_stem, sandbox.record.writable))
        if sandbox.record.status is Status.RUNNING and (instance := survivors.pop(stems[0], None)):
            adopt(sandbox, instance, [name for stem in stems for name in by_stem[stem]])
        else:
            await _recover_sandbox(sandbox)
    await _end_lost_runs(node)
    # No record names these: their start was not recorded, or their pause, kill or rollback was.
    for instance in survivors.values():
        await instance.stop()
        instance.lease.release()
    await in_thread(node.database.flush)  # or a power loss could bring back a record whose layers are swept
    await store.sweeper.sweep_after_restart(files)


async def expire_due_sandboxes(node: Node) -> None:
    for sandbox in node.index.due(now()):
        await logging_failure(expire_stopped, sandbox)


async def _delete_old_rows(node: Node) -> None:
    await in_thread(node.database.delete_old_rows)
    await in_thread(node.runs.store.delete_expired)
    await node.history.delete_expired()


def _export_counters() -> None:
    metrics.start_at_zero(metrics.STOPS, Cause)
    metrics.start_at_zero(metrics.CREATES, ("started", "failed"))
    metrics.start_at_zero(metrics.REFUSALS, ("count", "memory", "disk", "queue", "quota"))
    metrics.start_at_zero(metrics.BUILDS, ("ready", "error"))


def _start_periodic_tasks(node: Node, nursery: trio.Nursery) -> None:
    host = node.host
    nursery.start_soon(keep_running, host.store.sweeper.keep_sweeping)
    nursery.start_soon(keep_running, host.store.gc.keep_collecting, _GC_INTERVAL)
    nursery.start_soon(every, _ROW_DELETION_INTERVAL, partial(_delete_old_rows, node))
    nursery.start_soon(keep_running, keep_sampling, host.config, node.index.running)
    nursery.start_soon(node.uploader.run)
    nursery.start_soon(every, _LEDGER_INTERVAL, partial(keep_ledgers_current, node))
    nursery.start_soon(keep_running, WebhookSender(node.history, host).run)
    nursery.start_soon(keep_running, node.automatic_checkpoints.keep_taking)
    # The memory monitor polls too, but may be waiting for the stalled runner that a poll would kill.
    nursery.start_soon(every, _RUNNER_POLL_INTERVAL, node.runners.poll)
    memory_pressure = MemoryPressure(host, node.runners, node.admission, node.index.running)
    for check in (
        partial(expire_due_sandboxes, node),
        memory_pressure.check,
        DiskPressure(node.admission, node.index.running).check,
        BalloonController(memory_pressure, node.index.running).adjust,
        host.vms.vmm_pool.remove_leftovers,
    ):
        nursery.start_soon(every, _CHECK_INTERVAL, check)


async def prepare_node(host: Host, lease: BlobLease) -> tuple[Vmm, Snapshot]:
    """Install `base`, and choose the VMM. This uses no record, so another daemon may still have the node."""
    _export_counters()
    await in_thread(host.store.sources.objects.check)
    await in_thread(stop_older_collectors, host.store.sources.objects)
    with suppress(Unavailable):  # the administrator's key needs no roster
        await host.authenticator.refresh()
    base = await install_base(host, lease)
    return await choose_vmm(host, base), base


async def prepare_base(host: Host, vmm: Vmm, base: Snapshot, lease: BlobLease) -> None:
    """Make sure that `base` can start at once. `lease` is left with just what that needs."""
    lease.keep_only(
        [*(await snapshot_with_memory(host, vmm, base, lease)).blobs(), host.kit.contents.modules]
    )
    await host.block.devices.wait_until_ready()


@asynccontextmanager
async def open_node(host: Host, vmm: Vmm, runners: Runners) -> AsyncIterator[Node]:
    """Sandboxes run on after the block, for the next daemon to adopt, unless `pause_all` is called."""
    folder, output_limit = host.config.sandbox_store, host.config.envd.run_output_mib * MIB
    with (
        closing(await in_thread(Database, folder)) as database,
        closing(await in_thread(RunStore, folder, database, output_limit)) as run_store,
    ):
        # The jobs' nursery is the outer one, since a periodic task may start a job at any time.
        async with (
            open_history(folder, host.config.history, database) as history,
            task_group() as jobs,
            background() as periodic,
        ):
            node = Node(host, vmm, database, runners, RunTracker(run_store, periodic), history, jobs)
            await _recover_sandboxes(node)
            _start_periodic_tasks(node, periodic)
            async with host.pools.refilling(host.config.pool.firecracker.fill_concurrency):
                yield node
