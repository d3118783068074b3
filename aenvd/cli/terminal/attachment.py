"""Runs a program in a sandbox, connected to `aenv`'s own stdin, stdout, stderr and signals."""

import base64
import os
import signal
import stat
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field

from aenvd.cli.errors import CliError, RequestRefused, ServerUnavailable, Terminated
from aenvd.cli.options import DEFAULT_SANDBOX_TIMEOUT
from aenvd.cli.terminal import tty
from aenvd.cli.terminal.tty import STDERR, STDIN, STDOUT
from aenvd.cli.transport.api import NO_REPLY_TIMEOUT, Json, without_none
from aenvd.cli.transport.envd import EnvdClient, SandboxStopped

# The shell that `aenv` opens. If the guest has no bash, the server runs /bin/sh instead.
SHELL = ("/bin/bash", "-l")
INTERRUPTED = 128 + signal.SIGINT

_RENEWAL_SECONDS, _REATTACH_TIMEOUT, _SIGNAL_TIMEOUT = 60, 30, 3
_OUTPUTS = {"stdout": STDOUT, "pty": STDOUT, "stderr": STDERR}
# The server's names for Linux's signals, in order from number 1. The local `signal` module is no substitute,
# since this machine may not run Linux.
_SIGNALS = (
    "hangup,interrupt,quit,illegal instruction,trace/breakpoint trap,aborted,bus error,"
    "floating point exception,killed,user defined signal 1,segmentation fault,user defined signal 2,"
    "broken pipe,alarm clock,terminated,stack fault,child exited,continued,stopped (signal),stopped,"
    "stopped (tty input),stopped (tty output),urgent i/o condition,cpu time limit exceeded,"
    "file size limit exceeded,virtual timer expired,profiling timer expired,window changed,i/o possible,"
    "power failure,bad system call,32,33"
)
_SIGNAL_NAMES = [*_SIGNALS.split(","), *(f"real-time signal {number}" for number in range(31))]
_STATUSES = {f"signal: {name}": 128 + number for number, name in enumerate(_SIGNAL_NAMES, 1)}


@dataclass(frozen=True)
class Program:
    """What to run in the sandbox. `stdin` is None if the user gave neither -i nor -n."""

    argv: Sequence[str]
    env: Mapping[str, str] = field(default_factory=dict)
    workdir: str | None = None
    tty: bool = False
    stdin: bool | None = None

    @property
    def takes_input(self) -> bool:
        """Whether to forward stdin. By default, only with a tty or if stdin is a pipe or a file."""
        if self.stdin is not None or self.tty:
            return self.stdin is not False
        with suppress(OSError):
            return not stat.S_ISCHR(os.fstat(STDIN).st_mode)
        return False

    def as_request(self) -> Json:
        env = {"TERM": "xterm-256color", **self.env} if self.tty else self.env
        process = without_none(cmd=self.argv[0], args=self.argv[1:], envs=env, cwd=self.workdir)
        return without_none(
            process=process,
            pty={"size": tty.size()} if self.tty else None,
            stdin=self.takes_input,
            backpressure=True,
        )


def exit_status(end: Json) -> int:
    """Return the status that a shell would give for a process's last event."""
    code = int(end.get("exitCode", 0))
    return code if code >= 0 else _STATUSES.get(end.get("status", ""), 255)


def in_background(work: Callable[[], None]) -> None:
    """Run `work` in a daemon thread, which does not delay the exit of `aenv`."""
    threading.Thread(target=work, daemon=True).start()


def keep_alive(envd: EnvdClient, wait_for_activity: Callable[[], object]) -> None:
    """Extend the sandbox's timeout whenever `wait_for_activity` returns, but at most once a minute.

    A timeout that is already longer is left alone.
    """
    while True:
        wait_for_activity()
        with suppress(CliError):
            envd.api.post(f"/sandboxes/{envd.id}/refreshes", duration=DEFAULT_SANDBOX_TIMEOUT)
        time.sleep(_RENEWAL_SECONDS)


