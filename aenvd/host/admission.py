"""Admission control: measures the node's free memory and disk, and refuses a start that would not fit."""

import shutil
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager
from typing import NamedTuple, cast

import psutil
import trio
from attrs import frozen

from aenvd import metrics
from aenvd._util.fair_queue import FairQueue
from aenvd._util.files import MIB, storage_errors
from aenvd._util.tasks import in_thread
from aenvd.errors import AtCapacity
from aenvd.host.resources import Host
from aenvd.host.start_queue import StartQueue
from aenvd.vm.vmm.jail import Jail

# The memory and the disk that a new sandbox is assumed to need, until a measurement includes it.
_ALLOWANCE = 64 * MIB
_DISK_MARGIN = 256 * MIB
# The disk counts as short if, at the rate it is filling, it would run short within this many measurements.
_MEASUREMENTS_AHEAD = 3
_WAIT_CHECK_SECONDS = 0.5


@frozen(eq=False)
class _Ticket:
    """One request's place in the queue for room."""

    id: str  # its sandbox's


class Headroom(NamedTuple):
    """The bytes of memory that are available under one limit, and that limit."""

    available: int
    total: int

    @property
    def percent(self) -> float:
        return 100 * self.available / self.total

    def short_of(self, percent: float) -> int:
        """The bytes that must be freed for `percent` to be available. Negative if there is a surplus."""
        return int(self.total * percent / 100) - self.available


