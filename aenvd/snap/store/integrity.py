"""Detects corruption in blobs that are opened as files on this host.

A remote blob is checked chunk by chunk as it is fetched, but a local file is read in place, so it is checked
as a whole. Its fast XXH3 checksum is kept in an extended attribute. If a published blob lacks that attribute,
its content is compared with the SHA-256 digest that is its name.
"""

import errno
import hashlib
import mmap
import os
import threading
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import trio
from cachetools import LRUCache
from xxhash import xxh3_128

from aenvd._util.files import MIB, opened, storage_errors
from aenvd._util.tasks import in_abandoned_thread, in_thread
from aenvd.errors import DataLost, StorageError, is_shortage
from aenvd.snap.format.manifest import DIGEST_PREFIX, Blob

_ATTRIBUTE = "user.aenvd.xxh3"
# A start waits while this many bytes are checked. Any further files are checked while the guest runs.
_MAX_AWAITED_BYTES = 64 * MIB
_MAX_CACHED_CHECKS = 20_000
_POLL_SECONDS = 0.2

BlobOnHost = tuple[Blob, Path]


def _pieces(path: Path, *, cached: bool) -> Iterator[memoryview]:
    try:
        with opened(path, os.O_RDONLY if cached else os.O_RDONLY | os.O_DIRECT) as fd:
            buffer = memoryview(mmap.mmap(-1, MIB, flags=mmap.MAP_PRIVATE))
            while (count := os.readv(fd, [buffer])) == MIB:
                yield buffer
            yield buffer[:count]
    except OSError as error:
        if cached or error.errno != errno.EINVAL:
            raise
        yield from _pieces(path, cached=True)  # EINVAL means that the filesystem has no direct I/O


def stored_checksum(path: Path) -> bytes | None:
    with suppress(OSError):
        return os.getxattr(path, _ATTRIBUTE)
    return None


def _checksum(pieces: Iterable[memoryview]) -> bytes:
    quick = xxh3_128()
    for piece in pieces:
        quick.update(piece)
    return quick.digest()


def store_checksum(path: Path) -> None:
    """Store the checksum of a file that this node has just finished writing. This call blocks."""
    if stored_checksum(path) is None:
        checksum = _checksum(_pieces(path, cached=True))
        with suppress(OSError):
            os.setxattr(path, _ATTRIBUTE, checksum)


def check_file(blob: Blob, path: Path, abandoned: threading.Event | None = None) -> None:
    """Raise DataLost if the file is corrupt, or StorageError if it cannot be read. This call blocks.

    A large file is read with direct I/O, so that it does not fill the page cache.
    """

    def pieces() -> Iterator[memoryview]:
        for piece in _pieces(path, cached=blob.size <= _MAX_AWAITED_BYTES):
            if abandoned and abandoned.is_set():
                raise StorageError(f"the check of layer {blob.name} was abandoned")
            yield piece

    corrupt = DataLost(f"layer {blob.name} is corrupt, in {path}")
    with storage_errors(f"read layer {blob.name}"):
        if path.stat().st_size != blob.size:
            raise corrupt
        stored = stored_checksum(path)
        if stored and stored == _checksum(pieces()):
            return
        if blob.is_local:
            if stored:
                raise corrupt
            return
        whole, quick = hashlib.sha256(), xxh3_128()
        for piece in pieces():
            whole.update(piece)
            quick.update(piece)
    if DIGEST_PREFIX + whole.hexdigest() != blob.name:
        raise corrupt
    with suppress(OSError):
        os.setxattr(path, _ATTRIBUTE, quick.digest())


def _check_despite_shortages(blob: Blob, path: Path, abandoned: threading.Event) -> None:
    """Check a file, retrying while the host is short of a resource, since a failed check stops a guest."""
    while True:
        try:
            return check_file(blob, path, abandoned)
        except StorageError as error:
            if not is_shortage(error.__cause__) or abandoned.wait(_POLL_SECONDS):
                raise


class _Version(NamedTuple):
    inode: int
    modified: int


class IntegrityChecker:
    """Checks files in threads, and remembers the results, so that an unchanged file is checked only once."""

    def __init__(self) -> None:
        self._checks: LRUCache[str, tuple[_Version, Future[None]]] = LRUCache(_MAX_CACHED_CHECKS)
        self._small = ThreadPoolExecutor(4, "check")
        # Large files are checked at low priority. On Linux, `nice` affects only the calling thread.
        self._large = ThreadPoolExecutor(1, "check-large", os.nice, (10,))
        self._closed = threading.Event()
        # One future stands for every check that has passed, since each future takes kilobytes.
        self._passed: Future[None] = Future()
        self._passed.set_result(None)

    def close(self) -> None:
        self._closed.set()
        for checkers in (self._small, self._large):
            checkers.shutdown(wait=False, cancel_futures=True)

    def forget(self, names: Iterable[str]) -> None:
        for name in names:
            self._checks.pop(name, None)

    def _earlier(self, name: str, version: _Version) -> Future[None] | None:
        """The earlier check of this version of the file. None if there was none, or it could not finish."""
        checked, check = self._checks.get(name, (None, self._passed))
        if checked != version:
            return None
        if not check.done() or isinstance(check.exception(), DataLost):
            return check
        return None if check.exception() else self._passed

    async def begin(self, files: Sequence[BlobOnHost]) -> list[Future[None]]:
        """Start to check the files, and wait for the smallest ones, up to _MAX_AWAITED_BYTES in all.

        Raises DataLost if a file is corrupt. Returns the checks that are still running, to pass to `watch`.
        """

        def versions() -> list[_Version]:
            with storage_errors("open a layer"):
                return [_Version((status := path.stat()).st_ino, status.st_mtime_ns) for _, path in files]

        budget, awaited, left = _MAX_AWAITED_BYTES, [], []
        files = sorted(files, key=lambda file: file[0].size)
        for (blob, path), version in zip(files, await in_thread(versions), strict=True):
            check = self._earlier(blob.name, version)
            if not (check and check.done()):
                budget -= blob.size
            if not check and budget >= 0:
                check = self._small.submit(check_file, blob, path, self._closed)
            check = check or self._large.submit(_check_despite_shortages, blob, path, self._closed)
            self._checks[blob.name] = (version, check)
            if check.done() or budget >= 0:
                awaited.append((blob.name, version, check))
            else:
                left.append(check)
        for name, version, check in awaited:
            if check.done():
                check.result()
            else:
                await in_abandoned_thread(check.result)
            self._checks[name] = (version, self._passed)
        return left

    @staticmethod
    async def watch(checks: Sequence[Future[None]]) -> None:
        """Wait for the checks to end, and raise the error of any that fails."""
        for check in checks:
            while not check.done():  # noqa: ASYNC110
                await trio.sleep(_POLL_SECONDS)
            check.result()