class _Attachment:
    """Relays input, output, signals and the terminal's size between `aenv` and one running process."""

    def __init__(self, envd: EnvdClient, program: Program, pid: int) -> None:
        self._envd, self._program, self._pid = envd, program, pid
        self._activity, self._resizing = threading.Event(), threading.Lock()
        self._was_interrupted = False
        self._lost_input: CliError | None = None

    def _call(self, method: str, **fields: object) -> None:
        message = {"process": {"pid": self._pid}, **fields}
        self._envd.post(f"/process.Process/{method}", json=message, timeout=NO_REPLY_TIMEOUT)

    def signal(self, number: signal.Signals) -> None:
        query = {"pid": self._pid, "name": number.name}
        with suppress(CliError):  # the request fails if the process has already ended
            # Send SIGHUP several times, because bash misses one that arrives while it draws its prompt.
            for pause in (0, 0.05, 0.25, 1) if number is signal.SIGHUP else (0,):
                time.sleep(pause)
                self._envd.post("/signal", params=query, timeout=_SIGNAL_TIMEOUT)

    def _send(self, data: bytes) -> None:
        self._activity.set()
        self._call(
            "SendInput", input={"pty" if self._program.tty else "stdin": base64.b64encode(data).decode()}
        )

    def _pass_keys(self) -> None:
        """Forward keys from the user's terminal, until the user types the `~.` escape."""
        escape = tty.Escape()
        with suppress(OSError):
            while not escape.is_typed and (keys := tty.read_input()):
                with suppress(CliError):  # keys typed while the connection is down are dropped
                    self._send(escape.filter(keys))
        if escape.is_typed:
            os.kill(os.getpid(), signal.SIGHUP)

    def _pass_data(self) -> None:
        """Forward stdin from a pipe or a file, and then signal its end."""
        try:
            last = b"\n"
            while data := tty.read_input():
                self._send(last := data)
            # A pty ends its input on Ctrl-D. After an unfinished line, send two: the first only flushes it.
            if self._program.tty:
                self._send(b"\x04" if last.endswith(b"\n") else b"\x04\x04")
            else:
                self._call("CloseStdin")
        except (CliError, OSError) as error:
            if isinstance(error, RequestRefused) and error.code in ("not_found", "invalid_argument"):
                return  # the process has ended, or has closed its stdin
            # Kill the process, so that it does not mistake partial input for the whole.
            self._lost_input = CliError(f"the command was killed, since its input was cut: {error}")
            self.signal(signal.SIGKILL)

    def _resize(self) -> None:
        with self._resizing, suppress(CliError):
            self._call("Update", pty={"size": tty.size()})

    def _interrupt(self) -> None:
        """Forward the first Ctrl-C to the process. A second one ends `aenv`."""
        if self._was_interrupted:
            raise KeyboardInterrupt
        self._was_interrupted = True
        in_background(lambda: self.signal(signal.SIGINT))

    def _wait_for_activity(self) -> None:
        self._activity.wait()
        self._activity.clear()

    def _pass_output(self, events: Iterator[Json]) -> int | None:
        """Print the process's output. Returns its exit status, or None if the stream breaks first."""
        for event in events:
            if "end" in event:
                if "out of memory" in (error := event["end"].get("error", "")):
                    raise CliError(f"the command ended with {error}", 128 + signal.SIGKILL)
                return exit_status(event["end"])
            for name, data in event.get("data", {}).items():
                self._activity.set()
                tty.write_all(_OUTPUTS[name], base64.b64decode(data))
        return None

    def _reattach(self) -> Iterator[Json]:
        """Reconnect to the process after the stream broke, and return the new stream.

        Output may have been lost in between. That is tolerable on a terminal, but is an error for a pipe.
        """
        deadline = time.monotonic() + _REATTACH_TIMEOUT
        while True:
            try:
                events = self._envd.events("Connect", {"process": {"pid": self._pid}, "backpressure": True})
                next(events)
                break
            except (ServerUnavailable, RequestRefused) as error:
                if isinstance(error, RequestRefused) and error.code == "not_found":
                    raise CliError(
                        "the process is gone, as after a rollback or a reboot; start it again"
                    ) from None
                if time.monotonic() > deadline:
                    raise
            time.sleep(0.5)
        if not self._program.tty:
            raise CliError("the connection broke, so some output may be missing; run the command again")
        self._resize()
        return events

    def follow(self, events: Iterator[Json], *, renews: bool) -> int:
        program = self._program
        with ExitStack() as cleanup:
            cleanup.enter_context(tty.handling(signal.SIGINT, self._interrupt))
            if program.tty:
                cleanup.enter_context(tty.handling(signal.SIGWINCH, lambda: in_background(self._resize)))
                in_background(self._resize)  # the window may have been resized while the program started
            if renews:
                in_background(lambda: keep_alive(self._envd, self._wait_for_activity))
            if program.takes_input:
                in_background(self._pass_keys if program.tty and os.isatty(STDIN) else self._pass_data)
            while True:
                with suppress(ServerUnavailable):
                    if (status := self._pass_output(events)) is not None:
                        break
                events = self._reattach()
        if self._lost_input:
            raise self._lost_input
        return status


def _start(envd: EnvdClient, program: Program) -> tuple[int, Iterator[Json]]:
    events = envd.events("Start", program.as_request())
    try:
        return next(events)["start"]["pid"], events
    except RequestRefused as error:
        if not str(error).startswith("cannot run"):
            raise
        # Exit as shells do: 127 for a program that is not found, and 126 for one that cannot be run.
        raise CliError(str(error), 127 if "no such file" in str(error) else 126) from None


def attach(envd: EnvdClient, program: Program, *, renews: bool = False) -> int:
    """Run `program` and return its exit status. If `aenv` exits first, the program is signalled to end.

    With `renews`, input and output keep extending the sandbox's timeout.
    """
    pid, events = _start(envd, program)
    attachment, stop_signal = (
        _Attachment(envd, program, pid),
        signal.SIGHUP if program.tty else signal.SIGTERM,
    )
    try:
        with ExitStack() as cleanup:
            if program.tty and program.takes_input:
                cleanup.enter_context(tty.raw())
            return attachment.follow(events, renews=renews)
    except SandboxStopped as stopped:
        raise CliError(str(stopped), INTERRUPTED if stopped.is_paused else 1) from None
    except BrokenPipeError:
        attachment.signal(stop_signal)
        return 128 + signal.SIGPIPE
    except KeyboardInterrupt:
        attachment.signal(signal.SIGKILL)
        raise
    except (Terminated, CliError, OSError):
        attachment.signal(stop_signal)
        raise
