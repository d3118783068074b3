"""Tracks the commands that users run in one instance, and keeps their output for readers.

Each command has a task, its *pump*, that moves output from the agent into a spool on the host. Readers take
output from the spool. So a slow reader holds up neither the process nor another reader, and a capture
includes all output that has not been read yet.
"""

from collections.abc import AsyncIterator, Callable, Collection, Iterator, Sequence
from contextlib import (
    AbstractAsyncContextManager,
    AsyncExitStack,
    asynccontextmanager,
    contextmanager,
    suppress,
)
from functools import partial

import trio

from aenvd._util.counted import Counted
from aenvd.errors import AenvError, Unavailable
from aenvd.host.output_spool import SandboxSpools, Spool
from aenvd.log import log
from aenvd.sandbox.guest.output_reader import OutputGate, OutputReader, SpooledCommand
from aenvd.sandbox.guest.run_state import RunEnding, RunState
from aenvd.sandbox.guest.saved_output import SavedOutput
from aenvd.snap.store.leases import BlobLease
from aenvd.vm.agent_client.agents import Agents
from aenvd.vm.agent_client.processes import Attachment, Output, Processes

LogEvent = Callable[..., None]  # adds an event to the sandbox's log: a message, then fields as keywords
_OpenAttachment = Callable[[], AbstractAsyncContextManager[Attachment]]

MAX_RUNNING, MAX_ENDED_UNREAD = 1024, 256
PROCESS_STARTED = "Process started"

# How many bytes of each stream stay in memory when a command ends with no reader. The rest goes to disk.
_KEPT_WHEN_ENDED = 2 << 10
# A command is *finished* once a reader has received its exit status. The most recently finished commands are
# kept for another reader, up to this count and this much memory.
_MAX_FINISHED, _MAX_FINISHED_BYTES = 64, 256 << 10
_MAX_FINISHED_SAVED = 4  # a snapshot keeps fewer of them, since every restore has to load them


