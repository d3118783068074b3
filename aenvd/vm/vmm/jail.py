"""Where a VMM runs: its own user, root directory and network, with its files at fixed paths."""

import mmap
import os
import re
import shutil
import stat
import subprocess
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import ExitStack, asynccontextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import trio

from aenvd._util import linux
from aenvd._util.files import opened, storage_errors
from aenvd._util.tasks import background, despite_cancellation, in_thread
from aenvd.errors import VmError
from aenvd.vm.vmm.task_stat import TaskStat

_CONSOLE_TAIL_BYTES = 64 << 10
_CONSOLE_READ_INTERVAL = 0.02
_EXIT_GRACE_SECONDS = 0.5
_ERROR_LINE = re.compile(r"^agent: |^aenvd: |^map_memory: |BUG: |RIP: |Kernel panic")
# A kernel's last words. Neither VMM exits after a halt, and on x86 Firecracker does not after a power-off.
_HALTED = re.compile(rb"\[ *[\d.]+\] reboot: (System halted|Power down|Power off not available.*)\r?\n\Z")
_HALTED_LINE_BYTES = 100
_PRIVATE_MEMORY_KIB = re.compile(rb"(?:RssAnon|VmSwap):\s*(\d+)")


class JailFile(NamedTuple):
    """A file on the host that is to appear inside a jail."""

    path: Path
    read_only: bool = True


class VmmExited(VmError):
    """The VMM's process ended. The message quotes the console lines most likely to say why."""

    def __init__(self, status: int, console: str) -> None:
        how = f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"
        lines = [line.strip() for line in console.strip().splitlines()]
        relevant = [line for line in lines if _ERROR_LINE.search(line)][:3] or lines[-3:]
        last_lines = " | ".join(relevant)[-400:]
        super().__init__(f"the VMM {how}" + (f": {last_lines}" if last_lines else ""))
        self.status, self.console = status, console


def resident_memory(pid: int) -> int:
    """The bytes of a VMM's private memory that are in RAM, or 0 if the VMM has gone."""
    try:
        with opened(Path(f"/proc/{pid}/statm")) as fd:
            _, resident, shared, *_ = os.read(fd, 200).split()
    except (FileNotFoundError, ProcessLookupError):
        return 0
    return (int(resident) - int(shared)) * mmap.PAGESIZE


