"""The form in which a snapshot stores commands and their unread output. See docs/formats.md."""

import io
import os
from collections.abc import Mapping, Sequence

from attrs import frozen

from aenvd._util import serialization
from aenvd._util.files import opened, storage_errors, write_at
from aenvd._util.tasks import in_thread
from aenvd.host.output_spool import SandboxSpools, SavedStream, Spool, SpooledStream
from aenvd.sandbox.guest.output_reader import SpooledCommand
from aenvd.sandbox.guest.run_state import HeadAndTail, RunEnding, RunState
from aenvd.snap.format.manifest import Blob
from aenvd.snap.store.leases import BlobLease
from aenvd.snap.store.store import Store
from aenvd.vm.agent_client.processes import ProcessExit


@frozen
class _SavedCommand:
    pid: int
    tag: str | None
    has_terminal: bool
    is_text: bool
    ending: ProcessExit | None
    rereads_from: list[int] | None
    streams: tuple[SavedStream, ...]


@frozen
class _SavedHeadAndTail:
    limit: int
    size: int
    head_size: int
    tail_size: int


@frozen
class _SavedRun:
    id: str
    timeout: float | None
    input_path: str | None
    pid: int | None
    ending: RunEnding | None
    streams: tuple[_SavedHeadAndTail, ...]
    stalled_seconds: float = 0


@frozen
class _Index:
    commands: tuple[_SavedCommand, ...]
    runs: tuple[_SavedRun, ...] = ()


def _save_run(id: str, run: RunState, contents: list[bytes]) -> _SavedRun:
    contents += (bytes(part) for each in run.streams for part in (each.head, each.tail))
    streams = (
        _SavedHeadAndTail(each.limit, each.size, len(each.head), len(each.tail)) for each in run.streams
    )
    return _SavedRun(
        id, run.timeout, run.input_path, run.pid, run.ending, tuple(streams), run.stalled_seconds
    )


def _restore_run(saved: _SavedRun, content: io.BytesIO) -> RunState:
    stdout, stderr = (
        HeadAndTail(
            each.limit, each.size, *(bytearray(content.read(n)) for n in (each.head_size, each.tail_size))
        )
        for each in saved.streams
    )
    run = RunState(saved.timeout, (stdout, stderr), saved.input_path, saved.pid)
    if saved.ending:
        run.end(saved.ending)
    run.earlier_stalled_seconds = saved.stalled_seconds
    return run


@frozen
class SavedOutput:
    """The commands' output at a capture. In a manifest, `Memory.output` is `index` and then `segments`."""

    # One line of JSON that lists the commands and the runs. Then the tail of each command's streams, and
    # the head and tail of each run's.
    index: bytes = b""
    segments: Sequence[Blob] = ()

    @classmethod
    def of(cls, commands: Sequence[SpooledCommand], runs: Mapping[str, RunState]) -> "SavedOutput":
        """Save the state of `commands`. Their spools' files are sealed, since the snapshot shares them."""
        records = []
        tails: list[bytes] = []
        blobs: list[Blob] = []
        for command in commands:
            streams, own_tails = zip(*(stream.save(blobs) for stream in command.spool.streams), strict=True)
            facts = (command.pid, command.tag, command.has_terminal, command.is_text, command.ending)
            records.append(_SavedCommand(*facts, command.rereads_from, streams))
            tails += own_tails
        index = _Index(tuple(records), tuple(_save_run(id, run, tails) for id, run in runs.items()))
        if not (index.commands or index.runs):
            return cls()
        return cls(b"".join([serialization.encode(index), b"\n", *tails]), blobs)

    def rebuild(self, spools: SandboxSpools) -> tuple[list[SpooledCommand], dict[str, RunState]]:
        """Rebuild the saved commands, with their spools in `spools`, and the saved runs."""
        if not self.index:
            return [], {}
        content, commands = io.BytesIO(self.index), []
        index = serialization.decode(_Index, content.readline(), "the commands' output")
        for saved in index.commands:
            streams = [
                SpooledStream.restore(stream, content.read(stream.tail_size), self.segments)
                for stream in saved.streams
            ]
            facts = (saved.pid, saved.tag, saved.has_terminal, saved.is_text, saved.ending)
            spool = Spool(spools, streams)
            commands.append(SpooledCommand(spool, *facts, is_attached=True, rereads_from=saved.rereads_from))
        return commands, {saved.id: _restore_run(saved, content) for saved in index.runs}

    @classmethod
    async def load(cls, store: Store, output: Sequence[Blob]) -> "SavedOutput":
        return cls(await store.reader.read(output[0]), output[1:]) if output else cls()

    async def store(self, store: Store, lease: BlobLease) -> tuple[Blob, ...]:
        """Write `index` to a new blob in `lease`, and return the blobs for `Memory.output`."""

        def write() -> None:
            with (
                storage_errors("save the commands' output"),
                opened(store.local.path(name), os.O_WRONLY | os.O_CREAT) as fd,
            ):
                write_at(fd, self.index, 0)

        if not self.index:
            return ()
        name = lease.new_name()
        await in_thread(write)
        return (Blob(name, len(self.index)), *self.segments)