class CommandTracker:
    """Starts commands, attaches readers to them, and saves and restores their output with the guest."""

    def __init__(
        self,
        agents: Agents,
        spools: SandboxSpools,
        pumps: trio.Nursery,
        log_event: LogEvent,
        stalled_seconds: Callable[[], float],
    ) -> None:
        """`stalled_seconds` gives the time for which the instance's disks have stalled so far."""
        self._stalled_seconds = stalled_seconds
        self._agents, self._spools, self._pumps, self._log_event = agents, spools, pumps, log_event
        # Commands that are running, have ended unread, or have finished lately. The oldest comes first.
        self._by_pid: dict[int, SpooledCommand] = {}
        self._finished: dict[SpooledCommand, int] = {}  # with the bytes that each holds in memory
        self._pumped: set[SpooledCommand] = set()
        self._with_readers: set[SpooledCommand] = set()
        self.runs: dict[str, RunState] = {}  # by ID, until the daemon has stored their results
        self.starting_runs = Counted()
        self._gate = OutputGate(agents.first)
        agents.first.on_close = self._wake_readers

    def add_run(self, id: str, run: RunState) -> None:
        run.count_stalls(self._stalled_seconds)
        self.runs[id] = run

    def _wake_readers(self) -> None:
        for command in self._with_readers:
            command.changed.unpark_all()

    def _forget(self, command: SpooledCommand) -> None:
        if self._by_pid.get(command.pid) is command:
            del self._by_pid[command.pid]
        self._finished.pop(command, None)
        self._release(command)

    def _remember(self, command: SpooledCommand) -> None:
        if (earlier := self._by_pid.get(command.pid)) and earlier is not command:
            self._forget(earlier)  # the guest has reused the earlier command's PID
        self._by_pid[command.pid] = command

    def _release(self, command: SpooledCommand) -> None:
        """Call this when a command's pump or one of its readers ends, to free what is not needed any more.

        Only a bounded number of ended commands are kept, whether they have been read or not.
        """
        if command.is_pumped or command.spool.readers:
            return
        if self._by_pid.get(command.pid) is not command:
            command.spool.close()
        elif command.run and command.ending:
            self._forget(command)
        elif command.rereads_from:
            self._keep_for_rereading(command)
        else:
            ended = [other for other in self._by_pid.values() if not (other.is_pumped or other.rereads_from)]
            for oldest in ended[:-MAX_ENDED_UNREAD]:
                self._forget(oldest)

    def _keep_for_rereading(self, command: SpooledCommand) -> None:
        """Keep a finished command's output in memory for a second reader, if the output is small.

        When a call times out, E2B's SDK discards the output so far, and its user may then attach again.
        """
        while command.spool.evict():
            pass
        # One command may use only half of the budget, so that a long output cannot evict all short ones.
        if (size := sum(len(stream.tail) for stream in command.spool.streams)) > _MAX_FINISHED_BYTES // 2:
            self._forget(command)
            return
        self._finished[command] = size
        while len(self._finished) > _MAX_FINISHED or sum(self._finished.values()) > _MAX_FINISHED_BYTES:
            self._forget(next(iter(self._finished)))

    def _begin_pump(self, command: SpooledCommand, opening: _OpenAttachment, *, replay: bool = False) -> None:
        command.is_pumped, command.failure = True, None
        self._pumped.add(command)
        self._pumps.start_soon(self._pump, command, opening, replay)

    async def _pump(self, command: SpooledCommand, opening: _OpenAttachment, replay: bool) -> None:
        """Move a command's output to its spool.

        This runs in a task of its own, since a process outlives the request that started it.
        """
        try:
            async with opening() as process:
                command.pid, command.has_terminal = process.pid, process.has_terminal
                await self._find_start_of_streams(command, process, replay=replay)
                command.is_attached = True
                if command.run:
                    command.run.pid = process.pid
                self._remember(command)
                command.changed.unpark_all()
                await self._move_output(command, process)
            if not (command.spool.readers or command.rereads_from or command.run):
                await command.spool.spill(keeping=_KEPT_WHEN_ENDED)
        except Exception as error:
            if not isinstance(error, AenvError):
                log.error("could not follow a command", exc_info=error)
            command.failure = error
        finally:
            command.is_pumped = False
            self._pumped.remove(command)
            command.changed.unpark_all()
            if command.is_attached:
                if command.run:
                    command.run.cut_off(command.failure)
                self._release(command)
            else:
                self._forget(command)

    async def _find_start_of_streams(
        self, command: SpooledCommand, process: Attachment, *, replay: bool
    ) -> None:
        """Work out the agent's offset at which each stream of a newly tracked command begins."""
        for index, stream in enumerate(command.spool.streams):
            if stream.agent_offset is not None or (delivered := process.delivered[index]) is None:
                continue
            # The host received everything before `delivered` and has since forgotten it. Record that range as
            # a gap, so that a reader is told of the loss.
            if process.is_supervised:
                stream.agent_offset = 0
                await command.spool.append(index, delivered, b"")
            elif not replay:
                stream.agent_offset = delivered

    async def _move_output(self, command: SpooledCommand, process: Attachment) -> None:
        while isinstance(output := await process.next(), Output):
            await command.spool.append(*output)
            if command.run:
                command.run.add(output)
                stream = command.spool.streams[output.stream]
                stream.delivered = stream.end
            command.changed.unpark_all()
            while command.must_wait:
                await command.changed.park()
            await command.spool.spill()
        command.ending = output
        if command.run:
            command.run.end(RunEnding.of(output))
        if self._by_pid.get(command.pid) is command:
            # Move the command to the end of the order, so that it is the last to be evicted.
            self._by_pid[command.pid] = self._by_pid.pop(command.pid)
        command.changed.unpark_all()
        self._log_event("Process ended", pid=command.pid, status=output.explanation)

    @asynccontextmanager
    async def _reattached(
        self, command: SpooledCommand, *, replay: bool = False
    ) -> AsyncIterator[Attachment]:
        offsets = [stream.agent_offset for stream in command.spool.streams]
        if replay:
            offsets = [offset or 0 for offset in offsets]
        async with AsyncExitStack() as attached:
            yield await self._agents.for_process(
                lambda processes: attached.enter_async_context(processes.attach(command.pid, offsets))
            )

    def _follow(self, command: SpooledCommand, *, replay: bool = False) -> None:
        """Track a command that is already in the guest, and start a pump for it if one is needed."""
        self._remember(command)
        if not command.is_pumped and not command.ending:
            self._begin_pump(command, partial(self._reattached, command, replay=replay), replay=replay)

    def _new_command(self, pid: int = 0, tag: str | None = None) -> SpooledCommand:
        if self._agents.first.closed:
            raise self._agents.first.disconnect_error()
        if len(self._pumped) >= MAX_RUNNING:
            raise Unavailable(f"a sandbox runs at most {MAX_RUNNING} commands at once")
        return SpooledCommand(Spool(self._spools), pid, tag)

    @contextmanager
    def _reading(
        self, command: SpooledCommand, *, replay: bool, backpressure: bool
    ) -> Iterator[OutputReader]:
        reader = OutputReader(self._gate, command, replay=replay)
        command.spool.readers[reader] = reader.positions
        command.backpressure_readers += backpressure
        self._with_readers.add(command)
        try:
            yield reader
        finally:
            del command.spool.readers[reader]
            command.backpressure_readers -= backpressure
            if not command.spool.readers:
                self._with_readers.remove(command)
            command.changed.unpark_all()
            command.spool.drop_what_was_read()
            self._release(command)

    async def _wait_until_attached(self, command: SpooledCommand) -> None:
        while not command.is_attached:
            if not command.is_pumped:
                raise command.failure or self._agents.first.disconnect_error()
            await command.changed.park()

    @asynccontextmanager
    async def start(
        self,
        spawn: _OpenAttachment,
        tag: str | None,
        title: str,
        *,
        backpressure: bool = False,
        is_text: bool = False,
        run: RunState | None = None,
    ) -> AsyncIterator[OutputReader]:
        """Start a command, and yield a reader of its output. The command runs on when the block ends.

        With `backpressure`, the command is made to wait whenever even its fastest reader falls behind.
        """

        @asynccontextmanager
        async def spawn_and_log() -> AsyncIterator[Attachment]:
            async with spawn() as process:
                self._log_event(PROCESS_STARTED, pid=process.pid, command=title)
                yield process

        command = self._new_command(tag=tag)
        command.is_text, command.run = is_text, run
        self._begin_pump(command, spawn_and_log)
        with self._reading(command, replay=False, backpressure=backpressure) as reader:
            await self._wait_until_attached(command)
            yield reader

    @asynccontextmanager
    async def attach(self, pid: int, *, replay: bool, backpressure: bool) -> AsyncIterator[OutputReader]:
        """Yield a reader of an existing command's output.

        The reader starts at the first byte that no reader has received. With `replay`, it starts
        KEPT_IN_MEMORY bytes before the end.
        """
        if self._agents.first.closed:
            raise self._agents.first.disconnect_error()
        command = self._by_pid.get(pid) or self._new_command(pid)
        self._follow(command, replay=replay)
        with self._reading(command, replay=replay, backpressure=backpressure) as reader:
            await self._wait_until_attached(command)
            yield reader

    def pid_with_tag(self, tag: str) -> int | None:
        """The PID of the latest command with `tag`.

        The agent may not know the tag, as it forgets a command soon after the host has all the output.
        """
        return next((pid for pid, command in reversed(self._by_pid.items()) if command.tag == tag), None)

    async def save(self, lease: BlobLease, *, suspend: bool) -> SavedOutput:
        """Save the commands' output for a snapshot.

        The vCPUs must be stopped, or the snapshot could hold output that its guest has yet to print. With
        `suspend`, readers get nothing more until `resume_readers`, since a restore would repeat that output.
        """
        async with self._spools.writing:
            self._gate.is_suspended = suspend
            known = [command for command in self._by_pid.values() if command.is_attached]
            unfinished = [command for command in known if not command.rereads_from]
            finished = [
                command
                for command in known
                if command.rereads_from and any(stream.end for stream in command.spool.streams)
            ]
            runs = {id: run for id, run in self.runs.items() if run.pid or run.ending}
            saved = SavedOutput.of([*finished[-_MAX_FINISHED_SAVED:], *unfinished], runs)
            lease.add(saved.segments)
        return saved

    def resume_readers(self) -> None:
        self._gate.is_suspended = False
        self._wake_readers()

    def restore(self, saved: SavedOutput, unacknowledged: Sequence[int], own_runs: Collection[str]) -> None:
        """Track the commands of a restored snapshot.

        `unacknowledged` has the PIDs from the agent's reply to the hello. They include any command that was
        just starting at the capture, and so is missing from `saved`. A saved run that is not among `own_runs`
        belongs to another sandbox or to an abandoned past, and carries on as an ordinary command.
        """
        commands, runs = saved.rebuild(self._spools)
        for id, run in runs.items():
            if id in own_runs:
                self.add_run(id, run)
        unended = {run.pid: run for run in self.runs.values() if not run.ending}
        for command in commands:
            command.run = unended.get(command.pid)
            self._follow(command)
            if command.rereads_from:
                self._keep_for_rereading(command)
        self._adopt(unacknowledged[: 2 * MAX_RUNNING])
        if self._agents.is_outdated:
            self._pumps.start_soon(self._adopt_from_first_agent)

    def _adopt(self, pids: Sequence[int]) -> None:
        for pid in pids:
            if pid not in self._by_pid and len(self._pumped) < MAX_RUNNING:
                self._follow(self._new_command(pid))

    async def _adopt_from_first_agent(self) -> None:
        """Track the running commands in a snapshot from a release that had no spools.

        That release's agent drops output that nobody takes, so pumping cannot wait for a reader.
        """
        with suppress(AenvError):  # if the listing fails, a command is tracked once a reader attaches
            listed = await Processes(self._agents.first).list_processes()
            self._adopt([process.pid for process in listed if process.running and process.label])
