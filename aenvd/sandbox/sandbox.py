"""One sandbox, across its instances. Its operations take turns, and each leaves a legal state."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from datetime import datetime, timedelta
from itertools import starmap

import trio
from attrs import Factory, evolve, frozen

from aenvd import linux, metrics
from aenvd.errors import (
    AenvError,
    AtCapacity,
    Conflict,
    GuestError,
    GuestGone,
    InvalidRequest,
    StorageError,
    Unavailable,
)
from aenvd.log import log
from aenvd.sandbox.guest import Guest
from aenvd.sandbox.hooks import Params
from aenvd.sandbox.host import Host
from aenvd.sandbox.instance import running_instance
from aenvd.sandbox.journal import Journal
from aenvd.sandbox.lifecycle import Action, Cause, State, check
from aenvd.sandbox.rebooting import check_memory_can_run, disks_alone
from aenvd.sandbox.records import Options, Record, Records, Stop
from aenvd.sandbox.startup import start_up
from aenvd.sandbox.supervisor import Supervisor
from aenvd.snap.compaction import URGENT_DEPTH, merge_from
from aenvd.snap.devices import recover_layers
from aenvd.snap.manifest import Blob, Layers, Snapshot, now
from aenvd.snap.store import Holder
from aenvd.tasks import in_thread
from aenvd.vm.machine import Vmm
from aenvd.vm.policy import Policy

_EXPIRY_RETRY_SECONDS = 30
_LEAST_GUEST_MIB = 64


@frozen
class Surroundings:
    host: Host
    vmm: Vmm
    records: Records
    supervisors: trio.Nursery
    # Runs a chore in the background, and logs its failure.
    later: Callable[[Callable[[], Awaitable[None]]], None]
    # The sandboxes that exist. Each adds and removes itself.
    registry: dict[str, "Sandbox"]
    draining: trio.Event
    # The IDs of those that are running or starting.
    admitted: set[str] = Factory(set)

    def check_room(self) -> None:
        if self.draining.is_set():
            raise Unavailable("the node is shutting down")
        if len(self.admitted) >= (most := self.host.config.orchestrator.max_running_sandboxes):
            # Harnesses match on E2B's words.
            raise AtCapacity(
                f"you have reached the maximum number of concurrent E2B sandboxes ({most}) on this node"
            )


def _deletion_time(paused_at: datetime, retention: int | None) -> datetime | None:
    return paused_at + timedelta(seconds=retention) if retention else None


class Sandbox:
    def __init__(self, surroundings: Surroundings, record: Record) -> None:
        self.record, self.journal = record, Journal()
        self._around, self._host = surroundings, surroundings.host
        self._holder = self._host.store.holder()
        self._holder.add(record.snapshot.blobs())
        self._lock = trio.Lock()
        self._supervisor: Supervisor | None = None
        self._compacting = False

    @property
    def id(self) -> str:
        return self.record.id

    @property
    def is_running(self) -> bool:
        return self.record.state is State.RUNNING and bool(self._supervisor and self._supervisor.alive)

    @property
    def guest(self) -> Guest:
        if not self.is_running:
            raise GuestGone("the sandbox is not running")
        return self._running.instance.guest

    @property
    def _running(self) -> Supervisor:
        assert self._supervisor
        return self._supervisor

    @asynccontextmanager
    async def _turn(self, action: Action | None = None) -> AsyncIterator[None]:
        async with self._lock:
            # An instance that has died is dealt with first, whoever gets here first.
            if self._supervisor and not self._supervisor.alive:
                await self._supervisor.finished.wait()
                failure = self._supervisor.failure
                await self._end_instance()
                await self._salvage(*(failure or (Cause.VMM_CRASH, "")))
            if action:
                check(self.id, self.record.state, action)
            yield

    async def _save(self, record: Record, stop: Stop | None = None, *, durable: bool = False) -> None:
        record = evolve(record, last_stop=stop) if stop else record
        await in_thread(self._around.records.save, record, stop)
        self.record = record
        if stop:
            metrics.STOPS.labels(stop.cause).inc()
            self.journal.note("Sandbox stopped", cause=stop.cause, detail=stop.detail)
            log.info(
                "sandbox stopped", sandbox=self.id, cause=stop.cause, state=stop.outcome, detail=stop.detail
            )
        if durable:
            await in_thread(self._around.records.flush)

    async def _end_instance(self) -> None:
        supervisor, self._supervisor = self._supervisor, None
        self._around.admitted.discard(self.id)
        if supervisor:
            await supervisor.stop()

    async def _run(self, origin: Snapshot, timeout: float) -> None:
        """On failure the sandbox is as it was: the record changes only once the guest has answered."""
        around, previous = self._around, self.record
        supervisor = Supervisor(
            lambda: around.later(self._expire), lambda: around.later(self._notice_failure)
        )
        try:
            around.check_room()
            around.admitted.add(self.id)
            starting = running_instance(
                self._host, around.vmm, origin, self._holder, self.id, options=previous.options
            )
            await around.supervisors.start(supervisor.run, starting)
            self._supervisor = supervisor
            if origin.startup:
                await start_up(supervisor.instance.guest, origin.startup, self._host.config)
            if around.draining.is_set():
                raise Unavailable("the node is shutting down")
            around.registry[self.id] = self
            running = evolve(
                previous, state=State.RUNNING, memory_lost=False, delete_at=None, started_at=now()
            )
            # Durable for a resume: after a power loss the old pause must not pass for the latest state.
            await self._save(
                self._with_disks(self._ending_in(running, timeout)), durable=previous.state is State.PAUSED
            )
            self.journal.note("Sandbox resumed" if previous.state is State.PAUSED else "Sandbox created")
        except BaseException:
            await self._end_instance()
            if self.record.state is State.RUNNING:
                await self._save(previous)
            if not previous.writable:
                self._holder.keep_only(previous.snapshot.blobs() if previous.state is State.PAUSED else ())
            if previous.state is State.GONE:
                around.registry.pop(self.id, None)
            raise

    def _ending_in(self, record: Record, timeout: float) -> Record:
        self._running.expire_in(timeout)
        return evolve(record, end_at=now() + timedelta(seconds=timeout))

    def _with_disks(self, record: Record) -> Record:
        instance = self._running.instance
        return evolve(
            record, snapshot=instance.sealed_disks(), writable=instance.writable, unflushed_in=linux.boot_id()
        )

    async def start(self, timeout: float) -> None:
        """Bring a new sandbox into being."""
        async with self._turn():
            await self._run(self.record.snapshot, timeout)
        self._around.later(lambda: in_thread(self._around.records.flush))

    async def _set_timeout(self, timeout: float, *, may_shorten: bool) -> None:
        if may_shorten or now() + timedelta(seconds=timeout) > self.record.end_at:
            await self._save(self._ending_in(self.record, timeout))

    async def connect(self, timeout: float, *, reboot: bool = False, only_if_paused: bool = False) -> bool:
        """Resume it, or extend its life. Returns whether it was paused."""
        async with self._turn(Action.RESUME if only_if_paused else Action.CONNECT):
            record = self.record
            if record.state is State.RUNNING:
                await self._set_timeout(timeout, may_shorten=False)
                return False
            if record.memory_lost and not reboot:
                cause = record.last_stop and record.last_stop.cause
                raise Conflict(
                    f"sandbox {self.id} lost its memory ({cause}), and with it its processes. "
                    "Send memory=false (on_resume='reboot') to boot it from its disk",
                    reason="sandbox_memory_lost",
                )
            self._around.check_room()
            origin = await self._recovered_disks()
            if reboot:
                origin = await disks_alone(origin, self._host, self._around.vmm, self._holder)
            check_memory_can_run(origin, self._around.vmm)
            await self._run(origin, timeout)
            return True

    async def wake(self) -> bool:
        """For traffic: resume it if its creator asked for that, and it has memory. Returns whether it did."""
        if (timeout := self.record.options.wakes_for) is None or (
            self.is_running and not self._lock.locked()
        ):
            return False
        async with self._turn():
            if self.record.state is not State.PAUSED or not self.record.snapshot.memory:
                return False
            check_memory_can_run(self.record.snapshot, self._around.vmm)
            await self._run(self.record.snapshot, timeout)
            return True

    async def _set_options(self, options: Options) -> None:
        await self._save(evolve(self.record, options=options), durable=True)

    async def set_policy(self, policy: Policy) -> None:
        async with self._turn(Action.CONFIGURE):
            egress, options = self._supervisor and self._supervisor.instance.egress, self.record.options
            await self._set_options(evolve(options, egress=policy))
            try:
                if egress:
                    await egress.enforce(policy)
            except BaseException:
                await self._set_options(options)
                raise

    async def set_retention(self, retention: int) -> None:
        async with self._turn(Action.CONFIGURE):
            record = evolve(self.record, options=evolve(self.record.options, retention=retention))
            if record.state is State.PAUSED:
                record = evolve(record, delete_at=_deletion_time(record.end_at, retention))
            await self._save(record, durable=True)

    async def patch_extension(self, patch: Params) -> Params:
        async with self._turn(Action.CAPTURE):
            params = await self._host.hooks.patch(self.id, patch)
            await self._set_options(evolve(self.record.options, extension=params))
            return params

    async def set_timeout(self, timeout: float, *, may_shorten: bool = True) -> None:
        async with self._turn(Action.ADJUST):
            await self._set_timeout(timeout, may_shorten=may_shorten)

    async def set_balloon(self, mib: int) -> None:
        async with self._turn(Action.ADJUST):
            most = (self.record.snapshot.memory_mib or 0) - _LEAST_GUEST_MIB
            if mib > most:
                raise InvalidRequest(f"this sandbox's balloon can take at most {most} MiB, not {mib}")
            await self._running.instance.vm.set_balloon(mib)

    async def balloon(self) -> int:
        async with self._turn(Action.ADJUST):
            return await self._running.instance.vm.balloon()

    async def _capture(self, holder: Holder, *, memory: bool, carry_on: bool = True) -> Snapshot:
        instance = self._running.instance
        if any(len(layers) - self._inherited(n) >= URGENT_DEPTH for n, layers in enumerate(instance.stacks)):
            await self._compact(self._replace)
        snapshot = await (
            instance.capture(holder, carry_on=carry_on) if memory else instance.capture_disks(holder)
        )
        if not self._compacting and any(starmap(self._worth_merging, enumerate(snapshot.stacks))):
            self._compacting = True
            self._around.later(self._compact_in_background)
        return snapshot

    async def capture(self, holder: Holder, *, memory: bool = True) -> Snapshot:
        async with self._turn(Action.CAPTURE):
            return evolve(await self._capture(holder, memory=memory), extension=self.record.options.extension)

    async def pause(self, *, memory: bool = True, only_if_healthy: bool = False) -> None:
        async with self._turn(Action.PAUSE):
            if only_if_healthy:
                await self.guest.link.ping()
            await self._pause(Cause.PAUSED, memory=memory)

    async def _pause(self, cause: Cause, *, memory: bool = True, kept_for: int | None = None) -> None:
        snapshot = await self._capture(self._holder, memory=memory, carry_on=False)
        chosen = self.record.options.retention
        delete_at = _deletion_time(now(), kept_for if chosen is None else chosen)
        paused = evolve(
            self.record, state=State.PAUSED, snapshot=snapshot, writable=(), end_at=now(), delete_at=delete_at
        )
        try:
            await self._save(paused, Stop(cause, State.PAUSED))
        except BaseException:
            await self._running.instance.carry_on()
            raise
        await self._end_instance()
        self._holder.keep_only(snapshot.blobs())
        self._around.later(self._flush)

    async def _flush(self) -> None:
        """Make a pause survive a power loss, without holding up a resume."""
        snapshot = self.record.snapshot
        if self.record.state is not State.PAUSED:
            return
        with self._host.store.holder() as holder:
            holder.add(snapshot.blobs())
            await self._host.store.flush(snapshot.blobs())
        async with self._turn():
            if self.record.state is State.PAUSED and self.record.snapshot.id == snapshot.id:
                await self._save(evolve(self.record, unflushed_in=None))
        await in_thread(self._around.records.flush)

    async def kill(self) -> None:
        async with self._turn(Action.KILL):
            await self._delete(Cause.KILLED)

    async def _delete(self, cause: Cause, detail: str = "") -> None:
        gone = evolve(self.record, state=State.GONE)
        try:
            await self._save(gone, Stop(cause, State.GONE, detail), durable=True)
        except StorageError as error:
            # Killing is how a full disk is emptied. At the next start the record is found to have no files.
            log.error("could not record a stop", sandbox=self.id, error=str(error))
            self.record = gone
        await self._end_instance()
        self._holder.keep_only(())
        del self._around.registry[self.id]

    async def _expire(self) -> None:
        async with self._turn():
            if not self._supervisor or not self._supervisor.expired:
                return
            if self.record.options.on_expiry == "kill":
                await self._delete(Cause.EXPIRED)
                return
            by_default = self.record.options.on_expiry == "default"
            retention = self._host.config.orchestrator.expired_retention_secs
            try:
                memory = self.record.options.expiry_keeps_memory or not await self._answers()
                await self._pause(Cause.EXPIRED, memory=memory, kept_for=retention if by_default else None)
            except AenvError:
                self._running.expire_in(_EXPIRY_RETRY_SECONDS)
                raise

    async def _answers(self) -> bool:
        """If not, it cannot write out its files either, and only its memory would save them."""
        try:
            await self.guest.link.ping()
        except (Unavailable, GuestError):
            return False
        return True

    @property
    def past_retention(self) -> bool:
        return self.record.state is State.PAUSED and bool(
            self.record.delete_at and self.record.delete_at <= now()
        )

    async def enforce_retention(self) -> None:
        async with self._turn():
            if self.past_retention:
                await self._delete(Cause.RETENTION)

    async def shut_down(self) -> None:
        async with self._turn():
            if self.record.state is State.RUNNING:
                await self._pause(Cause.SHUTDOWN)

    async def _notice_failure(self) -> None:
        async with self._turn():
            pass

    async def _recovered_disks(self) -> Snapshot:
        snapshot = self.record.snapshot
        for index, writable in enumerate(self.record.writable):
            recovered = await recover_layers(self._host.store, writable, self._holder)
            snapshot = snapshot.with_stack(index, snapshot.disks[index].layers + recovered)
        return snapshot

    async def _salvage(self, cause: Cause, detail: str) -> None:
        """Its memory is gone. Keep its disks, and let nothing wake it as if nothing had happened."""
        stop = Stop(cause, State.PAUSED, detail)
        lost = evolve(self.record, state=State.PAUSED, memory_lost=True, end_at=now(), last_stop=stop)
        lost = evolve(lost, delete_at=_deletion_time(now(), lost.options.retention))
        try:
            snapshot = await self._recovered_disks()
            await self._save(evolve(lost, snapshot=snapshot, writable=()), stop)
        except StorageError as error:
            log.error("could not recover a disk", sandbox=self.id, error=str(error))
            self.record = lost  # `writable` stays set, so a reboot tries again
            return
        self._holder.keep_only(snapshot.blobs())
        self._around.later(self._flush)

    async def recover(self) -> None:
        """At start-up: work out what became of it while the daemon was away."""
        record, store = self.record, self._host.store
        self._around.registry[self.id] = self
        if record.unflushed_in not in (None, linux.boot_id()):
            await self._delete(
                Cause.POWER_LOSS, "the host went down before this sandbox had reached its disk"
            )
        elif not await in_thread(
            lambda: all(store.local_path(b.name).exists() for b in record.snapshot.blobs() if b.is_local)
        ):
            await self._delete(Cause.STORAGE, "some of its files are missing")
        elif record.writable:
            await self._salvage(Cause.NODE_LOST, "the daemon stopped without pausing this sandbox")
        elif record.unflushed_in:
            self._around.later(self._flush)

    def _stacks(self) -> tuple[Layers, ...]:
        if self.record.state is State.GONE:
            return ()
        return tuple(self._supervisor.instance.stacks) if self._supervisor else self.record.snapshot.stacks

    async def _compact(self, replace: Callable[[int, Layers, int, Blob], Awaitable[None]]) -> None:
        with self._host.store.holder() as holder:
            stacks = self._stacks()
            holder.add(layer for layers in stacks for layer in layers)
            for index, layers in enumerate(stacks):
                if start := self._worth_merging(index, layers):
                    await replace(
                        index, layers, start, await self._host.devices.merge(layers[start:], holder)
                    )

    async def _compact_in_background(self) -> None:
        async def replace_in_turn(index: int, layers: Layers, start: int, merged: Blob) -> None:
            async with self._turn():
                await self._replace(index, layers, start, merged)

        try:
            await self._compact(replace_in_turn)
        finally:
            self._compacting = False

    async def _replace(self, index: int, layers: Layers, start: int, merged: Blob) -> None:
        """Put `merged` in place of `layers[start:]`, if the stack still begins with `layers`."""
        stacks, end = self._stacks(), len(layers)
        if index >= len(stacks) or stacks[index][:end] != layers:
            return
        self._holder.add([merged])
        if self._supervisor:
            await self._supervisor.instance.replace(index, start, end, merged)
            await self._save(self._with_disks(self.record))
        else:
            snapshot = self.record.snapshot.with_stack(index, (*layers[:start], merged, *stacks[index][end:]))
            await self._save(evolve(self.record, snapshot=snapshot), durable=True)
        still_used = {layer.name for stack in self._stacks() for layer in stack}
        self._holder.drop({layer.name for layer in layers[start:]} - still_used)

    def _inherited(self, index: int) -> int:
        disks = self.record.snapshot.disks
        return disks[index].inherited if index < len(disks) else 1

    def _worth_merging(self, index: int, layers: Layers) -> int | None:
        return merge_from([layer.size for layer in layers], self._inherited(index))
