"""Finds the pages that a process has changed in a private mapping, and copies them out."""

import mmap
import os
import re
from collections.abc import Iterator
from pathlib import Path

from xxhash import xxh3_128_digest

from aenvd import linux
from aenvd.errors import VmError
from aenvd.files import MIB, opened, write_at
from aenvd.vm.machine import PACKED_DATA_START, Run

_PAGE = mmap.PAGESIZE
_HASH_SIZE = 16
_ZEROS_HASH = xxh3_128_digest(bytes(_PAGE))
_PRESENT_OR_SWAPPED, _FILE_BACKED = 0xC0, 0x20
# Maps the top byte of a pagemap entry to 1 if the page is the process's own copy.
_IS_PRIVATE = bytes(bool(top & _PRESENT_OR_SWAPPED) and not top & _FILE_BACKED for top in range(256))
_BATCH = MIB // _PAGE  # pages that are copied, hashed and written while they are in the CPU's cache
_SCAN = 1 << 15
# A larger write takes a large block of free memory. After heavy I/O, in a VM, those are slow to touch.
_WRITE = 32 << 10
_DATA, _ZEROS = 1, 2
_ALIKE = re.compile(b"\x01+|\x02+")

Span = tuple[int, int]  # its first page, and the one after its last


class ChangedPages:
    """A page stays private once written, so each is hashed to tell whether it has changed again."""

    def __init__(self, pid: int, address: int, size: int) -> None:
        self._pid, self._address, self._pages = pid, address, size // _PAGE
        self._forget()

    def _forget(self) -> None:
        self._hashes = mmap.mmap(-1, self._pages * _HASH_SIZE, flags=mmap.MAP_PRIVATE)

    def _private_spans(self) -> Iterator[Span]:
        with opened(Path(f"/proc/{self._pid}/pagemap")) as pagemap:
            for base in range(0, self._pages, _SCAN):
                count = min(_SCAN, self._pages - base)
                entries = os.pread(pagemap, count * 8, (self._address // _PAGE + base) * 8)
                if len(entries) != count * 8:
                    raise VmError("the VMM's memory has gone")
                flags, end = entries[7::8].translate(_IS_PRIVATE) + b"\0", 0
                while (first := flags.find(1, end)) >= 0:
                    end = min(flags.find(0, first), first + _BATCH)
                    yield base + first, base + end

    def _batches(self) -> Iterator[list[Span]]:
        batch: list[Span] = []
        pages = 0
        for first, end in self._private_spans():
            if pages + end - first > _BATCH:
                yield batch
                batch, pages = [], 0
            batch.append((first, end))
            pages += end - first
        if batch:
            yield batch

    def _changes(self, first: int, data: memoryview) -> bytearray:
        """One byte for each page of `data`: 0 if it is as it was last seen, and otherwise what it holds."""
        hashes, flags = self._hashes, bytearray(len(data) // _PAGE)
        for number in range(len(flags)):
            digest = xxh3_128_digest(data[number * _PAGE : (number + 1) * _PAGE])
            at = (first + number) * _HASH_SIZE
            if hashes[at : at + _HASH_SIZE] != digest:
                hashes[at : at + _HASH_SIZE] = digest
                flags[number] = _ZEROS if digest == _ZEROS_HASH else _DATA
        return flags

    def _copy(self, output: int) -> Iterator[Run]:
        buffer, position = bytearray(_BATCH * _PAGE), PACKED_DATA_START
        view = memoryview(buffer)
        for batch in self._batches():
            ranges = [(self._address + first * _PAGE, (end - first) * _PAGE) for first, end in batch]
            if not linux.read_process(self._pid, ranges, buffer):
                raise VmError("the VMM's memory has gone")
            read = packed = 0
            for first, end in batch:
                flags = self._changes(first, data := view[read : read + (end - first) * _PAGE])
                for run in _ALIKE.finditer(flags):
                    start, length = run.start() * _PAGE, len(run[0]) * _PAGE
                    has_data = run[0][0] == _DATA
                    yield first * _PAGE + start, length, position + packed if has_data else None
                    if has_data and packed != read + start:
                        view[packed : packed + length] = data[start : start + length]
                    packed += length * has_data
                read += len(data)
            for at in range(0, packed, _WRITE):
                write_at(output, view[at : min(at + _WRITE, packed)], position + at)
            position += packed

    def write(self, target: Path) -> list[Run]:
        """Blocks. Packs the pages changed since the last call into a new file."""
        try:
            with opened(target, os.O_WRONLY | os.O_CREAT | os.O_EXCL) as output:
                return list(self._copy(output))
        except BaseException:
            self._forget()
            raise
