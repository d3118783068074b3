"""A control group for each VMM, on cgroup v1 or v2.

The groups are made under the daemon's own, so that limits on the daemon also cover its VMMs.
"""

import errno
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from attrs import frozen

from aenvd.errors import VmError
from aenvd.log import log

_CONTROLLERS = ("cpu", "memory", "pids")
_CPU_PERIOD_US = 100_000
_OWN_LEAF = "aenvd-processes"


@frozen
class Limits:
    """The most CPUs, bytes of memory and threads that one VMM may use."""

    cpus: float
    memory: int
    tasks: int


@frozen
class _Membership:
    """Where a controller's hierarchy is mounted, and the daemon's own group in it."""

    mount: Path
    own: Path
    is_v2: bool


def _own_memberships() -> dict[str, _Membership]:
    """Find this process's cgroup for each controller."""
    rows = (line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines())
    paths = {controller: path for _, controllers, path in rows for controller in controllers.split(",")}
    memberships = {}
    for line in Path("/proc/self/mountinfo").read_text().splitlines():
        _, _, _, root, mount, *_, kind, _, options = line.split()
        if kind not in ("cgroup", "cgroup2"):
            continue
        is_v2 = kind == "cgroup2"
        offered = (Path(mount) / "cgroup.controllers").read_text().split() if is_v2 else options.split(",")
        for controller in set(offered).intersection(_CONTROLLERS):
            # A ValueError means that this mount shows a part of the hierarchy without our group.
            with suppress(ValueError):
                own = Path(mount) / Path(paths["" if is_v2 else controller]).relative_to(root)
                memberships[controller] = _Membership(
                    Path(mount), own.parent if own.name == _OWN_LEAF else own, is_v2
                )
    return memberships


def _enable(folder: Path, controller: str) -> None:
    (folder / "cgroup.subtree_control").write_text(f"+{controller}")


def _parent_on_v2(membership: _Membership, controller: str) -> Path:
    """Enable a controller on cgroup v2, and return the group under which the VMMs' groups can go.

    On v2, only the root group may both hold processes and enable controllers for its children. So a daemon
    that is alone in its group with its parent first moves both into a child group. Runners start in that.
    """
    own = membership.own
    members = set((own / "cgroup.procs").read_text().split())
    for pid in members if members <= {str(os.getpid()), str(os.getppid())} else ():
        (own / _OWN_LEAF).mkdir(exist_ok=True)
        (own / _OWN_LEAF / "cgroup.procs").write_text(pid)
    # The kernel would let a group with processes enable `cpu` or `pids`, but its children then could not.
    if not (own / "cgroup.procs").read_text():
        with suppress(OSError):
            _enable(own, controller)
            return own
    # Fall back to the root: the daemon shares its group, perhaps with a login shell.
    _enable(membership.mount, controller)
    return membership.mount


def _enabled_oom_group_files(membership: _Membership | None) -> list[Path]:
    """The `memory.oom.group` files that are set, in this process's group and those above it."""
    if not membership or not membership.is_v2:
        return []
    folders = [membership.own, *membership.own.parents]
    files = (folder / "memory.oom.group" for folder in folders if folder.is_relative_to(membership.mount))
    return [file for file in files if file.exists() and file.read_text().strip() == "1"]


def _remove_tree(folder: Path) -> None:
    for group in [*(child for child in folder.glob("*") if child.is_dir()), folder]:
        with suppress(OSError):
            group.rmdir()


