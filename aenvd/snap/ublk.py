"""Exports a stack as a block device, through the kernel's ublk driver (linux/ublk_cmd.h)."""

import errno
import mmap
import os
import struct
import threading
from concurrent.futures import Future
from contextlib import ExitStack, closing, suppress
from pathlib import Path

from aenvd import linux
from aenvd.files import opened
from aenvd.log import log
from aenvd.snap.lsmt import SECTOR
from aenvd.snap.stack import Stack
from aenvd.snap.uring import Ring, address_of

CONTROL = Path("/dev/ublk-control")

_COMMAND = struct.Struct("<IHHQQ8x")  # device, queue, buffer length, buffer address, argument
_INFO = struct.Struct("<HH4xIIi4xQQ24x")  # queues, depth, buffer size, device, pid, flags, our mark
_PARAMETERS = struct.Struct("<II IBBBBI4xQ8x IIIIH2x")
_REQUEST = struct.Struct("<IIQ8x")  # operation, sector count, first sector
_RESULT = struct.Struct("<HHiQ")  # queue, tag, result, buffer address
_GET_INFO = 0x80207502
_ADD, _DELETE, _START, _STOP, _SET_PARAMETERS = 0xC0207504, 0xC0207505, 0xC0207506, 0xC0207507, 0xC0207508
_FETCH, _COMMIT_AND_FETCH = 0xC0107520, 0xC0107521
_READ, _WRITE, _FLUSH, _DISCARD, _WRITE_ZEROES = 0, 1, 2, 3, 5
_IOCTL_ENCODING = 1 << 6
_BASIC_AND_DISCARD = 3
_ANY_DEVICE = 0xFFFFFFFF
_DEPTH = 8
_BUFFER_SIZE = 256 << 10
_LONGEST_DISCARD = (1 << 30) // SECTOR

_UDEV_RULES = Path("/run/udev/rules.d/10-aenvd.rules")
_UDEV_RULE = 'KERNEL=="ublkb*", ENV{UDEV_DISABLE_PERSISTENT_STORAGE_RULES_FLAG}="1", OPTIONS:="nowatch"\n'


def _control(command: int, device: int, buffer: bytearray | None = None, argument: int = 0) -> None:
    address = address_of(buffer) if buffer else 0
    with opened(CONTROL, os.O_RDWR) as fd, closing(Ring(1)) as ring:
        ring.queue(fd, command, _COMMAND.pack(device, 0xFFFF, len(buffer or b""), address, argument))
        [(_, result)] = ring.submit()
    if result < 0:
        raise OSError(-result, f"ublk: {os.strerror(-result)}")


def add_device(mark: int) -> int:
    """Reserve a device. The kernel keeps `mark` with it, so that its owner can find it after a crash."""
    info = bytearray(_INFO.pack(1, _DEPTH, _BUFFER_SIZE, _ANY_DEVICE, 0, _IOCTL_ENCODING, mark))
    _control(_ADD, _ANY_DEVICE, info)
    return int(_INFO.unpack(info)[3])


def delete_device(device: int) -> None:
    """Returns once nothing has the device open."""
    _control(_DELETE, device)


def delete_marked_devices(mark: int) -> None:
    for node in Path("/sys/class/ublk-char").glob("ublkc*"):
        device, info = int(node.name.removeprefix("ublkc")), bytearray(_INFO.size)
        with suppress(OSError):  # its owner has just deleted it
            _control(_GET_INFO, device, info)
            if _INFO.unpack(info)[6] == mark:
                delete_device(device)


def block_path(device: int) -> Path:
    return Path(f"/dev/ublkb{device}")


def write_back(device: int, *, wait: bool) -> None:
    """Push the device's own page cache down to its stack, and drop what is clean.

    Firecracker has no O_DIRECT, so that cache holds recent writes and a second copy of reads. Never
    call this in the process that serves the device: if killed meanwhile, it could not exit.
    """
    with opened(block_path(device)) as fd:
        if wait:
            os.fsync(fd)
        else:
            os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_DONTNEED)


