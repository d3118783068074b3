"""Creates a sandbox: finds what to restore, takes a spare if there is one, and starts the instance."""

import secrets
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from functools import partial

import trio
from attrs import Factory, evolve, frozen

from aenvd import metrics
from aenvd._util.tasks import in_thread
from aenvd.callers import scoped
from aenvd.errors import Conflict, InvalidRequest, idempotency_mismatch
from aenvd.log import log
from aenvd.node.node import Node
from aenvd.sandbox.instance.disk_only import disk_only_snapshot
from aenvd.sandbox.model import FlushedPoint, Options, Point, Record, RecoveredFrom
from aenvd.sandbox.operations.kill import delete
from aenvd.sandbox.operations.start import start_instance
from aenvd.sandbox.runners.warm_pool import SpareInstance, WarmPoolKey
from aenvd.sandbox.sandbox import Sandbox
from aenvd.sandbox.states import Cause, Status
from aenvd.sandbox.template.memory_images import (
    snapshot_with_memory,
    start_from_memory_image,
    with_machine_size,
)
from aenvd.snap.format.manifest import Snapshot
from aenvd.snap.repo.catalog import Template, random_id
from aenvd.snap.store.leases import BlobLease
from aenvd.vm.net.policy import Policy

# Tells whether the client has hung up, and so could never learn the ID of the sandbox that it asked for.
IsAbandoned = Callable[[], bool]
# Finds a template and one of its builds, and adds the build's blobs to the lease.
TemplateLookup = Callable[[BlobLease], Awaitable[tuple[Template, Snapshot]]]


def never_abandoned() -> bool:
    return False


def check_not_abandoned(is_abandoned: IsAbandoned) -> None:
    if is_abandoned():
        raise InvalidRequest("the client hung up before its sandbox had started")


async def delete_if_abandoned(sandboxes: Sequence[Sandbox], is_abandoned: IsAbandoned) -> None:
    """If the client has hung up, delete its new sandboxes and raise InvalidRequest."""
    for sandbox in sandboxes if is_abandoned() else ():
        async with sandbox.transition():
            if sandbox.record.status is not Status.GONE:  # someone may have listed it, and killed it
                await delete(sandbox, Cause.KILLED, "its client hung up before the create was answered")
    check_not_abandoned(is_abandoned)


@frozen
class CreateSpec:
    """What a caller asks of a new sandbox, whatever it is created from."""

    timeout: float
    options: Options = Factory(Options)
    environment: Mapping[str, str] = Factory(dict)
    id: str = Factory(random_id)
    vcpus: int | None = None
    memory_mib: int | None = None
    is_abandoned: IsAbandoned = never_abandoned
    room_wait: float | None = None  # the most seconds that it waits for room, if less than the node's setting


def starting(node: Node, spec: CreateSpec, origin: Snapshot) -> AbstractAsyncContextManager[None]:
    """See `NodeContext.starting`."""
    check_wanted = partial(check_not_abandoned, spec.is_abandoned)
    return node.context.starting(node.team, spec.id, origin, spec.room_wait, check_wanted)


@frozen
class Recovery:
    """What a recovered sandbox has that another new one lacks."""

    source: RecoveredFrom
    checkpoints: tuple[Point, ...]  # the last is the one that it restores


async def create_from_template(
    node: Node, look_up: TemplateLookup, spec: CreateSpec, *, reboot: bool = False
) -> Sandbox:
    """Create a sandbox from a template or a snapshot. With `reboot`, a snapshot's memory is not used."""
    host, vmm, size = node.host, node.vmm, (spec.vcpus, spec.memory_mib)
    node.context.refuse_early()
    with host.store.lease() as lease, metrics.operation("create"):
        with metrics.phase("template"):
            template, snapshot = await look_up(lease)

        async def find_origin(instead_of: Snapshot | None) -> Snapshot:
            with metrics.phase("variant"):
                if reboot and snapshot.memory:
                    return with_machine_size(
                        host.config, await disk_only_snapshot(snapshot, host, vmm, lease), *size
                    )
                # Making a memory image boots the disk with an open network, and a snapshot's disk has
                # whatever a guest wrote. So a sandbox with an egress policy boots it under that policy.
                if template.kind == "snapshot" and not snapshot.memory and spec.options.egress != Policy():
                    return with_machine_size(host.config, snapshot, *size)
                async with node.unless_shutting_down():
                    return await snapshot_with_memory(
                        host, vmm, snapshot, lease, *size, instead_of=instead_of
                    )

        async def start(origin: Snapshot) -> Sandbox:
            ancestry = []
            if template.sandboxes and not node.lineage.point_of_build(snapshot.id):  # taken on another node
                ancestry = await node.cluster.fetch_ancestry(template.sandboxes[-1], snapshot.id)
            with node.lineage.importing(ancestry):
                return await create_from_origin(node, origin, spec, template.id, template.name)

        if snapshot.memory:  # unlike a memory image, this memory cannot be made again if it fails to load
            return await start(await find_origin(None))
        return await start_from_memory_image(find_origin, start)


