"""A sandbox's recent events and samples of its use. They are in memory, and go with the daemon."""

import math
from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from datetime import datetime

import trio
from attrs import Factory, frozen

from aenvd.errors import AenvError
from aenvd.sandbox.guest import Guest
from aenvd.snap.manifest import now

EVENTS_KEPT, SAMPLES_KEPT = 500, 720

_SAMPLE_SECONDS = 10
_FIRST_INTERVAL = 0.1
_WATCHED_SECONDS = 120


@frozen
class Event:
    message: str
    fields: Mapping[str, str]
    at: datetime = Factory(now)


@frozen
class Sample:
    cpu_percent: float
    memory_total: int
    memory_used: int
    memory_cached: int
    disk_total: int
    disk_used: int
    at: datetime = Factory(now)


def _cpu_ticks(stat: bytes | None) -> tuple[int, int]:
    """Busy, and in all."""
    ticks = [int(word[:20]) for word in (stat or b"").split(maxsplit=9)[1:9]]
    return sum(ticks) - ticks[3] - ticks[4], sum(ticks)


class Journal:
    def __init__(self) -> None:
        self.events: deque[Event] = deque(maxlen=EVENTS_KEPT)
        self.samples: deque[Sample] = deque(maxlen=SAMPLES_KEPT)
        self.sampling = trio.Lock()
        self._ticks: tuple[int, int] | None = None
        self._sampled_at = self._watched_at = -math.inf

    @property
    def age(self) -> float:
        """Of the last attempt at a sample."""
        return trio.current_time() - self._sampled_at

    @property
    def is_watched(self) -> bool:
        return trio.current_time() - self._watched_at < _WATCHED_SECONDS

    def watch(self) -> None:
        """Someone has asked for its samples."""
        self._watched_at = trio.current_time()

    def note(self, message: str, **fields: object) -> None:
        self.events.append(Event(message, {name: str(value)[:200] for name, value in fields.items()}))

    async def sample(self, guest: Guest) -> Sample | None:
        """A guest that is silent, or that reports nonsense, leaves a gap."""
        async with self.sampling:
            self._sampled_at = trio.current_time()
            with trio.move_on_after(_SAMPLE_SECONDS), suppress(AenvError, ValueError, LookupError):
                if self._ticks is None:
                    self._ticks = _cpu_ticks(*await guest.files.read_small(["/proc/stat"]))
                    await trio.sleep(_FIRST_INTERVAL)
                stat, meminfo = await guest.files.read_small(["/proc/stat", "/proc/meminfo"])
                disk_total, disk_free = await guest.files.usage("/")
                rows = (line.split() for line in (meminfo or b"").splitlines()[:8])
                memory = {row[0]: int(row[1][:15]) << 10 for row in rows}
                before, self._ticks = self._ticks, _cpu_ticks(stat)
                busy = (self._ticks[0] - before[0]) / max(self._ticks[1] - before[1], 1)
                total = memory[b"MemTotal:"]
                used = (total, total - memory[b"MemAvailable:"], memory[b"Cached:"])
                self.samples.append(
                    Sample(round(100 * min(max(busy, 0), 1), 2), *used, disk_total, disk_total - disk_free)
                )
                return self.samples[-1]
        return None