class Cgroups:
    """Creates the cgroups of one process's VMMs."""

    def __init__(self, folders: dict[str, Path], memory: _Membership | None) -> None:
        self._folders, self._memory = folders, memory
        self._oom_groups = _enabled_oom_group_files(memory)
        self._leftovers: set[Path] = set()

    def clear_oom_groups(self) -> list[OSError]:
        """Make the OOM killer end one process, not the whole node. Errors are returned, not raised.

        Kubernetes sets `memory.oom.group` on a container, and again whenever it updates the container.
        """
        errors = []
        for file in self._oom_groups:
            try:
                file.write_text("0")
            except OSError as error:
                errors.append(error)
        return errors

    @contextmanager
    def limited(self, name: str, limits: Limits) -> Iterator[list[Path]]:
        """Create a cgroup with these limits, and yield its join files: a process joins by writing 0 to each.

        The process must have exited by the end of the block, which removes the group.
        """
        self.clear_oom_groups()
        quota = int(limits.cpus * _CPU_PERIOD_US)
        on_v1 = {
            "cpu": ("cpu.cfs_quota_us", quota),
            "memory": ("memory.limit_in_bytes", limits.memory),
            "pids": ("pids.max", limits.tasks),
        }
        on_v2 = {
            **on_v1,
            "cpu": ("cpu.max", f"{quota} {_CPU_PERIOD_US}"),
            "memory": ("memory.max", limits.memory),
        }
        with ExitStack() as undo:
            join_files = {}
            try:
                for controller, parent in self._folders.items():
                    folder, is_v2 = parent / name, (parent / "cgroup.controllers").exists()
                    if folder not in join_files:
                        folder.mkdir()
                        undo.callback(self._remove, folder)
                        # On v1, join through `tasks`: moving a single thread avoids a wait of many
                        # milliseconds in the kernel.
                        join_files[folder] = folder / ("cgroup.procs" if is_v2 else "tasks")
                    file, value = (on_v2 if is_v2 else on_v1)[controller]
                    _set_limit(folder / file, value)
            except OSError as error:
                raise VmError(f"could not make a cgroup: {error}") from error
            yield list(join_files.values())

    def _remove(self, folder: Path) -> None:
        with suppress(OSError):
            folder.rmdir()
        if folder.exists():
            self._leftovers.add(folder)

    def remove_leftovers(self) -> None:
        """Try again to remove the groups that were still busy when their VMMs had exited."""
        leftovers, self._leftovers = self._leftovers, set()
        for folder in leftovers:
            self._remove(folder)

    def memory_use(self) -> tuple[int, int] | None:
        """The unreclaimable bytes and the memory limit of the daemon's cgroup, if it reports a limit."""
        if membership := self._memory:
            # With no limit, memory.max holds "max", which `int` rejects.
            with suppress(OSError, ValueError, KeyError):
                facts = dict(map(str.split, (membership.own / "memory.stat").read_text().splitlines()))
                if membership.is_v2:
                    used = int(facts["anon"]) + int(facts["shmem"])
                    return used, int((membership.own / "memory.max").read_text())
                used = int(facts["total_rss"]) + int(facts["total_shmem"])
                return used, int(facts["hierarchical_memory_limit"])
        return None


def _set_limit(file: Path, value: object) -> None:
    try:
        file.write_text(str(value))
    except OSError as error:
        # On v1, a CPU quota above the parent group's is refused. Ignore that, since the parent's lower quota
        # applies anyway.
        if (error.errno, file.name) != (errno.EINVAL, "cpu.cfs_quota_us"):
            raise


@contextmanager
def open_cgroups(name: str, *, enabled: bool) -> Iterator[Cgroups]:
    """Create the parent cgroup of this process's VMMs, with a warning for each controller that is unusable.

    Call this before starting any other process, while the daemon is still alone in its own group.
    """
    memberships = _own_memberships()
    folders: dict[str, Path] = {}
    with ExitStack() as undo:
        for controller in _CONTROLLERS if enabled else ():
            try:
                if not (membership := memberships.get(controller)):
                    raise OSError(errno.ENOENT, "it is not mounted")
                parent = _parent_on_v2(membership, controller) if membership.is_v2 else membership.own
                folder = parent / name
                if folder not in folders.values():
                    _remove_tree(folder)
                    folder.mkdir(exist_ok=True)
                    undo.callback(_remove_tree, folder)
                if membership.is_v2:
                    _enable(folder, controller)
                folders[controller] = folder
            except OSError as error:
                log.warning(
                    f"sandboxes have no {controller} limit, as that cgroup controller cannot be used "
                    f"({error.strerror}); in a container, mount /sys/fs/cgroup writable"
                )
        cgroups = Cgroups(folders, memberships.get("memory"))
        for failure in cgroups.clear_oom_groups():
            log.warning(
                f"one OOM kill would end every sandbox, as memory.oom.group cannot be cleared ({failure}); "
                "in a container, mount /sys/fs/cgroup writable"
            )
        yield cgroups
