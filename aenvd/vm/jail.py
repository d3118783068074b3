"""Where a VMM runs: its own user, root directory and network, with its files at fixed paths."""

import os
import re
import shutil
import signal
import stat
import subprocess
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager
from pathlib import Path

import trio

from aenvd.errors import VmError
from aenvd.files import storage_errors
from aenvd.tasks import background, despite_cancellation, in_thread

_CONSOLE_KEPT = 64 << 10
_CONSOLE_PAUSE = 0.02
_LAST_WORDS_WAIT = 0.5
_TROUBLE = re.compile(r"^agent: |BUG: |RIP: |Kernel panic")


class VmmExited(VmError):
    def __init__(self, status: int, console: str) -> None:
        how = f"was killed by {signal.strsignal(-status)}" if status < 0 else f"exited with status {status}"
        lines = [line.strip() for line in console.strip().splitlines()]
        telling = [line for line in lines if _TROUBLE.search(line)][:3] or lines[-3:]
        last_lines = " | ".join(telling)[-400:]
        super().__init__(f"the VMM {how}" + (f": {last_lines}" if last_lines else ""))
        self.status, self.console = status, console


class Jail:
    """Mounts are made in the VMM's own namespace, so the daemon's mount table does not grow."""

    def __init__(self, folder: Path, program: Path, launcher: Path, uid: int, network_fd: int) -> None:
        self.folder, self.uid = folder, uid
        # The layout that Firecracker's jailer expects under its base directory.
        self.root = folder / program.name / folder.name / "root"
        self.pid = 0
        # Awaited once the VMM has been killed, to free it from whatever keeps it from exiting.
        self.after_kill: list[Callable[[], Awaitable[None]]] = []
        self._launcher, self._network_fd = launcher, network_fd
        self._steps = ["net", str(network_fd)]
        self._console = b""
        self._outside: dict[str, Path] = {}

    def path(self, inner: str) -> Path:
        """Where the daemon finds a file that the VMM knows as `inner`."""
        top, _, rest = inner.lstrip("/").partition("/")
        return self._outside.get(top, self.root / top) / rest

    def _prepare(self, inner: str) -> Path:
        path = self.root / inner.lstrip("/")
        for folder in reversed(path.relative_to(self.root).parents):
            (self.root / folder).mkdir(parents=True, exist_ok=True)
            (self.root / folder).chmod(0o755)
        return path

    def add_device(self, inner: str, source: Path) -> None:
        node = source.stat()
        os.mknod(self._prepare(inner), stat.S_IFMT(node.st_mode) | 0o600, node.st_rdev)
        os.chown(self.path(inner), self.uid, self.uid)

    def add_file(self, inner: str, source: Path, *, read_only: bool = True) -> None:
        """`source` is not touched here, as a block worker may be serving it."""
        if source.parent == Path("/dev"):
            self.add_device(inner, source)
            return
        self._prepare(inner).touch()
        self._steps += ["bind-ro" if read_only else "bind", str(source), str(self.path(inner))]

    def preload(self, library: Path) -> None:
        self.add_file(f"/{library.name}", library)
        self._steps += ["preload", f"/{library.name}"]

    def add_content(self, inner: str, content: bytes = b"") -> None:
        self._prepare(inner).write_bytes(content)
        self.path(inner).chmod(0o444)

    def add_system_folder(self, folder: Path) -> None:
        inner = self._prepare(str(folder))
        if folder.is_symlink():
            inner.symlink_to(folder.readlink())
        elif folder.is_dir():
            inner.mkdir()
            self._steps += ["bind-ro", str(folder), str(inner)]

    def add_output_folder(self, name: str, outside: Path | None = None) -> None:
        """A folder that the VMM may write to: in memory, or else `outside`, which goes with the jail."""
        inner = self._prepare(name)
        inner.mkdir()
        if outside:
            self._outside[name] = outside
            outside.mkdir()
            self._steps += ["bind", str(outside), str(inner)]
        os.chown(outside or inner, self.uid, self.uid)
        (outside or inner).chmod(0o700)

    def private_memory(self) -> int:
        """The bytes that the VMM has written to and still holds."""
        lines = Path(f"/proc/{self.pid}/status").read_text().splitlines()
        return sum(int(line.split()[1]) << 10 for line in lines if line.startswith(("RssAnon:", "VmSwap:")))

    @property
    def console(self) -> str:
        return self._console.decode(errors="replace")

    @asynccontextmanager
    async def running(
        self, command: Sequence[str], *, confine: bool, fds: Sequence[int] = ()
    ) -> AsyncIterator[None]:
        """The process is dead and reaped when the block ends. Without `confine` it must confine itself."""
        confinement = ["root", str(self.root), "user", str(self.uid)] if confine else []
        try:
            process = await trio.lowlevel.open_process(
                [str(self._launcher), *self._steps, *confinement, "--", *command],
                stdin=subprocess.PIPE,  # the launcher's lifeline
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                pass_fds=[self._network_fd, *fds],
                env={},
                start_new_session=True,
            )
        except OSError as error:
            raise VmError(f"could not start the VMM: {error}") from error
        self.pid = process.pid
        assert process.stdin
        assert process.stdout
        try:
            async with background() as tasks:
                tasks.start_soon(self._watch, process)
                try:
                    yield
                except VmError:
                    # A dying VMM drops its sockets first. What it then prints is the better explanation.
                    await trio.sleep(_LAST_WORDS_WAIT)
                    raise
        finally:
            process.kill()
            with trio.CancelScope(shield=True):
                for release in self.after_kill:
                    await release()
                await process.wait()
                await process.stdin.aclose()
                await process.stdout.aclose()

    async def _watch(self, process: trio.Process) -> None:
        assert process.stdout
        async for data in process.stdout:
            self._console = (self._console + data)[-_CONSOLE_KEPT:]
            await trio.sleep(_CONSOLE_PAUSE)  # a guest that floods its console slows only itself
        raise VmmExited(await process.wait(), self.console)

    def _remove(self) -> None:
        for folder in (self.folder, *self._outside.values()):
            shutil.rmtree(folder, ignore_errors=True)


@asynccontextmanager
async def open_jail(
    folder: Path, program: Path, launcher: Path, uid: int, network_fd: int
) -> AsyncIterator[Jail]:
    jail = Jail(folder, program, launcher, uid, network_fd)
    try:
        with storage_errors("make a jail"):
            jail.root.mkdir(parents=True)
        yield jail
    finally:
        await despite_cancellation(in_thread(jail._remove))
