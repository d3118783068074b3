"""Checks that a snapshot's memory can run on this node, and reduces a snapshot to its disks."""

from attrs import evolve

from aenvd.errors import Conflict
from aenvd.host.compatibility import memory_incompatibility
from aenvd.host.resources import Host
from aenvd.sandbox.instance.identity import InstanceIdentity
from aenvd.sandbox.instance.restore import running_instance
from aenvd.snap.format.manifest import Snapshot
from aenvd.snap.store.leases import BlobLease
from aenvd.vm.vmm.interface import Vmm


def check_memory_can_run(snapshot: Snapshot, vmm: Vmm) -> None:
    if snapshot.memory and (reason := memory_incompatibility(snapshot.memory.compatibility, vmm)):
        raise Conflict(
            f"its memory cannot run here: {reason}. A resume, a create or a diff with memory=false uses "
            "only its disk, without its processes and any writes that it had not synced",
            reason="sandbox_memory_incompatible",
        )


async def disk_only_snapshot(snapshot: Snapshot, host: Host, vmm: Vmm, lease: BlobLease) -> Snapshot:
    """Return the snapshot without its memory.

    Recent writes may exist only in the guest's page cache. So if the memory can run here, a throwaway
    instance is restored to sync them to the disks. Otherwise those writes are lost.
    """
    if not snapshot.memory or memory_incompatibility(snapshot.memory.compatibility, vmm):
        return evolve(snapshot, memory=None)
    identity = InstanceIdentity("throwaway", offline=True, stops_processes=True)
    async with running_instance(host, vmm, snapshot, lease, identity) as instance:
        return await instance.capture_disks(lease, freeze_first=True)
