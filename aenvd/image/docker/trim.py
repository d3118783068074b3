"""Leaves a builder's deleted files out of a drive's new layer. Firecracker offers its guests no discard.

The guest finds the free space, since the host never parses a filesystem that a guest wrote.
"""

from pathlib import Path

from attrs import evolve, frozen

from aenvd._util.files import storage_errors
from aenvd._util.tasks import in_thread
from aenvd.errors import GuestError
from aenvd.image.docker.vm import PYTHON, SCRIPTS, BuildSite, DockerVm, device
from aenvd.oci.manifest import decode, load_json
from aenvd.snap.format.layer import writing_layer
from aenvd.snap.format.lsmt import SECTOR
from aenvd.snap.format.manifest import Disk

_LISTING = "/dev/shm/free"


@frozen
class _Range:
    start: int
    end: int


def _write_zeros(path: Path, size: int, listing: str) -> None:
    subject = "the builder's list of free space"
    with writing_layer(path, size) as writer:
        for free in decode(tuple[_Range, ...], load_json(listing.encode(), subject), subject):
            if not 0 <= free.start < free.end <= size or (free.start | free.end) % SECTOR:
                raise GuestError(f"{subject} has a range that is not on its drive")
            writer.add_zeros(free.start, free.end)


async def seal_trimmed(site: BuildSite, vm: DockerVm, drive: int, disk: Disk) -> Disk:
    """Like `vm.sealed`, for a drive that has been mounted, written to and unmounted."""
    await vm.run(*PYTHON, f"{SCRIPTS}/free_space.py", device(drive), _LISTING)
    listing, local, zeros = await vm.read_text(_LISTING), site.host.store.local, site.lease.new_name()
    *earlier, written = (await vm.sealed(drive, disk)).layers
    with storage_errors("trim a builder's drive"):
        await in_thread(_write_zeros, local.path(zeros), disk.size, listing)
    trimmed = await site.host.block.devices.merge((written, await local.blob(zeros)), site.lease)
    return evolve(disk, layers=(*earlier, trimmed))