def keep_udev_away() -> None:
    """Otherwise udev would parse each guest's filesystem, looking for a label."""
    if _UDEV_RULES.parent.parent.is_dir():
        _UDEV_RULES.parent.mkdir(exist_ok=True)
        _UDEV_RULES.write_text(_UDEV_RULE)


class UblkServer:
    """Serves a reserved device from a thread of its own, until `stop`."""

    def __init__(self, device: int, stack: Stack) -> None:
        self._device, self._stack = device, stack
        # No volatile cache is declared, as a write is acknowledged only once a flush would be.
        basic = (0, 9, 12, 12, 9, _BUFFER_SIZE // SECTOR, stack.size // SECTOR)
        discard = (0, 4096, _LONGEST_DISCARD, _LONGEST_DISCARD, 1)
        parameters = _PARAMETERS.pack(_PARAMETERS.size, _BASIC_AND_DISCARD, *basic, *discard)
        _control(_SET_PARAMETERS, device, bytearray(parameters))
        fetching: Future[None] = Future()
        self._thread = threading.Thread(target=self._run, args=(fetching,), daemon=True)
        self._thread.start()
        fetching.result()
        _control(_START, device, argument=os.getpid())

    def stop(self) -> None:
        _control(_STOP, self._device)
        self._thread.join()

    def _run(self, fetching: Future[None]) -> None:
        try:
            with ExitStack() as held:
                fd = held.enter_context(opened(Path(f"/dev/ublkc{self._device}"), os.O_RDWR))
                requests = held.enter_context(mmap.mmap(fd, mmap.PAGESIZE, prot=mmap.PROT_READ))
                buffers = held.enter_context(mmap.mmap(-1, _DEPTH * _BUFFER_SIZE, flags=mmap.MAP_PRIVATE))
                ring = held.enter_context(closing(Ring(_DEPTH)))
                # The kernel does not scan a device for partitions when its server is unprivileged.
                linux.drop_admin_capability()
                self._serve(fd, ring, requests, buffers, fetching)
        except Exception as error:
            if fetching.done():
                log.exception("ublk queue failed", device=self._device)
            else:
                fetching.set_exception(error)

    def _serve(
        self, fd: int, ring: Ring, requests: mmap.mmap, buffers: mmap.mmap, fetching: Future[None]
    ) -> None:
        base = address_of(buffers)
        for tag in range(_DEPTH):
            ring.queue(fd, _FETCH, _RESULT.pack(0, tag, -1, base + tag * _BUFFER_SIZE), tag)
        for _, status in ring.submit(wait_for=0):
            raise OSError(-status, f"ublk: {os.strerror(-status)}")
        fetching.set_result(None)
        live = _DEPTH
        while live:
            for tag, status in ring.submit():
                if status < 0:
                    live -= 1
                    continue
                at = tag * _BUFFER_SIZE
                result = self._perform(base + at, *_REQUEST.unpack_from(requests, tag * _REQUEST.size))
                ring.queue(fd, _COMMIT_AND_FETCH, _RESULT.pack(0, tag, result, base + at), tag)

    def _perform(self, buffer: int, operation: int, sectors: int, first: int) -> int:
        kind, offset, length = operation & 0xFF, first * SECTOR, sectors * SECTOR
        try:
            if kind == _READ:
                self._stack.read_into(offset, buffer, length)
            elif kind == _WRITE:
                self._stack.write_from(offset, buffer, length)
            elif kind in (_DISCARD, _WRITE_ZEROES):
                self._stack.discard(offset, length)
            elif kind != _FLUSH:
                return -errno.EOPNOTSUPP
        except OSError as error:
            log.warning("disk request failed", device=self._device, error=str(error))
            return -(error.errno or errno.EIO)
        return length
