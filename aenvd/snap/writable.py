"""The writable layer: a layer file with no index yet, and a log from which one can be made.

A log record is written after the data that it maps, and before the space that it frees is reused, so
the layer opens whenever its writer is killed. Nothing here waits for the disk.
"""

import errno
import os
import struct
import uuid
import zlib
from contextlib import closing
from pathlib import Path

from aenvd import linux
from aenvd.errors import StorageError
from aenvd.files import opened, replacing, write_at
from aenvd.snap import lsmt
from aenvd.snap.extents import Extent, ExtentMap
from aenvd.snap.layer import LocalFile

LOG_SUFFIX = ".log"

_LOG_MAGIC = b"aenvd index log\x01"  # the last byte is the format's version
_RECORD = struct.Struct("<QQQ")  # start, end, position (0 for zeros); then a CRC-32 of those
_RECORD_SIZE = _RECORD.size + 4
_SPARE_RECORDS = 4096


def log_path(layer: Path) -> Path:
    return layer.with_name(layer.name + LOG_SUFFIX)


def _encode(extent: Extent) -> bytes:
    fields = _RECORD.pack(extent.start, extent.end, extent.position or 0)
    return fields + zlib.crc32(fields).to_bytes(4, "little")


def _replay(log: bytes) -> ExtentMap:
    if not log.startswith(_LOG_MAGIC):
        raise StorageError("the index log of a writable layer has an unknown format")
    extents = ExtentMap()
    # A last record that is incomplete was never acknowledged.
    for at in range(len(_LOG_MAGIC), len(log) - _RECORD_SIZE + 1, _RECORD_SIZE):
        start, end, position = _RECORD.unpack_from(log, at)
        extent = Extent(start, end, None, position or None)
        if _encode(extent) != log[at : at + _RECORD_SIZE]:
            raise StorageError("the index log of a writable layer is corrupt")
        extents.put(extent)
    return extents


def _append_index(file: LocalFile, extents: ExtentMap) -> None:
    data_end = max(
        (extent.position + extent.end - extent.start for extent in extents if extent.position is not None),
        default=lsmt.HEADER_SIZE,
    )
    mappings = (extent.as_mapping() for extent in extents)
    ending = lsmt.encode_ending(mappings, data_end, file.read(0, lsmt.HEADER_SIZE))
    write_at(file.fd, ending, data_end)
    os.ftruncate(file.fd, data_end + len(ending))


def recover(path: Path) -> bool:
    """Seal a layer whose writer has gone, unless it is sealed. False if it holds nothing."""
    if log_path(path).exists():
        extents = _replay(log_path(path).read_bytes())
        if not extents:
            return False
        with closing(LocalFile(path, os.O_RDWR)) as file:
            _append_index(file, extents)
        log_path(path).unlink()
    return True


class WritableLayer:
    """Owns `file` until it is sealed. Not safe for concurrent use."""

    def __init__(self, path: Path, virtual_size: int) -> None:
        self.path = path
        self.extents = ExtentMap()
        self._end = lsmt.HEADER_SIZE
        self._free: list[tuple[int, int]] = []
        self._log = -1
        # The log comes first: a layer file without one is taken to be sealed.
        self._rewrite_log()
        try:
            self.file = LocalFile(path, os.O_RDWR | os.O_CREAT | os.O_EXCL)
        except BaseException:
            os.close(self._log)
            log_path(path).unlink()
            raise
        try:
            write_at(self.file.fd, lsmt.encode_header(virtual_size, uuid.uuid4()), 0)
        except BaseException:
            self.remove()
            raise

    def write(self, offset: int, data: bytes | memoryview) -> None:
        view = memoryview(data)
        for tile in self.extents.cover(offset, offset + len(view)):
            part = view[tile.start - offset : tile.end - offset]
            if tile.position is None:
                self._write_new(tile.start, part)
            else:
                write_at(self.file.fd, part, tile.position)

    def _write_new(self, start: int, data: memoryview) -> None:
        while data:
            reusing = bool(self._free)
            position, room = self._free[-1] if reusing else (self._end, len(data))
            length = min(room, len(data))
            write_at(self.file.fd, data[:length], position)
            self._map(Extent(start, start + length, self.file, position))
            if reusing:
                self._free[-1:] = [(position + length, room - length)] if room > length else []
            else:
                self._end += length
            start, data = start + length, data[length:]

    def discard(self, offset: int, length: int) -> None:
        """The range reads as zeros afterwards."""
        tiles = self.extents.cover(offset, offset + length)
        self._map(Extent(offset, offset + length, self.file, None))
        for tile in reversed(tiles):
            if tile.position is not None:
                self._free.append((tile.position, tile.end - tile.start))
                self._give_back(*self._free[-1])

    def _give_back(self, position: int, length: int) -> None:
        try:
            linux.punch_hole(self.file.fd, position, length)
        except OSError as error:
            if error.errno not in (errno.EOPNOTSUPP, errno.ENOSPC):
                raise

    def _map(self, extent: Extent) -> None:
        if self._records > 2 * len(self.extents) + _SPARE_RECORDS:
            self._rewrite_log()
        write_at(self._log, _encode(extent), len(_LOG_MAGIC) + self._records * _RECORD_SIZE)
        self._records += 1
        self.extents.put(extent)

    def _rewrite_log(self) -> None:
        with (
            replacing(log_path(self.path), durable=False) as draft,
            opened(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL) as fd,
        ):
            write_at(fd, _LOG_MAGIC + b"".join(map(_encode, self.extents)), 0)
        if self._log >= 0:
            os.close(self._log)
        self._log = os.open(log_path(self.path), os.O_WRONLY)
        self._records: int = len(self.extents)

    def seal(self) -> None:
        """Make `file` a sealed layer, with no data copied. If this fails the layer is still writable."""
        _append_index(self.file, self.extents)
        log_path(self.path).unlink()
        os.close(self._log)

    def close(self) -> None:
        os.close(self._log)
        self.file.close()

    def remove(self) -> None:
        self.close()
        self.path.unlink()
        log_path(self.path).unlink()
