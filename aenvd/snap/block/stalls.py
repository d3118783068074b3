"""Counts the time for which guests' disk requests wait for a slow store, or for room on the node's disk.

A time limit that passes during such a wait must not be blamed on the guest, since a trainer would then score
the node's outage against its policy.
"""

import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import trio
from attrs import define

from aenvd.errors import AenvError, GuestError, NodeStalled

# A time limit that is missed is the node's fault, if storage stalled for more than this share of it.
STALLED_SHARE = 0.1

# A worker reports a stall as it goes on, but not while it backs off between tries. A failed operation also
# takes a moment to end its VM.
_CURRENT_SECONDS = 5


@define
class Stalls:
    seconds: float = 0
    _reported_at: float = -math.inf

    def add(self, seconds: float) -> None:
        self.seconds += seconds
        self._reported_at = trio.current_time()

    @property
    def is_current(self) -> bool:
        return trio.current_time() - self._reported_at < _CURRENT_SECONDS


@contextmanager
def blaming_stalls(stalls: Iterable[Stalls], kind: type[AenvError] = GuestError) -> Iterator[None]:
    """Raise NodeStalled in place of an error of this `kind` that comes during a stall."""
    try:
        yield
    except kind as error:
        if any(each.is_current for each in stalls):
            raise NodeStalled(f"{error}, while its disk waited for the node's storage") from None
        raise
