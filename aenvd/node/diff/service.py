"""Finds the files that differ between two states of a sandbox's root disk.

The host never parses a filesystem that a guest wrote. So both disks are attached to a fresh VM, in which the
scripts in comparer/ compare them.
"""

import json
import os
import signal
from collections.abc import AsyncIterator, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager, nullcontext
from functools import cache, partial
from importlib.resources import files
from itertools import chain

import cattrs
import trio
from attrs import evolve

from aenvd import metrics
from aenvd._util import serialization
from aenvd._util.files import MIB
from aenvd._util.tasks import deadline, despite_cancellation, task_group
from aenvd._util.validation import shown
from aenvd.errors import DeadlineExceeded, GuestError, InvalidRequest, NotFound, StorageError
from aenvd.node.diff.model import MAX_DIFF_BYTES, NOW, START, Comparison, DiffRequest, DiffResult
from aenvd.node.lineage_points import at_point
from aenvd.node.node import Node
from aenvd.sandbox.instance.disk_only import check_memory_can_run, disk_only_snapshot
from aenvd.sandbox.instance.identity import PLACEHOLDER_ID, InstanceIdentity
from aenvd.sandbox.instance.instance import Instance
from aenvd.sandbox.instance.restore import running_instance
from aenvd.sandbox.model import Point
from aenvd.sandbox.operations.checkpoint import current_snapshot
from aenvd.sandbox.sandbox import Sandbox
from aenvd.sandbox.template.lookup import lease_template
from aenvd.sandbox.template.memory_images import make_memory_image, memory_image_key, start_from_memory_image
from aenvd.snap.block.stalls import blaming_stalls
from aenvd.snap.format.manifest import Defaults, Disk, Layers, Snapshot, Startup
from aenvd.snap.repo.catalog import BASE, derived_key
from aenvd.snap.store.leases import BlobLease
from aenvd.vm.agent_client.filesystem import Owner
from aenvd.vm.agent_client.link import GuestOsError
from aenvd.vm.agent_client.processes import Output
from aenvd.vm.vmm.jail import VmmExited

_TIMEOUT_SECONDS, _MAX_CONCURRENT_DIFFS = 600, 4
_LAYERS_AT_ONCE = 200  # extents are listed by opening layers as a stack, which has at most 255
_MAX_EXTENTS = 1 << 20
# A restored guest keeps the drive sizes that it booted with. So the comparer's VM boots with two drives of
# the largest size that a disk can have.
_DRIVE_SIZE = 1 << 40
_SIDES = {"/dev/vdc": "/before", "/dev/vdd": "/after"}
_MOUNT_FLAGS = 0xF  # MS_RDONLY, MS_NOSUID, MS_NODEV, MS_NOEXEC
_MEMORY_MOUNTS = ("/dev", "/proc", "/run/aenv", "/sys")
_FOLDER = "/dev/shm"
_LAUNCHER = f"""
import os, sys
os.chdir({_FOLDER!r})
for name, source in zip(sys.argv[1::2], sys.argv[2::2]):
    with open(name, "w") as file:
        file.write(source)
import compare
compare.main()
"""
_MAX_QUOTED_BYTES = 300
_MEMORY_MIB = 1024
_CORRUPT = "the disks cannot be compared; one may be corrupt"


class UnreadableSandbox(GuestError):
    """The guest's fault: it would not write out its files, or the later disk is corrupt."""


@contextmanager
def _blaming_guest(what: str) -> Iterator[None]:
    try:
        yield
    except (GuestError, GuestOsError, VmmExited) as error:
        if isinstance(error, VmmExited) and error.status:  # after a guest's panic, the status is 0
            raise
        raise UnreadableSandbox(f"{what}: {error}") from None


def _nothing_to_compare(path: str, link: str) -> NotFound:
    if link:
        why = f"{shown(link)} is a symlink, which a diff does not follow; name its target"
    else:
        why = "it is on the root disk at neither point"
    return NotFound(f"path {shown(path)} was not found: {why}", reason="path_not_found")


