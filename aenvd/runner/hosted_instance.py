"""One instance in a runner, with the calls that the daemon makes on it through its `RemoteInstance`."""

import signal
from collections import defaultdict, deque
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import AbstractContextManager, asynccontextmanager
from functools import partial

import trio

from aenvd import metrics
from aenvd._util.sockets import RawSocketStream
from aenvd._util.tasks import background, deadline, in_thread
from aenvd.api.envd.served_sandbox import ServedSandbox
from aenvd.errors import SANDBOX_NOT_FOUND, GuestError, GuestGone
from aenvd.host.resources import Host
from aenvd.runner.daemon_connection import DaemonConnection
from aenvd.runner.supervisor import Supervisor
from aenvd.sandbox.guest import procfs, runs
from aenvd.sandbox.guest.run_state import RunReport
from aenvd.sandbox.guest.services import GrantedServices
from aenvd.sandbox.guest.startup import run_startup, start_output
from aenvd.sandbox.guest.usage import Sample, Sampler
from aenvd.sandbox.history.entries import kind_of_message
from aenvd.sandbox.instance.identity import InstanceIdentity, PendingIdentity
from aenvd.sandbox.instance.instance import Instance
from aenvd.sandbox.instance.restore import running_instance
from aenvd.sandbox.model import EVENTS_KEPT, Access, Event
from aenvd.sandbox.parts.activity import Activity
from aenvd.sandbox.runners.messages import Assignment, Failure, InstanceReport, Survivor
from aenvd.sandbox.states import Cause
from aenvd.snap.block.stalls import blaming_stalls
from aenvd.snap.format.manifest import Blob, Snapshot
from aenvd.vm.agent_client.processes import Processes, StartOutput
from aenvd.vm.net.policy import Policy
from aenvd.vm.vmm.interface import Vmm

_INSPECTION_SECONDS = 30


def _inspection_deadline() -> AbstractContextManager[object]:
    return deadline(
        _INSPECTION_SECONDS, GuestError(f"the guest did not answer within {_INSPECTION_SECONDS} s")
    )