class Admission:
    """Decides whether another sandbox may start, from figures that `measure` refreshes."""

    def __init__(self, host: Host, running_of: Callable[[str], int]) -> None:
        """`running_of` counts a team's running sandboxes."""
        self._host = host
        self._room_queue = FairQueue(lambda: not self._shortage(), running_of)
        self.queue = StartQueue(host.config.orchestrator.start_queue_timeout_secs)
        self.admitted: set[str] = set()  # the IDs of the sandboxes that are running or starting
        self._starting: set[str] = set()
        self._unmeasured: set[str] = set()
        self.closed = False  # true during a drain, which moves the node's sandboxes to other nodes
        self._disk_free = 0
        self._take_measurements([], 0)

    def _take_measurements(self, jails: list[Jail], in_runners: int) -> None:
        host, private = self._host, in_runners + sum(jail.resident_memory() for jail in jails)
        machine = psutil.virtual_memory()
        rooms = [Headroom(machine.available, machine.total)]
        if use := host.claim.cgroups.memory_use():
            rooms.append(Headroom(use[1] - use[0], use[1]))
        if limit := (host.config.memory.limit_mib or 0) * MIB:
            rooms.append(Headroom(limit - private, limit))
        self._rooms, self.private_memory = rooms, private
        with storage_errors("measure the disk"):
            free = shutil.disk_usage(host.store.local.folder).free
        # Keep enough disk to pause every sandbox. A pause writes at most the sandbox's private memory.
        self._disk_left, self._disk_growth = free - private - _DISK_MARGIN, max(self._disk_free - free, 0)
        self._disk_free = free
        metrics.MEMORY_AVAILABLE.set(self.memory().available)

    async def measure(self, measure_runners: Callable[[int], Awaitable[int]]) -> None:
        """`measure_runners` gets the disk's room for spools, and returns the VMMs' private memory."""
        started = self._unmeasured - self._starting
        in_runners = await measure_runners(self._disk_left)
        await in_thread(self._take_measurements, list(self._host.vms.vmm_pool.jails), in_runners)
        self._unmeasured -= started
        self._room_queue.serve()

    def memory(self, promised: int = 0) -> Headroom:
        """The headroom under the tightest limit: the host's memory, our cgroup or `memory.limit_mib`.

        `promised` bytes are counted as already used.
        """
        rooms = (Headroom(room.available - promised, room.total) for room in self._rooms)
        return min(rooms, key=lambda room: room.percent)

    @property
    def queued(self) -> int:
        """How many starts are waiting for room, or for their turn."""
        return self.queue.waiting + self._room_queue.waiting

    @property
    def starting(self) -> int:
        """How many sandboxes are starting, or are queued to start."""
        return len(self._starting) + self.queued

    @property
    def is_short_of_disk(self) -> bool:
        """Whether the disk has too little room to pause every sandbox, or is filling so fast that it will."""
        return self._disk_left < _MEASUREMENTS_AHEAD * self._disk_growth

    @property
    def room(self) -> int:
        """An estimate of how many more sandboxes the node would admit."""
        config = self._host.config
        surplus = min(-self.memory().short_of(config.memory.refuse_below_percent), self._disk_left)
        by_count = config.orchestrator.max_running_sandboxes - len(self.admitted)
        return 0 if self.closed else max(min(by_count, surplus // _ALLOWANCE - len(self._unmeasured)), 0)

    def _promised(self) -> set[str]:
        """The IDs of the sandboxes that have waited for room and been given it, but have not yet used it."""
        return {cast(_Ticket, ticket).id for ticket in self._room_queue.served} - self.admitted

    def _shortage(self) -> tuple[str, str] | None:
        """What keeps one more sandbox from starting, and a sentence about it."""
        config, promised = self._host.config, len(self._promised())
        allowance = (len(self._unmeasured) + promised + 1) * _ALLOWANCE
        if len(self.admitted) + promised >= config.orchestrator.max_running_sandboxes:
            return "count", "that is its configured limit"
        if (room := self.memory(allowance)).percent < config.memory.refuse_below_percent:
            return "memory", f"only {max(room.available, 0) // MIB} MiB of memory would be left"
        if self._disk_left < allowance:
            return "disk", "its disk would be too full to pause them all"
        return None

    def check_open(self) -> None:
        if self.closed:
            raise AtCapacity("this node is being drained, and starts nothing", reason="node_draining")

    def check(self, id: str | None = None) -> None:
        """Raise AtCapacity unless one more sandbox may start, or room has been kept for sandbox `id`."""
        self.check_open()
        self._room_queue.serve()  # those who wait come first
        if id not in self._promised() and (shortage := self._shortage()):
            resource, cause = shortage
            metrics.REFUSALS.labels(resource).inc()
            # The message starts with E2B's own words, which clients look for to recognise a full service.
            raise AtCapacity(
                f"you have reached the maximum number of concurrent E2B sandboxes ({len(self.admitted)}) "
                f"on this node: {cause}",
                reason=f"node_{resource}_exhausted",
            )

    @asynccontextmanager
    async def room_for(
        self, team: str, id: str, seconds: float, check_wanted: Callable[[], None]
    ) -> AsyncIterator[None]:
        """Keep room for sandbox `id` during the block. Raises AtCapacity if none comes within `seconds`.

        Room goes first to the waiting team that runs the fewest sandboxes here. `check_wanted` is called
        during the wait, and may raise to end it.
        """
        give_up, ticket = trio.current_time() + seconds, _Ticket(id)
        try:
            turn = self._room_queue.join(team, ticket)
            # A sandbox that another request has resumed meanwhile needs no room.
            while not (turn.is_set() or id in self.admitted):
                self.check_open()
                check_wanted()
                if trio.current_time() >= give_up:
                    self.check(id)
                    break
                with trio.move_on_at(min(give_up, trio.current_time() + _WAIT_CHECK_SECONDS)):
                    await turn.wait()
            yield
        finally:
            self._room_queue.leave(ticket)

    @contextmanager
    def admitting(self, id: str) -> Iterator[None]:
        """Count a sandbox as starting for the length of the block, and as admitted until `release`."""
        for ids in (self.admitted, self._starting, self._unmeasured):
            ids.add(id)
        try:
            yield
        finally:
            self._starting.discard(id)

    def release(self, id: str) -> None:
        self.admitted.discard(id)
        self._unmeasured.discard(id)
        self._room_queue.serve()