def check_on_root_disk(sandbox: Sandbox, path: str) -> None:
    """Refuse a path on another filesystem. The root disk has only its mount point, which never differs."""
    record = sandbox.record
    drives = [disk.mount.path for disk in record.snapshot.disks if disk.mount]
    for mount in (*_MEMORY_MOUNTS, *drives, *(volume.path for volume in record.options.volumes)):
        if f"{path}/".startswith(f"{mount}/"):
            raise InvalidRequest(
                f"a diff compares only the root disk, and {shown(mount)} is another filesystem"
            )


@cache
def _startup() -> Startup:
    """The command that leaves the comparer waiting in its VM. Its arguments are the scripts themselves."""
    scripts = [*files("aenvd.node.diff.comparer").iterdir(), files("aenvd._util") / "globs.py"]
    named = sorted((each.name, each.read_text()) for each in scripts if each.name.endswith(".py"))
    argv = ("/usr/bin/python3", "-B", "-S", "-c", _LAUNCHER, *chain.from_iterable(named))
    return Startup(argv, f"test -e {_FOLDER}/ready")


async def _run_comparer(instance: Instance) -> None:
    """Wake the comparer, which is the guest's only process, and wait for its exit."""
    processes, last_output = await instance.guest.agents.processes(), b""
    [pid] = (process.pid for process in await processes.list_processes() if process.running)
    async with processes.attach(pid, [0, 0]) as comparer:
        await processes.signal(pid, signal.SIGUSR1)
        while isinstance(output := await comparer.next(), Output):
            last_output = (last_output + output.data)[-_MAX_QUOTED_BYTES:]
    if output.status:
        # Python exits with 1 after an exception that the comparer does not put down to the disk.
        kind = (
            GuestError
            if (os.WIFEXITED(output.status), os.WEXITSTATUS(output.status)) == (True, 1)
            else UnreadableSandbox
        )
        raise kind(f"{_CORRUPT}: {output.explanation}: {last_output.decode(errors='replace').strip()}")


async def _download(instance: Instance, name: str, limit: int) -> bytes:
    content = bytearray()
    async with instance.guest.files.download(f"{_FOLDER}/{name}") as download:
        while piece := await download.next():
            content += piece
            if len(content) > limit:
                raise GuestError("the comparison's result is past its limit")
    return bytes(content)


def _unshared_layers(one: Layers, other: Layers) -> Layers:
    """The layers of both stacks that lie above their common base."""
    shared = next((at for at, pair in enumerate(zip(one, other, strict=False)) if pair[0] != pair[1]), None)
    shared = min(len(one), len(other)) if shared is None else shared
    return (*one[shared:], *other[shared:])