class HostedInstance:
    """A call runs to its end even if the daemon dies. The next daemon then undoes it with `resume_vcpus`."""

    def __init__(
        self,
        id: str,
        host: Host,
        daemon: DaemonConnection,
        serving: dict[str, "HostedInstance"],
        connect_to_service: Callable[["HostedInstance", Access, str, RawSocketStream], Awaitable[None]],
        tasks: trio.Nursery,
    ) -> None:
        """`serving` has the instances that take traffic, by their sandboxes' IDs."""
        self.id, self._host, self._daemon, self._serving, self._tasks = id, host, daemon, serving, tasks
        self._connect_to_service = connect_to_service
        self.sandbox: ServedSandbox | None = None  # set once the start has succeeded
        self.activity = Activity()
        self.is_stopping = False
        self._lease, self._pending = host.store.lease(), PendingIdentity()
        # The latest events of each kind, for a daemon that adopts the instance.
        self._events = defaultdict[str, deque[Event]](lambda: deque(maxlen=EVENTS_KEPT))
        self._changing = trio.Lock()
        self._are_vcpus_stopped, self._why_gone = False, ""
        # Each is set once it has ended: when any failure is sent to the daemon, and when that is stored.
        self._end_is_sent, self._end_is_stored = trio.Event(), trio.Event()

    @property
    def _instance(self) -> Instance:
        return self._supervisor.instance

    @property
    def has_ended(self) -> bool:
        """Whether a started instance has begun to end, for any reason."""
        return self._instance.guest.link.closed

    @property
    def services(self) -> GrantedServices:
        return self._instance.services

    @property
    def _has_failed(self) -> bool:
        is_dead = self.has_ended or not self._instance.jail.is_alive
        return bool(self._supervisor.failure) or (is_dead and not self.is_stopping)

    def _note(self, message: str, **fields: object) -> None:
        self._events[kind_of_message(message)].append(event := Event.of(message, **fields))
        self._daemon.note_event(self.id, event)

    def note_unavailable(self, service: str, error: Exception) -> None:
        self._note("Service is unavailable", service=service, error=error)

    def _identity(self, assignment: Assignment, operation: str) -> InstanceIdentity:
        access, last_pid = assignment.access, assignment.last_pid
        return InstanceIdentity(
            access.id,
            access.options,
            assignment.defaults,
            note=self._note,
            last_pid=last_pid,
            runs=assignment.runs,
            operation=operation,
            connect_to_service=partial(self._connect_to_service, self, access),
            needs_service_ports=assignment.needs_service_ports,
        )

    def _report(self) -> InstanceReport:
        it = self._instance
        return InstanceReport(
            tuple(it.stacks),
            it.writable,
            it.ballooned_mib,
            it.jail.pid,
            it.compatibility,
            it.services.ports,
        )

    def as_survivor(self) -> Survivor:
        is_serving = bool(self.sandbox and self._serving.get(self.sandbox.access.id) is self)
        events = tuple(event for of_kind in self._events.values() for event in of_kind)
        return Survivor(self.id, self._report(), is_serving, events, self._supervisor.failure)

    def start(
        self, vmm: Vmm, origin: Snapshot, assignment: Assignment | None, operation: str
    ) -> Awaitable[InstanceReport | None]:
        self._startup, self._vcpus = origin.startup, origin.vcpus or 0
        self._lease.add(origin.blobs())
        identity = self._identity(assignment, operation) if assignment else self._pending
        restore = running_instance(self._host, vmm, origin, self._lease, identity)
        self._supervisor = Supervisor(self._tasks, restore, operation)
        self._tasks.start_soon(self._report_failure)
        return self._finish_start(assignment) if assignment else self._wait_until_spare()

    async def _wait_until_spare(self) -> None:
        async with background() as tasks:
            tasks.start_soon(self._supervisor.started)  # raises here if the restore fails
            await self._pending.ready.wait()

    def assign(self, assignment: Assignment, operation: str) -> Awaitable[InstanceReport]:
        self._pending.assign(self._identity(assignment, operation))
        return self._finish_start(assignment)

    async def _finish_start(self, assignment: Assignment) -> InstanceReport:
        with self._host.pools.user_operation():
            await self._supervisor.started()
            guest = self._instance.guest
            if self._startup:
                await run_startup(guest, self._startup, self._host.config)
        self.sandbox = ServedSandbox(
            assignment.access, guest, self._vcpus, Sampler(guest.files), self.why_lost
        )
        return self._report()

    async def _report_failure(self) -> None:
        await self._supervisor.finished.wait()
        failure = self._supervisor.failure
        if not failure and self._pending.ready.is_set() and not self._pending.is_assigned:
            failure = Failure(Cause.VMM_CRASH, "it ended while it was a spare")
        self._end_is_sent.set()  # those who wait for this run only after the message below has left
        if failure and not self.is_stopping:
            await self._daemon.tell("instance_failed", id=self.id, failure=failure)
        self.withdraw()
        self._end_is_stored.set()

    def begin_stopping(self, why_gone: str) -> None:
        self.is_stopping, self._why_gone = True, why_gone
        self.withdraw()
        self._supervisor.begin_stopping()

    async def release(self) -> None:
        """After `begin_stopping`: wait until the instance has ended, and release its blobs."""
        await self._supervisor.finished.wait()
        async with self._changing:
            self._lease.release()

    async def crash_error(self) -> GuestGone | None:
        """The error for a request that the instance's failure cut off, or None if it has not failed."""
        if self._has_failed:
            await self._end_is_stored.wait()
        if not (failure := self._supervisor.failure):
            return None
        # The detail is left out, since anonymous visitors to a public port read this error too.
        return GuestGone(
            f"{SANDBOX_NOT_FOUND}: it stopped with the cause {failure.cause}", reason=failure.cause
        )

    async def why_lost(self) -> GuestGone | None:
        return await self.crash_error() or (GuestGone(self._why_gone) if self._why_gone else None)

    def serve(self) -> None:
        if self.sandbox and not (self.is_stopping or self._end_is_sent.is_set()):
            self._serving[self.sandbox.access.id] = self

    def withdraw(self) -> None:
        if self.sandbox and self._serving.get(self.sandbox.access.id) is self:
            del self._serving[self.sandbox.access.id]

    def withdraw_if_idle(self) -> bool:
        if not self.activity.is_in_use:
            self.withdraw()
        return not self.activity.is_in_use

    @asynccontextmanager
    async def _using(self) -> AsyncIterator[Instance]:
        """If the block fails because the instance has, the daemon hears the cause before the error."""
        try:
            if self.has_ended:
                raise GuestGone("the sandbox has stopped")
            with blaming_stalls(export.fault.stalls for export in self._instance.exports):
                yield self._instance
        except Exception:
            if self._has_failed:
                await self._end_is_sent.wait()
            raise

    async def capture(self, memory: bool, leave_running: bool, operation: str) -> dict[str, object]:
        metrics.set_operation(operation)
        async with self._changing, self._using() as instance:
            with self._host.pools.user_operation():
                lease = self._host.store.lease()
                try:
                    if not memory:
                        snapshot = await instance.capture_disks(lease)
                    else:
                        stops = not leave_running
                        snapshot = await instance.capture(lease, leave_running=not stops, defer_reads=stops)
                        self._are_vcpus_stopped = stops
                finally:
                    # The release must follow the reply, which makes the daemon lease the blobs.
                    trio.lowlevel.current_trio_token().run_sync_soon(lease.release)
                return {"snapshot": snapshot, "report": self._report()}

    async def replace(self, index: int, start: int, end: int, merged: Blob) -> InstanceReport:
        async with self._changing, self._using() as instance:
            replaced = {layer.name for layer in instance.stacks[index][start:end]}
            await instance.replace(index, start, end, merged)
            self._lease.drop(replaced - {layer.name for layers in instance.stacks for layer in layers})
            return self._report()

    async def stop_vcpus(self) -> None:
        async with self._changing, self._using() as instance:
            self._are_vcpus_stopped = True
            await instance.stop_vcpus()

    async def resume_vcpus(self) -> InstanceReport:
        async with self._changing, self._using() as instance:
            if self._are_vcpus_stopped:
                self._are_vcpus_stopped = False
                await instance.resume_vcpus()
            return self._report()

    def shorten_sync_timeout(self) -> None:
        if self.sandbox:
            self._instance.shorten_sync_timeout()

    async def flush_files(self) -> None:
        async with self._changing, self._using() as instance:
            await instance.flush_files()

    async def enforce(self, policy: Policy) -> None:
        authority = (await self._host.vault.keyring()).authority_certificate if policy.rules else None
        async with self._changing, self._using() as instance:
            await instance.egress.enforce(policy)
            if bool(authority) != bool(instance.guest.trust_variables):
                await instance.change_trust(authority, self._note)

    async def grant(self, services: Mapping[str, int], strict: bool) -> InstanceReport:
        async with self._changing, self._using() as instance:
            await instance.grant(services, strict=strict)
            return self._report()

    async def set_balloon(self, mib: int, by_node: bool) -> InstanceReport:
        async with self._changing, self._using() as instance:
            await instance.vm.set_balloon(mib)
            instance.ballooned_mib = mib if by_node else 0
            return self._report()

    async def balloon(self) -> int:
        async with self._changing, self._using() as instance:
            return await instance.vm.balloon()

    async def ping(self) -> None:
        async with self._using() as instance:
            await instance.guest.link.ping()

    def start_run(self, run: str, spec: runs.RunSpec) -> Awaitable[None]:
        return runs.start_run(self._instance.guest, run, spec)

    async def wait_for_run(self, run: str) -> RunReport:
        return await runs.wait_for_run(self._instance.guest, run)

    def report_run(self, run: str) -> RunReport:
        return runs.find_run(self._instance.guest, run).report()

    async def kill_run(self, run: str) -> None:
        guest = self._instance.guest
        with _inspection_deadline():
            await guest.commands.starting_runs.wait_for_none()
            if (state := runs.find_run(guest, run)).pid and not state.ending:
                await guest.agents.for_process(
                    partial(Processes.signal, pid=state.pid, number=signal.SIGKILL)
                )

    def forget_run(self, run: str) -> None:
        self._instance.guest.commands.runs.pop(run, None)

    def console(self) -> str:
        return self._supervisor.console

    async def written_bytes(self) -> int:
        return await in_thread(self._instance.written_bytes)

    async def sample(self) -> Sample | None:
        return await self.sandbox.sampler.sample() if self.sandbox else None

    async def processes(self) -> list[procfs.ProcessInfo]:
        with _inspection_deadline():
            return await procfs.processes(self._instance.guest)

    async def listeners(self) -> list[procfs.ListeningPort]:
        with _inspection_deadline():
            return await procfs.listeners(self._instance.guest)

    async def start_output(self) -> StartOutput:
        with _inspection_deadline():
            return await start_output(self._instance.guest)
