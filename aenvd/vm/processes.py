"""Processes in a guest. They belong to its agent, so they outlive any connection, pause or fork."""

from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from typing import Literal, NamedTuple

from attrs import frozen

from aenvd.errors import GuestError
from aenvd.vm.link import Call, Link
from aenvd.vm.wire import CHUNK_SIZE, Request

_WITH_INPUT, _WITH_TERMINAL, _ALONE = 1, 2, 4
_FIRST_UNDELIVERED = (1 << 64) - 1


class TerminalSize(NamedTuple):
    columns: int
    rows: int


@frozen
class Command:
    argv: Sequence[str]
    environment: Mapping[str, str]
    directory: str
    uid: int = 0
    gid: int = 0
    groups: Sequence[int] = ()
    with_input: bool = False
    terminal: TerminalSize | None = None
    lifetime_ms: int = 0  # of the guest's running time, after which it is killed; 0 for no limit
    alone: bool = False  # when it exits, every other process in the guest is killed
    label: bytes = b""  # kept for `listed`
    # Files with their content. Unless all are so, it is refused with ECANCELED.
    premises: Sequence[tuple[str, bytes]] = ()


class Listed(NamedTuple):
    pid: int
    running: bool
    label: bytes


class Output(NamedTuple):
    stream: Literal["stdout", "stderr", "terminal"]
    data: bytes


class Attachment:
    """While attached, no output is lost: a process that outruns its reader waits."""

    def __init__(self, call: Call, pid: int, has_terminal: bool) -> None:
        self.pid = pid
        self._call, self._has_terminal = call, has_terminal

    async def next(self) -> Output | int:
        """A piece of output, or at last the status as `wait` gives it. Safe to cancel and call again."""
        item = await self._call.item()
        if item is None:
            return self._call.result.number() & 0xFFFF
        stream, _offset = item.number(), item.number()
        if stream > 1:
            raise GuestError("the guest's agent sent output from an unknown stream")
        return Output("stderr" if stream else "terminal" if self._has_terminal else "stdout", item.data())


async def _attachment(call: Call) -> Attachment:
    started = await call.first_item()
    return Attachment(call, started.number(), bool(started.number()))


class Processes:
    """Methods raise GuestOsError; ESRCH means that there is no such process."""

    def __init__(self, link: Link) -> None:
        self._link = link

    @asynccontextmanager
    async def spawn(self, command: Command) -> AsyncIterator[Attachment]:
        """The process runs on when the block ends."""
        flags = _WITH_INPUT * command.with_input | _WITH_TERMINAL * (command.terminal is not None)
        flags |= _ALONE * command.alone
        environment = [f"{name}={value}" for name, value in command.environment.items()]
        program = (command.label, list(command.argv), environment, command.directory)
        account = (command.uid, command.gid, list(command.groups))
        size = command.terminal or (0, 0)
        fields = (program, account, flags, size, command.lifetime_ms, list(command.premises))
        async with self._link.call(Request.SPAWN, *fields, subject=f"cannot run {command.argv[0]!r}") as call:
            yield await _attachment(call)

    @asynccontextmanager
    async def attach(self, pid: int, *, replay: bool = False) -> AsyncIterator[Attachment]:
        """Output starts with what nobody has been given yet, or with `replay` all that the agent keeps."""
        offsets = (0, 0) if replay else (_FIRST_UNDELIVERED, _FIRST_UNDELIVERED)
        async with self._link.call(Request.ATTACH, pid, offsets, subject=f"process {pid}") as call:
            yield await _attachment(call)

    async def listed(self) -> list[Listed]:
        """Newest first, with those that have ended lately."""
        async with self._link.call(Request.PROCESSES) as call:
            return [
                Listed(item.number(), bool(item.number()), item.data())
                for item in await call.remaining_items()
            ]

    async def signal(self, pid: int, number: int, *, whole_group: bool = False) -> None:
        await self._link.ask(Request.SIGNAL, pid, number, whole_group, subject=f"process {pid}")

    async def send_input(self, pid: int, data: bytes) -> None:
        for start in range(0, len(data) or 1, CHUNK_SIZE):
            await self._link.ask(
                Request.INPUT, pid, data[start : start + CHUNK_SIZE], subject=f"process {pid}"
            )

    async def close_input(self, pid: int) -> None:
        await self._link.ask(Request.CLOSE_INPUT, pid, subject=f"process {pid}")

    async def resize(self, pid: int, size: TerminalSize) -> None:
        await self._link.ask(Request.RESIZE, pid, size, subject=f"process {pid}")
