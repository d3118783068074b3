"""A stack of layers as one device. FUSE and ublk both export this class."""

import errno
import threading
from collections.abc import Sequence
from pathlib import Path

from aenvd.snap.layer import File, merge_indexes
from aenvd.snap.lsmt import SECTOR
from aenvd.snap.writable import WritableLayer


class Stack:
    """Sealed layers, lowest first, under an optional writable one. Safe to share between threads.

    It owns the layers that it is given. The sealed layers' indexes are merged, so a read costs the same
    at any depth.
    """

    def __init__(self, layers: Sequence[File], writable: Path | None = None, size: int = 0) -> None:
        """With a `size` larger than the layers describe, the rest reads as zeros."""
        self._layers = list(layers)
        self._sealed, described = merge_indexes(layers)
        self.size = max(size, described)
        self._top = WritableLayer(writable, self.size) if writable else None
        self._lock = threading.Lock()
        self._closed = False

    @property
    def writable(self) -> bool:
        return self._top is not None

    def _check(self, offset: int, length: int) -> None:
        if self._closed:
            raise OSError(errno.ENODEV, "the stack is closed")
        if offset < 0 or offset + length > self.size:
            raise OSError(errno.EINVAL, "the range is outside the device")

    def _top_for_changing(self, offset: int, length: int) -> WritableLayer:
        self._check(offset, length)
        if self._top is None:
            raise OSError(errno.EROFS, "the stack is read-only")
        if offset % SECTOR or length % SECTOR:
            raise OSError(errno.EINVAL, "the range is not made of whole sectors")
        return self._top

    def read(self, offset: int, length: int) -> bytes:
        with self._lock:
            self._check(offset, length)
            if self._top is None:
                tiles = self._sealed.cover(offset, offset + length)
            else:
                tiles = [
                    piece
                    for tile in self._top.extents.cover(offset, offset + length)
                    for piece in ([tile] if tile.source else self._sealed.cover(tile.start, tile.end))
                ]
            near = [None if tile.source and tile.source.may_stall else tile.read() for tile in tiles]
        # Outside the lock, so that a slow store holds up only the reads that need it.
        return b"".join([data or tile.read() for data, tile in zip(near, tiles, strict=True)])

    def write(self, offset: int, data: bytes | memoryview) -> None:
        with self._lock:
            self._top_for_changing(offset, len(data)).write(offset, data)

    def discard(self, offset: int, length: int) -> None:
        with self._lock:
            top = self._top_for_changing(offset, length)
            if length:
                top.discard(offset, length)

    def seal(self, next_writable: Path) -> bool:
        """Seal the writable layer and carry on in a new one. False, and no change, if it is empty."""
        with self._lock:
            sealing = self._top_for_changing(0, 0)
            if not sealing.extents:
                return False
            following = WritableLayer(next_writable, self.size)
            try:
                sealing.seal()
            except BaseException:
                following.remove()
                raise
            for extent in sealing.extents:
                self._sealed.put(extent)
            self._layers.append(sealing.file)
            self._top = following
            return True

    def replace(self, start: int, end: int, merged: File) -> None:
        """Swap the sealed layers from `start` to `end` for one with the same content.

        Reads and writes go on meanwhile. The caller must not seal at the same time.
        """
        layers = [*self._layers[:start], merged, *self._layers[end:]]
        sealed, _ = merge_indexes(layers)
        with self._lock:
            self._check(0, 0)
            replaced = self._layers[start:end]
            self._layers, self._sealed = layers, sealed
        for layer in replaced:
            layer.close()

    def close(self) -> None:
        """An unsealed layer stays on disk, with its log."""
        with self._lock:
            self._closed = True
            for layer in self._layers:
                layer.close()
            if self._top:
                self._top.close()
