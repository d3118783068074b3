"""What the host keeps of one run beside its guest: the head and tail of its output, and how it ended."""

import base64
import codecs
import math
import os
from collections.abc import Callable
from typing import Literal

import trio
from attrs import Factory, define, frozen

from aenvd.snap.block.stalls import STALLED_SHARE
from aenvd.vm.agent_client.processes import Output, ProcessExit

EndKind = Literal["exited", "signalled", "timeout", "out_of_memory", "guest_died", "platform"]

# The agent enforces a run's timeout. The host does so too, this much later, in case the guest has hung.
_TIMEOUT_GRACE_SECONDS, _TIMEOUT_GRACE_SHARE = 30, 0.1
_CONTINUATION_BYTES = bytes(range(0x80, 0xC0))  # those that cannot begin a UTF-8 character


@frozen
class RunEnding:
    kind: EndKind
    exit_code: int | None = None
    signal: int | None = None
    cause: str | None = None  # for `guest_died` and `platform`

    @classmethod
    def of(cls, ending: ProcessExit) -> "RunEnding":
        status = ending.status
        code, signal = (
            (None, os.WTERMSIG(status)) if os.WIFSIGNALED(status) else (os.WEXITSTATUS(status), None)
        )
        if ending.timed_out or ending.out_of_memory:
            return cls("timeout" if ending.timed_out else "out_of_memory", code, signal)
        return cls("signalled" if signal else "exited", code, signal)


UNRESPONSIVE = RunEnding("guest_died", cause="unresponsive")
STALLED = RunEnding("platform", cause="storage_stalled")
INTERRUPTED = "interrupted"  # the cause if the node has lost track of a command


@frozen
class RunOutput:
    """The kept bytes of each stream. They are in base64, since cattrs' base85 takes 100 ms for each MiB."""

    stdout: str = ""
    stderr: str = ""


@frozen
class RunProgress:
    pid: int | None = None
    ending: RunEnding | None = None
    sizes: tuple[int, int] = (0, 0)  # how many bytes it has printed on stdout and on stderr
    truncated: bool = False


@frozen
class RunReport:
    progress: RunProgress
    output: RunOutput


def cut_marker(size: int) -> bytes:
    return b"\n[... %d bytes cut ...]\n" % size


def unfinished_character(data: bytes | bytearray) -> int:
    """How many bytes at the end of `data` are an incomplete UTF-8 character."""
    decoder = codecs.getincrementaldecoder("utf-8")("ignore")
    decoder.decode(bytes(data[-3:]))
    return len(decoder.getstate()[0])


@define(eq=False)
class HeadAndTail:
    """The first and the last bytes of a stream, up to `limit` in all."""

    limit: int
    size: int = 0  # of the whole stream
    head: bytearray = Factory(bytearray)
    tail: bytearray = Factory(bytearray)

    @property
    def is_cut(self) -> bool:
        return self.size > len(self.head) + len(self.tail)

    def add(self, offset: int, data: bytes) -> None:
        if offset > self.size:  # the agent has dropped some output, and the tail cannot hold a gap
            self.size = offset
            self.tail.clear()
        room = self.limit // 2 - self.size if len(self.head) == self.size else 0
        self.head += data[:room]
        self.tail += data[room:]
        del self.tail[: max(len(self.head) + len(self.tail) - self.limit, 0)]
        self.size += len(data)

    def kept(self) -> bytes:
        """The head and the tail, with a marker at any cut. A cut splits no UTF-8 character."""
        if not self.is_cut:
            return bytes(self.head + self.tail)
        head = self.head[: len(self.head) - unfinished_character(self.head)]
        tail = self.tail[:3].lstrip(_CONTINUATION_BYTES) + self.tail[3:]
        return bytes(head + cut_marker(self.size - len(head) - len(tail)) + tail)


@define(eq=False)
class RunState:
    """One run in one instance. A snapshot saves it, so that the next instance can carry on with it."""

    timeout: float | None
    streams: tuple[HeadAndTail, HeadAndTail]
    input_path: str | None = None  # the guest's file that holds its stdin
    pid: int | None = None  # None until the agent has confirmed the start
    ending: RunEnding | None = None
    failure: Exception | None = None  # the error that cut the host off from the command
    is_over: trio.Event = Factory(trio.Event)  # set once it has ended, or this instance cannot follow it
    earlier_stalled_seconds: float = 0  # in the instances before this one
    _began: float = Factory(trio.current_time)
    _stalled_here: Callable[[], float] = lambda: 0

    def count_stalls(self, instance_total: Callable[[], float]) -> None:
        before = instance_total()
        self._stalled_here = lambda: instance_total() - before

    @property
    def stalled_seconds(self) -> float:
        """How long the guest's disks have waited for the node's storage since the run began."""
        return self.earlier_stalled_seconds + self._stalled_here()

    @property
    def deadline(self) -> float:
        """The time by which the agent must have reported the run's end."""
        if self.timeout is None:
            return math.inf
        return self._began + self.timeout * (1 + _TIMEOUT_GRACE_SHARE) + _TIMEOUT_GRACE_SECONDS

    def add(self, output: Output) -> None:
        if not self.ending:
            self.streams[output.stream].add(output.offset, output.data)

    def _is_due_to_stalls(self, ending: RunEnding) -> bool:
        if ending.kind == "timeout" and self.timeout:
            return self.stalled_seconds > STALLED_SHARE * self.timeout
        return ending == UNRESPONSIVE and self._stalled_here() > STALLED_SHARE * (
            trio.current_time() - self._began
        )

    def end(self, ending: RunEnding) -> None:
        """The first ending stands."""
        self.ending = self.ending or (STALLED if self._is_due_to_stalls(ending) else ending)
        self.is_over.set()

    def cut_off(self, failure: Exception | None) -> None:
        self.failure = failure
        self.is_over.set()

    def report(self) -> RunReport:
        stdout, stderr = self.streams
        progress = RunProgress(
            self.pid, self.ending, (stdout.size, stderr.size), stdout.is_cut or stderr.is_cut
        )
        return RunReport(
            progress, RunOutput(*(base64.b64encode(each.kept()).decode() for each in self.streams))
        )
