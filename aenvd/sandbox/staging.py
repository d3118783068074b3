"""Where a VMM writes a capture before it becomes a layer."""

import mmap
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from aenvd import linux
from aenvd.files import data_ranges, opened, write_at

IN_MEMORY, ON_DISK = "out", "spill"  # folders in a jail


def _keeps_holes_exactly(folder: Path) -> bool:
    """In a diff a hole means "unchanged" and zeros mean zeros. Compressing filesystems confuse the two."""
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


class Staging:
    """Memory while a budget lasts, because Firecracker fsyncs a diff while the guest waits."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._budget = linux.memory_total() // 16
        self._disk_is_usable = _keeps_holes_exactly(folder)

    @contextmanager
    def reserve(self, size: int) -> Iterator[str]:
        """Yields the folder of the jail to write to."""
        if size > self._budget and self._disk_is_usable:
            yield ON_DISK
            return
        self._budget -= size
        try:
            yield IN_MEMORY
        finally:
            self._budget += size
