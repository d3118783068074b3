"""Temporary space, where a capture or an image is written before it becomes a layer."""

import mmap
import os
import secrets
import shutil
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from pathlib import Path
from typing import NamedTuple

from aenvd._util import linux
from aenvd._util.files import data_ranges, opened, storage_errors, write_at
from aenvd._util.tasks import despite_cancellation, in_thread

IN_MEMORY, ON_DISK = "out", "spill"  # the two folders in a jail to which a VMM may write a capture


def _keeps_holes_exactly(folder: Path) -> bool:
    """Whether the filesystem tells holes from written zeros. Compression and huge pages blur that.

    In a memory diff a hole means "unchanged" and zeros mean zeros, so mixing them up corrupts the memory.
    """
    page, path = mmap.PAGESIZE, folder / "probe"
    try:
        with opened(path, os.O_RDWR | os.O_CREAT) as fd:
            os.ftruncate(fd, 1024 * page)
            write_at(fd, b"x" * page, page)
            write_at(fd, bytes(page), 3 * page)
            os.fsync(fd)
            return list(data_ranges(fd)) == [(page, 2 * page), (3 * page, 4 * page)]
    except OSError:
        return False
    finally:
        path.unlink(missing_ok=True)


class DiffPlace(NamedTuple):
    folder: str  # IN_MEMORY or ON_DISK
    # False if a sparse diff there could not become a layer: its holes would be inexact, or its copy would not
    # fit. The changed pages must then be read from the VMM's memory instead.
    is_usable: bool


class Staging:
    """Provides scratch folders, and decides whether a capture is written to a tmpfs or to disk.

    The tmpfs is preferred, up to a memory budget, because the guest waits while Firecracker fsyncs its diff.
    """

    def __init__(self, folder: Path, tmpfs: Path, share: int = 1) -> None:
        """This process has one `share`th of the node's budget."""
        self.folder, self._share = folder, share
        self._budget = linux.memory_total() // 16 // share
        self._is_exact = {ON_DISK: _keeps_holes_exactly(folder), IN_MEMORY: _keeps_holes_exactly(tmpfs)}
        self._reserved = {ON_DISK: 0, IN_MEMORY: 0}
        self._leftovers: set[Path] = set()

    @asynccontextmanager
    async def scratch(self) -> AsyncIterator[Path]:
        """An empty folder on disk, for the length of the block."""
        folder = self.folder / secrets.token_hex(8)
        with storage_errors("make a scratch folder"):
            folder.mkdir()
        try:
            yield folder
        finally:
            await despite_cancellation(in_thread(shutil.rmtree, folder, ignore_errors=True))
            self.note_leftovers(folder)

    def note_leftovers(self, *folders: Path) -> None:
        """Remember any of `folders` that still exist, so that `remove_leftovers` retries their removal.

        Removing a folder takes file descriptors, so it fails while the process has none to spare.
        """
        self._leftovers.update(filter(os.path.lexists, folders))

    async def remove_leftovers(self) -> None:
        for folder in list(self._leftovers):
            await in_thread(shutil.rmtree, folder, ignore_errors=True)
            self._leftovers.remove(folder)
            self.note_leftovers(folder)

    def max_in_memory(self, size: int) -> int:
        """The most tmpfs memory that a diff of up to `size` bytes could take."""
        return min(size, self._budget) if self._is_exact[ON_DISK] else size

    def _can_copy_on_disk(self) -> bool:
        """Whether the disk has room for the diffs and for their layers, if every runner writes as much."""
        return shutil.disk_usage(self.folder).free > 2 * self._reserved[ON_DISK] * self._share

    @contextmanager
    def reserve(self, size: int) -> Iterator[DiffPlace]:
        """Reserve room for a diff of `size` bytes."""
        is_over_budget = self._reserved[IN_MEMORY] + size > self._budget
        folder = ON_DISK if is_over_budget and self._is_exact[ON_DISK] else IN_MEMORY
        self._reserved[folder] += size
        try:
            yield DiffPlace(
                folder, self._is_exact[folder] and (folder == IN_MEMORY or self._can_copy_on_disk())
            )
        finally:
            self._reserved[folder] -= size
