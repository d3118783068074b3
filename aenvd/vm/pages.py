"""Finds the pages that a process has changed in its private mapping of a file."""

import mmap
import os
import re
from collections.abc import Iterator
from pathlib import Path

from xxhash import xxh3_128_digest

from aenvd.errors import VmError
from aenvd.files import MIB, opened, write_at

_PAGE = mmap.PAGESIZE
_HASH_SIZE = 16
_PRESENT_OR_SWAPPED, _FILE_BACKED = 0xC0, 0x20
# Maps the top byte of a pagemap entry to 1 if the page is the process's own copy.
_IS_PRIVATE = bytes(bool(top & _PRESENT_OR_SWAPPED) and not top & _FILE_BACKED for top in range(256))
_RUN = re.compile(b"\x01{1,%d}" % (MIB // _PAGE))


def _mapping_address(pid: int, name: str) -> int:
    for line in Path(f"/proc/{pid}/maps").read_text().splitlines():
        span, _, offset, *_, path = line.split()
        if path == name and int(offset, 16) == 0:
            return int(span.partition("-")[0], 16)
    raise VmError("the VMM has not mapped its memory image")


class ChangedPages:
    """A page stays private once written, so each is hashed to tell whether it has changed again."""

    def __init__(self, pid: int, mapped_file: str, size: int) -> None:
        self._pid, self._mapped_file, self._size = pid, mapped_file, size
        self._forget()

    def _forget(self) -> None:
        self._hashes = mmap.mmap(-1, self._size // _PAGE * _HASH_SIZE, flags=mmap.MAP_PRIVATE)

    def _private_runs(self, address: int) -> Iterator[tuple[int, int]]:
        pages = self._size // _PAGE
        with opened(Path(f"/proc/{self._pid}/pagemap")) as pagemap:
            entries = os.pread(pagemap, pages * 8, address // _PAGE * 8)
        if len(entries) != pages * 8:
            raise VmError("the VMM's memory has gone")
        return (run.span() for run in _RUN.finditer(entries[7::8].translate(_IS_PRIVATE)))

    def _changed(self, first: int, data: memoryview) -> bytearray:
        """One byte for each page of `data`: 1 if it differs from when it was last seen."""
        flags = bytearray(len(data) // _PAGE)
        for number in range(len(flags)):
            digest = xxh3_128_digest(data[number * _PAGE : (number + 1) * _PAGE])
            at = (first + number) * _HASH_SIZE
            if self._hashes[at : at + _HASH_SIZE] != digest:
                self._hashes[at : at + _HASH_SIZE] = digest
                flags[number] = 1
        return flags

    def write(self, target: Path) -> None:
        """Blocks. Writes the pages changed since the last call as a sparse file."""
        address = _mapping_address(self._pid, self._mapped_file)
        try:
            with (
                opened(Path(f"/proc/{self._pid}/mem")) as memory,
                opened(target, os.O_WRONLY | os.O_CREAT | os.O_EXCL) as output,
            ):
                os.ftruncate(output, self._size)
                for first, end in self._private_runs(address):
                    data = memoryview(os.pread(memory, (end - first) * _PAGE, address + first * _PAGE))
                    if len(data) != (end - first) * _PAGE:
                        raise VmError("the VMM's memory has gone")
                    for run in _RUN.finditer(self._changed(first, data)):
                        start, stop = run.start() * _PAGE, run.end() * _PAGE
                        write_at(output, data[start:stop], first * _PAGE + start)
        except BaseException:
            self._forget()
            raise
