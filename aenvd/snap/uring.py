"""Just enough of io_uring (linux/io_uring.h) to pass commands to a driver."""

import ctypes
import errno
import mmap
import os
import struct

from aenvd import linux

_SETUP, _ENTER = 425, 426  # the same on x86-64 and arm64
_LARGE_ENTRIES = 1 << 10
_GET_EVENTS = 1
_DRIVER_COMMAND = 46
_ENTRIES_OFFSET = 0x10000000
_ENTRY = struct.Struct("<B3xiI20xQ8x80s")  # opcode, fd, command, user data, payload
_COMPLETION = struct.Struct("<Qi4x")  # user data, result


def address_of(buffer: mmap.mmap | bytearray) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(buffer))


class Ring:
    """For use by one thread, with at most `depth` commands in flight."""

    def __init__(self, depth: int) -> None:
        parameters = bytearray(120)
        struct.pack_into("<I", parameters, 8, _LARGE_ENTRIES)
        self._fd = linux.syscall(_SETUP, depth, address_of(parameters))
        self._depth, self._completions = struct.unpack_from("<II", parameters)
        # Positions of the rings' counters and arrays, as indexes of 32-bit words.
        _, self._tail, *_, slots = (at // 4 for at in struct.unpack_from("<7I", parameters, 40))
        self._seen, self._completed, *_, results = (
            at // 4 for at in struct.unpack_from("<6I", parameters, 80)
        )
        self._results = results * 4
        size = max((slots + self._depth) * 4, self._results + self._completions * _COMPLETION.size)
        self._rings = mmap.mmap(self._fd, size)
        self._entries = mmap.mmap(self._fd, self._depth * _ENTRY.size, offset=_ENTRIES_OFFSET)
        # Through this view each counter is read and written whole, as the kernel needs.
        self._words = memoryview(self._rings).cast("I")
        for slot in range(self._depth):
            self._words[slots + slot] = slot
        self._unsubmitted = 0

    def queue(self, fd: int, command: int, payload: bytes, user_data: int = 0) -> None:
        tail = self._words[self._tail]
        at = tail % self._depth * _ENTRY.size
        _ENTRY.pack_into(self._entries, at, _DRIVER_COMMAND, fd, command, user_data, payload)
        self._words[self._tail] = (tail + 1) & 0xFFFFFFFF
        self._unsubmitted += 1

    def submit(self, wait_for: int = 1) -> list[tuple[int, int]]:
        """Submit what is queued. Returns the user data and result of each completed command."""
        while True:
            try:
                self._unsubmitted -= linux.syscall(
                    _ENTER, self._fd, self._unsubmitted, wait_for, _GET_EVENTS, 0, 0
                )
            except OSError as error:
                if error.errno != errno.EINTR:
                    raise
            seen = self._words[self._seen]
            count = (self._words[self._completed] - seen) & 0xFFFFFFFF
            if count >= wait_for and not self._unsubmitted:
                break
        positions = (self._results + (seen + n) % self._completions * _COMPLETION.size for n in range(count))
        completed = [_COMPLETION.unpack_from(self._rings, at) for at in positions]
        self._words[self._seen] = (seen + count) & 0xFFFFFFFF
        return completed

    def close(self) -> None:
        self._words.release()
        self._rings.close()
        self._entries.close()
        os.close(self._fd)
