"""How reads of remote files wait, retry and fail."""

import math
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from concurrent.futures import Future, wait
from contextlib import suppress
from typing import NoReturn

from aenvd.errors import AenvError, DataLost, InvalidRequest, StorageError

_MAX_TRACED_CHUNKS = 2048  # for each blob
_MAX_BACKOFF = 2
# If no write has found the disk full for this long, the next one that does gets a new timeout.
_DISK_FULL_RESET_SECONDS = 2
# A wait is a *stall* once it has lasted this long. A healthy store answers sooner, so a guest cannot cause
# a stall just by reading a lot.
_STALL_SECONDS = 1
_STALL_REPORT_INTERVAL = 0.5


class ReadDeferred(Exception):
    """A read would have to wait while its guest is being paused. The stack answers it with placeholders."""


class ReadContext:
    """Decides how long reads of remote files are retried, and what happens when one fails.

    All the layers of a stack share one context, which also records the chunks that were read.
    """

    def __init__(self, seconds: float) -> None:
        self.touched: defaultdict[str, set[int]] = defaultdict(set)
        # While `defers` is set, a read that would wait raises ReadDeferred, and sets `has_deferred`.
        self.defers = self.has_deferred = False
        self._timeout = seconds
        self._report: Callable[[str], None] | None = None
        self._abandoned = threading.Event()
        self._disk_full_since = self._disk_last_full = -math.inf
        self._report_stall: Callable[[float], None] = lambda _: None
        self._stall_lock, self._stall_reported_until = threading.Lock(), -math.inf

    def serve_guest(
        self, seconds: float, report: Callable[[str], None], report_stall: Callable[[float], None]
    ) -> None:
        """Start to serve a guest, which must never see a failed read.

        From now on a failure is passed to `report`, and the read blocks until `abandon` is called.
        `report_stall` is given the seconds of each stall, in pieces as it goes on.
        """
        self._timeout, self._report, self._report_stall = seconds, report, report_stall

    def abandon(self) -> None:
        """Fail every read and write that is waiting, because the guest has stopped."""
        self._abandoned.set()

    def record_read(self, name: str, chunks: Iterable[int]) -> None:
        if len(self.touched[name]) < _MAX_TRACED_CHUNKS:
            self.touched[name].update(chunks)

    def _fail(self, why: str) -> NoReturn:
        if self._report and not self._abandoned.is_set():
            self._report(why)
            self._abandoned.wait()
        raise StorageError(why)

    def _note_waiting(self, since: float) -> None:
        """Report a stall. Time in which several requests wait is counted once."""
        with self._stall_lock:
            now = time.monotonic()
            unreported = now - max(since, self._stall_reported_until)
            if now - since >= _STALL_SECONDS and unreported >= _STALL_REPORT_INTERVAL:
                self._stall_reported_until = now
                self._report_stall(unreported)

    def wait_for_disk_space(self) -> bool:
        """Sleep before a guest's write to a full disk is retried. Returns False once `abandon` is called."""
        if time.monotonic() - self._disk_last_full > _DISK_FULL_RESET_SECONDS:
            self._disk_full_since = time.monotonic()
        if time.monotonic() - self._disk_full_since > self._timeout:
            with suppress(StorageError):
                self._fail(f"a write waited {self._timeout:g} s for room on the node's disk")
        self._abandoned.wait(0.1)
        self._note_waiting(self._disk_full_since)
        self._disk_last_full = time.monotonic()
        return not self._abandoned.is_set()

    def _back_off(self, seconds: float) -> None:
        end = time.monotonic() + seconds
        while not (self.defers or self._abandoned.is_set()) and (left := end - time.monotonic()) > 0:
            self._abandoned.wait(min(left, 0.1))

    def wait_for(self, fetching: Future[bytes], retry: Callable[[], Future[bytes]]) -> bytes:
        """Wait for a chunk. After a temporary failure, call `retry` to fetch it again, until the timeout."""
        began = time.monotonic()
        deadline, backoff, last_error = began + self._timeout, 0.05, "it has not answered"
        while not self._abandoned.is_set() and time.monotonic() < deadline:
            done = wait([fetching], timeout=0 if self.defers else 0.1).done
            self._note_waiting(began)
            if self.defers and (not done or fetching.exception()):
                self.has_deferred = True
                raise ReadDeferred
            if done:
                try:
                    return fetching.result()
                except (DataLost, InvalidRequest) as error:
                    self._fail(str(error))
                except AenvError as error:
                    last_error = str(error)
                self._back_off(backoff)
                fetching, backoff = retry(), min(2 * backoff, _MAX_BACKOFF)
        fetching.cancel()
        if self._abandoned.is_set() and time.monotonic() < deadline:
            raise StorageError("a read from the store was abandoned, as its guest has stopped")
        self._fail(f"a read from the store stalled for {self._timeout:g} s: {last_error}")