class DiffService:
    """Answers the API's requests for diffs, a few at a time."""

    def __init__(self, node: Node) -> None:
        self._node, self._host = node, node.host
        self._limiter = trio.Semaphore(_MAX_CONCURRENT_DIFFS)

    async def _synced(self, content: Snapshot, request: DiffRequest, lease: BlobLease) -> Snapshot:
        """Flush the writes in a snapshot's page cache to its disks, if the request includes such writes."""
        if not request.memory:
            return content
        check_memory_can_run(content, self._node.vmm)
        return await disk_only_snapshot(content, self._host, self._node.vmm, lease)

    def _point(self, sandbox: Sandbox, name: str) -> Point:
        start = self._node.lineage.start_of(sandbox.id)
        point = start if name in (START, start.id) else self._node.lineage.checkpoint(sandbox.id, name)
        if not point.content:
            raise StorageError("the files of the sandbox's starting point are lost")
        return point

    async def _disk_at(self, point: Point, request: DiffRequest, lease: BlobLease) -> Snapshot:
        """The disks at a point. The lineage caches the synced disks, since syncing needs a restore."""
        lineage = self._node.lineage
        assert point.content
        if not request.memory:
            return point.content
        if not (disks := lineage.clean_disks(point.id)):
            lineage.keep_clean_disks(point.id, disks := await self._synced(point.content, request, lease))
        return disks

    @asynccontextmanager
    async def _comparer_vm(self, before: Layers, after: Layers, lease: BlobLease) -> AsyncIterator[Instance]:
        """Run the comparer's VM, with `before` and `after` as its extra drives.

        Its memory image was booted with two empty drives that it never read, so swapping them is safe.
        """
        host, vmm, empty = self._host, self._node.vmm, Disk((), _DRIVE_SIZE)
        _, base = await lease_template(host.store, BASE, lease)
        template = evolve(
            base,
            disks=(base.disks[0], empty, empty),
            vcpus=1,
            memory_mib=_MEMORY_MIB,
            startup=_startup(),
            defaults=Defaults(),
        )
        key = derived_key("comparer", memory_image_key(host, vmm, template), _startup().argv)

        async def find(instead_of: Snapshot | None) -> Snapshot:
            make = partial(make_memory_image, host, vmm, template, lease)
            return await host.store.derived.get_or_make(key, lease, make, base.id, instead_of=instead_of)

        async def start(image: Snapshot) -> Instance:
            disks = (image.disks[0], evolve(empty, layers=before), evolve(empty, layers=after))
            origin, identity = evolve(image, disks=disks), InstanceIdentity(PLACEHOLDER_ID, offline=True)
            return await cleanup.enter_async_context(running_instance(host, vmm, origin, lease, identity))

        try:
            async with AsyncExitStack() as cleanup:
                yield await start_from_memory_image(find, start)
        except GuestOsError as error:
            raise GuestError(f"{_CORRUPT}: {error}") from None

    async def _changed_ranges(self, instance: Instance) -> bytes | None:
        """The ranges in which the two disks may differ, or None if there are too many to be of use.

        The result is unsorted, and in the format of `stack.list_extents`.
        """
        # Mounting a disk that was not clean replays its journal, and those writes must be counted too.
        await instance.seal_disks()
        unshared = _unshared_layers(instance.stacks[1], instance.stacks[2])
        tables = [
            await self._host.block.devices.extents(unshared[at : at + _LAYERS_AT_ONCE], _MAX_EXTENTS)
            for at in range(0, len(unshared), _LAYERS_AT_ONCE)
        ]
        return None if None in tables else b"".join(filter(None, tables))

    async def _compare(self, instance: Instance, request: DiffRequest) -> DiffResult:
        guest = instance.guest
        for device, target in _SIDES.items():
            with _blaming_guest(_CORRUPT) if target == "/after" else nullcontext():
                await guest.files.mount(device, target, "ext4", "", _MOUNT_FLAGS)
        inputs = {"request": serialization.to_json(request).encode()}
        if (ranges := await self._changed_ranges(instance)) is not None:
            inputs["ranges"] = ranges
        for name, content in inputs.items():
            async with guest.files.upload(f"{_FOLDER}/{name}", Owner(0, 0)) as file:
                await file.write(content)
        await _run_comparer(instance)
        try:
            answer = json.loads(await _download(instance, "comparison", MAX_DIFF_BYTES))
            comparison = serialization.from_plain(Comparison, answer)
        except (ValueError, TypeError, RecursionError, cattrs.BaseValidationError):
            raise GuestError("the comparison's result is malformed") from None
        if request.format == "json" or comparison.lacks_repository:
            return DiffResult(comparison)
        return DiffResult(comparison, await _download(instance, "content", MAX_DIFF_BYTES + MIB))

    async def _with_lost_writes(
        self, sandbox: Sandbox, crashed: Layers, request: DiffRequest, lease: BlobLease
    ) -> Layers:
        """A crashed guest's root disk, in which no file under the paths is older than at its last point.

        A point's recent writes are only in its memory. Without them, the disk would seem to show that the
        sandbox had deleted or emptied files that it never touched.
        """
        lineage = self._node.lineage
        points = (point for point in lineage.ancestry(sandbox.id) if point.content and point.content.memory)
        if not (point := next(points, None)):
            return crashed
        with lineage.retaining(point):
            saved = await self._disk_at(point, request, lease)
            lease.add(saved.blobs())
        async with self._comparer_vm(saved.disks[0].layers, crashed, lease) as instance:
            await self._compare(instance, DiffRequest(paths=request.paths, restores_lost_writes=True))
            return (await instance.capture_disks(lease)).disks[2].layers

    async def _present_root_disk(self, sandbox: Sandbox, request: DiffRequest, lease: BlobLease) -> Layers:
        present = await despite_cancellation(current_snapshot(sandbox, lease))
        if request.memory and sandbox.record.memory_lost and not present.memory:
            return await self._with_lost_writes(sandbox, present.disks[0].layers, request, lease)
        with _blaming_guest("the guest did not write out its files"):
            return (await self._synced(present, request, lease)).disks[0].layers

    async def _root_disks(
        self, sandbox: Sandbox, points: dict[str, Point | None], request: DiffRequest, lease: BlobLease
    ) -> tuple[Layers, Layers]:
        """The root disk's layers before and after. In `points`, None stands for the present state."""
        found = {}

        async def find(name: str, point: Point | None) -> None:
            if point:
                found[name] = (await self._disk_at(point, request, lease)).disks[0].layers
            else:
                found[name] = await self._present_root_disk(sandbox, request, lease)

        async with task_group() as tasks:
            for name, point in points.items():
                tasks.start_soon(find, name, point)
        return found[request.before], found[request.after]

    async def _compare_in_vm(
        self, before: Layers, after: Layers, request: DiffRequest, lease: BlobLease
    ) -> DiffResult:
        async with self._comparer_vm(before, after, lease) as instance:
            with metrics.phase("compare"):
                return await self._compare(instance, request)

    async def keep_point(
        self, sandbox: Sandbox, name: str, request: DiffRequest, held: AsyncExitStack
    ) -> Point | None:
        """Look up a point by name, and keep it from deletion until `held` closes. None means the present."""
        if name == NOW or (request.any_point and name == sandbox.id):
            return None
        if request.any_point and name != START:
            return (await held.enter_async_context(at_point(self._node, sandbox, name)))[0]
        return held.enter_context(self._node.lineage.retaining(self._point(sandbox, name)))

    async def compare(
        self, sandbox: Sandbox, points: dict[str, Point | None], request: DiffRequest
    ) -> DiffResult:
        """`points` has what `keep_point` gave for the request's `before` and `after`."""
        too_slow = DeadlineExceeded(f"the diff took over {_TIMEOUT_SECONDS} s")
        # The deadline cancels the diff's VMs, so only the stalls of the whole process can be asked.
        with (
            self._host.store.lease() as lease,
            blaming_stalls([self._host.block.devices.stalls], DeadlineExceeded),
        ):
            async with self._node.unless_shutting_down(), self._limiter:
                with metrics.operation("diff"), deadline(_TIMEOUT_SECONDS, too_slow):
                    with metrics.phase("sync"):
                        before, after = await self._root_disks(sandbox, points, request, lease)
                    result = await self._compare_in_vm(before, after, request, lease)
        return result

    async def diff(self, sandbox: Sandbox, request: DiffRequest) -> DiffResult:
        [path] = request.paths
        check_on_root_disk(sandbox, path)
        async with AsyncExitStack() as held:
            points = {
                name: await self.keep_point(sandbox, name, request, held)
                for name in (request.before, request.after)
            }
            result = await self.compare(sandbox, points, request)
        found = result.comparison
        if found.lacks_repository:
            raise NotFound(
                f"{shown(path)} is not the root of a git repository", reason="repository_not_found"
            )
        if path in found.not_comparable and not found.changes:
            raise _nothing_to_compare(path, found.not_comparable[path])
        return result
