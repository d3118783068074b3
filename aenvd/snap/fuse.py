"""Exports stacks as the files of one flat FUSE directory.

This speaks the kernel's protocol (linux/fuse.h) itself, because pyfuse3 has no `fallocate`, and that
is how a guest's discards arrive.
"""

import errno
import itertools
import os
import stat
import struct
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from enum import IntEnum
from typing import NamedTuple

from aenvd.errors import StorageError
from aenvd.files import MIB
from aenvd.log import log
from aenvd.snap.stack import Stack


class _Op(IntEnum):
    LOOKUP = 1
    FORGET = 2
    GETATTR = 3
    OPEN = 14
    READ = 15
    WRITE = 16
    STATFS = 17
    RELEASE = 18
    FSYNC = 20
    INIT = 26
    INTERRUPT = 36
    BATCH_FORGET = 42
    FALLOCATE = 43


_IN_HEADER = struct.Struct("<IIQQ16x")  # length, opcode, unique, node
_OUT_HEADER = struct.Struct("<IiQ")  # length, error, unique
_ATTRIBUTES = struct.Struct("<QQQ36xIIII4xI4x")  # inode, size, blocks, mode, links, uid, gid, block size
_TRANSFER = struct.Struct("<8xQI20x")  # offset, size
_FALLOCATE = struct.Struct("<8xQQI")  # offset, length, mode
_UNANSWERED = (_Op.FORGET, _Op.BATCH_FORGET, _Op.INTERRUPT)
_ASYNC_READ, _BIG_WRITES, _MAX_PAGES = 1, 1 << 5, 1 << 22
_DIRECT_IO, _KEEP_CACHE = 1, 2
_PUNCH_HOLE, _ZERO_RANGE = 0x02, 0x10
_INVALIDATE_INODE, _INVALIDATE_ENTRY = 2, 3
_ROOT = 1
_FOREVER = 1 << 31
_SPARE_THREADS = 8


class _Export(NamedTuple):
    stack: Stack
    owner: int


class FuseServer:
    """Serves an already mounted /dev/fuse descriptor from threads of its own."""

    def __init__(self, fd: int) -> None:
        self._fd = fd
        self._exports: dict[int, _Export] = {}
        self._numbers = itertools.count(_ROOT + 1)
        self._waiting, self._counting = 1, threading.Lock()
        threading.Thread(target=self._serve, daemon=True).start()

    def add(self, stack: Stack, owner: int = 0) -> int:
        """Returns the file's number, which is also its name, and is never used again."""
        node = next(self._numbers)
        self._exports[node] = _Export(stack, owner)
        return node

    def remove(self, node: int) -> None:
        del self._exports[node]
        name = str(node).encode()
        # The kernel lets go of the file's pages and its name.
        self._send(0, _INVALIDATE_INODE, struct.pack("<Qqq", node, 0, 0))
        self._send(0, _INVALIDATE_ENTRY, struct.pack("<QI4x", _ROOT, len(name)) + name + b"\0")

    def _send(self, unique: int, error: int, body: bytes) -> None:
        with suppress(FileNotFoundError):  # the request was interrupted, or the inode was never cached
            os.writev(self._fd, [_OUT_HEADER.pack(_OUT_HEADER.size + len(body), error, unique), body])

    def _serve(self) -> None:
        buffer = memoryview(bytearray(MIB + 4096))
        while True:
            try:
                length = os.readv(self._fd, [buffer])
                _, opcode, unique, node = _IN_HEADER.unpack_from(buffer)
                if opcode not in _UNANSWERED:
                    with self._busy():
                        self._send(unique, *self._outcome(opcode, node, buffer[_IN_HEADER.size : length]))
            except OSError as error:
                if error.errno in (errno.ENODEV, errno.ECONNABORTED):
                    return  # unmounted
                log.warning("fuse connection error", error=str(error))
            with self._counting:
                if self._waiting > _SPARE_THREADS:
                    self._waiting -= 1
                    return

    @contextmanager
    def _busy(self) -> Iterator[None]:
        """One thread is always left waiting, so that reads from a stalled store hold up nobody else."""
        with self._counting:
            if self._waiting == 1:
                threading.Thread(target=self._serve, daemon=True).start()
            else:
                self._waiting -= 1
        try:
            yield
        finally:
            with self._counting:
                self._waiting += 1

    def _outcome(self, opcode: int, node: int, request: memoryview) -> tuple[int, bytes]:
        try:
            return 0, self._answer(opcode, node, request)
        except KeyError:
            return -errno.ENOENT, b""
        except OSError as error:
            return -(error.errno or errno.EIO), b""
        except StorageError as error:
            log.warning("disk request failed", error=str(error))
            return -errno.EIO, b""

    def _answer(self, opcode: int, node: int, request: memoryview) -> bytes:
        match opcode:
            case _Op.READ:
                offset, size = _TRANSFER.unpack_from(request)
                stack = self._exports[node].stack
                return stack.read(offset, min(size, stack.size - offset)) if offset < stack.size else b""
            case _Op.WRITE:
                offset, size = _TRANSFER.unpack_from(request)
                self._exports[node].stack.write(offset, request[_TRANSFER.size : _TRANSFER.size + size])
                return struct.pack("<I4x", size)
            case _Op.FALLOCATE:
                offset, length, mode = _FALLOCATE.unpack_from(request)
                if mode & (_PUNCH_HOLE | _ZERO_RANGE):
                    self._exports[node].stack.discard(offset, length)
                return b""
            case _Op.FSYNC | _Op.RELEASE:
                return b""  # every write is in the host's page cache before it is acknowledged
            case _Op.OPEN:
                # A disk is cached by its guest and at its layers. A read-only file is cached to be shared.
                return struct.pack(
                    "<QI4x", 0, _DIRECT_IO if self._exports[node].stack.writable else _KEEP_CACHE
                )
            case _Op.LOOKUP:
                name = bytes(request).rstrip(b"\0")
                child = int(name) if name.isdigit() else 0
                return struct.pack("<QQQQ8x", child, 0, _FOREVER, _FOREVER) + self._attributes(child)
            case _Op.GETATTR:
                return struct.pack("<Q8x", _FOREVER) + self._attributes(node)
            case _Op.STATFS:
                return struct.pack("<40xIII28x", 4096, 255, 4096)
            case _Op.INIT:
                _, _, readahead, offered = struct.unpack_from("<IIII", request)
                flags = offered & (_ASYNC_READ | _BIG_WRITES | _MAX_PAGES)
                return struct.pack("<IIIIHHIIH34x", 7, 31, readahead, flags, 4096, 3072, MIB, 1, MIB // 4096)
        raise OSError(errno.ENOSYS, "not a request that a disk needs")

    def _attributes(self, node: int) -> bytes:
        if node == _ROOT:
            return _ATTRIBUTES.pack(node, 0, 0, stat.S_IFDIR | 0o700, 2, 0, 0, 4096)
        stack, owner = self._exports[node]
        mode = stat.S_IFREG | (0o600 if stack.writable else 0o444)
        return _ATTRIBUTES.pack(node, stack.size, stack.size // 512, mode, 1, owner, owner, 4096)