class Jail:
    """One VMM's root directory and process. native/launcher.c applies the confinement.

    Mounts are made in the VMM's own mount namespace, so that the runner's mount table does not grow.
    """

    def __init__(self, folder: Path, program: Path, launcher: Path, uid: int, network_fd: int) -> None:
        self.folder, self.uid = folder, uid
        # Firecracker's jailer expects this layout under its base directory.
        self.root = folder / program.name / folder.name / "root"
        # Callbacks that are awaited after the VMM is killed. Each removes something that would keep the VMM
        # from exiting, such as a tracer.
        self.after_kill: list[Callable[[], Awaitable[None]]] = []
        self.exit_stack = ExitStack()  # resources to close once the VMM has exited
        self.cgroup_join_files: Sequence[Path] = ()
        self._launcher, self._network_fd = launcher, network_fd
        # The launcher's arguments, which native/launcher.c describes.
        self._steps = ["net", str(network_fd)]
        self._process: trio.Process | None = None
        self._console = b""
        # The output folders that are mounted from outside the jail, by their names inside it.
        self._outside: dict[str, Path] = {}

    @property
    def pid(self) -> int:
        assert self._process
        return self._process.pid

    @property
    def is_alive(self) -> bool:
        return bool(self._process and self._process.poll() is None)

    def join_cgroups(self, join_files: Sequence[Path]) -> None:
        """Have the VMM join these cgroups when it starts, before any other step of the launcher."""
        self.cgroup_join_files = join_files
        self._steps[:0] = [word for join_file in join_files for word in ("cgroup", str(join_file))]

    def path(self, inner: str) -> Path:
        """Return the host path of the file that the VMM sees as `inner`."""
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

    def preload(self, library: Path) -> None:
        """Have the VMM load a shared library through LD_PRELOAD."""
        inner = self._prepare(library.name)
        inner.touch()
        self._steps += ["bind-ro", str(library), str(inner), "preload", f"/{library.name}"]

    def add_files(self, files: Mapping[str, JailFile]) -> None:
        """Make host files appear in the jail of a VMM that has started but has not yet run a guest.

        Blocks.
        """
        binds = []
        for inner, (source, read_only) in files.items():
            if source.parent == Path("/dev"):
                self.add_device(inner, source)
            else:
                self.path(inner).touch()
                binds.append((source, inner, read_only))
        linux.bind_in_namespace_of(self.pid, binds)

    def bypass_page_cache(self, devices: Sequence[str]) -> None:
        """Set O_DIRECT on block devices that the VMM has opened, as Firecracker has no option for that.

        Otherwise each device would cache its own copy of the layers, and a capture would wait to flush it.
        """
        names, folder = {Path(device).name for device in devices}, f"/proc/{self.pid}/fd"
        try:
            for fd in os.listdir(folder) if names else ():
                with suppress(FileNotFoundError):  # the VMM closed this descriptor after it was listed
                    if (name := os.readlink(f"{folder}/{fd}").rpartition("/")[2]) in names:
                        linux.add_file_flags(self.pid, int(fd), os.O_DIRECT)
                        names.remove(name)
        except OSError as error:
            raise VmError(f"could not set O_DIRECT on the VMM's drives: {error.strerror}") from error
        if names:
            raise VmError(f"the VMM has not opened {', '.join(sorted(names))}")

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
        """Add a folder that the VMM may write to.

        The folder is in memory, unless `outside` gives a host path for it. This call creates that path,
        and it is removed with the jail.
        """
        inner = self._prepare(name)
        inner.mkdir()
        if outside:
            self._outside[name] = outside
            outside.mkdir()
            self._steps += ["bind", str(outside), str(inner)]
        os.chown(outside or inner, self.uid, self.uid)
        (outside or inner).chmod(0o700)

    def resident_memory(self) -> int:
        return resident_memory(self._process.pid) if self._process else 0

    def private_memory(self) -> int:
        """The bytes of the VMM's private memory, whether in RAM or in swap."""
        return sum(
            int(kib) << 10
            for kib in _PRIVATE_MEMORY_KIB.findall(Path(f"/proc/{self.pid}/status").read_bytes())
        )

    def faults(self) -> int:
        """How many page faults the VMM has had, minor and major."""
        task = TaskStat.read(Path(f"/proc/{self.pid}"))
        return task.minor_faults + task.major_faults

    def abort(self, reason: str) -> None:
        """Kill a VMM that cannot continue.

        The `watched` block then raises VmmExited, which quotes `reason`.
        """
        if self._process and self.is_alive:
            self._console += f"\naenvd: {reason}\n".encode()
            self._process.kill()

    @property
    def console(self) -> str:
        return self._console.decode(errors="replace")

    async def start(
        self, command: Sequence[str], *, confine: bool, fds: Sequence[int] = (), **environment: str
    ) -> None:
        """Start the VMM through the launcher. The process is killed when the jail closes, at the latest.

        With `confine`, the launcher changes the root directory and the user. Without it, the program must do
        both itself, as Firecracker's jailer does.
        """
        confinement = ["root", str(self.root), "user", str(self.uid)] if confine else []
        try:
            self._process = await trio.lowlevel.open_process(
                [str(self._launcher), *self._steps, *confinement, "--", *command],
                # The kernel kills the VMM when this pipe closes, so it cannot outlive its runner.
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                pass_fds=[self._network_fd, *fds],
                env=environment,
                start_new_session=True,
            )
        except OSError as error:
            raise VmError(f"could not start the VMM: {error}") from error

    @asynccontextmanager
    async def watched(self) -> AsyncIterator[None]:
        """Collect the VMM's console output during the block, and raise VmmExited if it or its guest ends."""
        assert self._process
        async with background() as tasks:
            tasks.start_soon(self._watch, self._process)
            try:
                yield
            except VmError:
                # The error may come from a dying VMM, which closes its sockets first. Give the watcher time
                # to raise VmmExited instead, since the VMM's last output explains more.
                await trio.sleep(_EXIT_GRACE_SECONDS)
                raise

    async def kill(self) -> None:
        """Kill the VMM, and wait until it has been reaped."""
        if not (process := self._process):
            return
        assert process.stdin
        assert process.stdout
        process.kill()
        with trio.CancelScope(shield=True):
            while self.after_kill:
                await self.after_kill.pop()()
            await process.wait()
            await process.stdin.aclose()
            await process.stdout.aclose()

    async def _watch(self, process: trio.Process) -> None:
        assert process.stdout
        async for data in process.stdout:
            self._console = (self._console + data)[-_CONSOLE_TAIL_BYTES:]
            if _HALTED.search(self._console[-_HALTED_LINE_BYTES:]):
                raise VmmExited(0, self.console)
            # Limit the rate, so that a guest that floods its console slows only itself.
            await trio.sleep(_CONSOLE_READ_INTERVAL)
        raise VmmExited(await process.wait(), self.console)

    def _remove(self) -> None:
        for folder in (self.folder, *self._outside.values()):
            shutil.rmtree(folder, ignore_errors=True)


@asynccontextmanager
async def open_jail(
    folder: Path, program: Path, launcher: Path, uid: int, network_fd: int
) -> AsyncIterator[Jail]:
    """Yield an empty jail. On exit, its VMM is killed and its folders are removed."""
    jail = Jail(folder, program, launcher, uid, network_fd)
    try:
        with storage_errors("make a jail"):
            jail.root.mkdir(parents=True)
        yield jail
    finally:
        with jail.exit_stack:
            await jail.kill()
        await despite_cancellation(in_thread(jail._remove))