async def create_from_origin(
    node: Node, origin: Snapshot, spec: CreateSpec, template_id: str, template_name: str | None
) -> Sandbox:
    """Create a sandbox that restores or boots `origin`. The caller must hold a lease on its blobs."""
    shared = node.shared_manifests.get(origin.id)
    origin = node.shared_manifests[origin.id] = shared if shared and shared == origin else origin
    defaults = evolve(origin.defaults, environment={**origin.defaults.environment, **spec.environment})
    extension = spec.options.extension or origin.extension
    options = evolve(spec.options, template_id=template_id, template_name=template_name, extension=extension)
    async with starting(node, spec, origin):
        node.context.check_room(spec.id)
        spare = node.warm_pool.take(WarmPoolKey(origin.id, template_id, origin)) if origin.memory else None
        # A spare is already restored, so its start is cheap and skips the queue.
        async with spare.undo if spare else node.admission.queue.permit(node.team):
            check_not_abandoned(spec.is_abandoned)
            with node.lineage.retaining(node.lineage.root(origin, template_name or template_id)) as root:
                origin = evolve(origin, defaults=defaults)
                instance = spare.item if spare else None
                sandbox = await create_at_point(node, spec.id, root, origin, options, spec.timeout, instance)
    await delete_if_abandoned([sandbox], spec.is_abandoned)
    return sandbox


async def create_at_point(
    node: Node,
    sandbox_id: str,
    start: Point,
    origin: Snapshot,
    options: Options,
    timeout: float,
    spare: SpareInstance | None = None,
    recovery: Recovery | None = None,
) -> Sandbox:
    """The common step of a create, a fork and a recovery. The caller must retain `start`.

    `origin` is the content of `start`, or of the checkpoint that `recovery` restores.
    """
    record = Record(sandbox_id, secrets.token_hex(32), options, origin)
    if recovery:  # a power loss must not take it back to its start
        flushed = FlushedPoint(origin, checkpoints=tuple(each.id for each in recovery.checkpoints))
        record = evolve(record, recovered_from=recovery.source, flushed=flushed)
    sandbox = Sandbox(node.context, record, spare.instance.lease if spare else None)
    node.lineage.add_sandbox(sandbox_id, start.id, recovery.checkpoints if recovery else ())
    try:
        # Shielded: the sandbox has leased its blobs, and a cancel before `start_instance` would leak them.
        with trio.CancelScope(shield=True):
            async with sandbox.transition():
                await start_instance(sandbox, origin, timeout, spare)
                if origin.has_local_blobs:
                    sandbox.flush_soon(origin)
    except BaseException as error:
        node.lineage.remove_sandbox(sandbox_id)
        sandbox.flushed_points.release()
        if isinstance(error, Exception):
            _count_create(node, "failed")
        raise
    node.jobs.until_done(lambda: in_thread(node.database.flush))
    _count_create(node, "started")
    await node.cluster.wait_until_reported()
    log.info("sandbox started", sandbox=sandbox_id, template=options.template_name or options.template_id)
    return sandbox


def _count_create(node: Node, outcome: str) -> None:
    node.creates[outcome] += 1
    metrics.CREATES.labels(outcome).inc()


async def create_once(
    node: Node, key: str, digest: str, sandbox_id: str, create: Callable[[], Awaitable[Sandbox]]
) -> Sandbox:
    """Call `create`, unless a request with this idempotency key has made a sandbox in the last day.

    `digest` is a hash of the request's body, and `sandbox_id` is the ID that `create` will use.
    """
    key = scoped(node.team, key)
    async with node.idempotency_locks.setdefault(key, trio.Lock()):
        if earlier := await in_thread(node.database.request, key):
            earlier_digest, earlier_id = earlier
            sandbox = node.find(earlier_id)
            stops = await in_thread(node.database.stops, earlier_id, 1)
            existed = bool(sandbox or stops)  # a create that failed leaves neither, and may be tried again
            if existed and earlier_digest != digest:
                raise idempotency_mismatch()
            if sandbox:
                return sandbox
            if existed:
                raise Conflict(
                    f"this idempotency key made sandbox {earlier_id}, which is gone",
                    reason="idempotency_sandbox_gone",
                )
        await in_thread(node.database.save_request, key, digest, sandbox_id)
        return await create()
