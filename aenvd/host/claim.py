"""Takes what a daemon or a runner must have to itself: a folder, a number, a mount namespace and cgroups.

This happens before the process starts any thread. All of it is released when the process exits.
"""

import secrets
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from attrs import frozen

from aenvd._util import linux
from aenvd._util.files import locked, write_atomically
from aenvd.config.schema import Config
from aenvd.errors import SetupError
from aenvd.host.process_folders import ProcessFolder
from aenvd.vm.vmm.cgroups import Cgroups, open_cgroups

_MAX_PROCESSES_PER_HOST = 4096
_NUMBERS = Path("/run/aenvd-nodes")


@frozen
class HostClaim:
    """The resources of the host that belong to this process alone."""

    node_id: str  # stored in the home folder, so it stays the same across restarts
    folder: ProcessFolder
    folder_lock: int  # the descriptor that shows the folder to be in use, for as long as any process has it
    number: int  # unique among the daemons and runners on this host
    runtime: Path  # a tmpfs that only this process and its children see
    cgroups: Cgroups


def _load_node_id(config: Config) -> str:
    wanted = config.node_identity.node_id
    if not config.node_id_path.exists():
        write_atomically(config.node_id_path, (wanted or secrets.token_hex(8)).encode())
    known = config.node_id_path.read_text().strip()
    if wanted and wanted != known:
        raise SetupError(
            f"{config.home} belongs to node {known}, whose pins and moves bear that ID, so it cannot become "
            f"{wanted}; unset node_identity.node_id and AENV_NODE_ID, or use another home"
        )
    return known


def _take_number(held: ExitStack) -> int:
    _NUMBERS.mkdir(mode=0o700, exist_ok=True)
    for number in range(_MAX_PROCESSES_PER_HOST):
        with suppress(BlockingIOError):
            held.enter_context(locked(_NUMBERS / str(number), wait=False))
            return number
    raise SetupError(f"this host already runs {_MAX_PROCESSES_PER_HOST} daemons and runners; stop some")


def _mount_runtime(folder: Path) -> None:
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    try:
        linux.unshare(linux.CLONE_NEWNS)
        linux.mount("", Path("/"), flags=linux.MS_REC | linux.MS_SLAVE)
        with suppress(OSError):  # a runner inherits its daemon's mounts, and must not keep them alive
            linux.unmount(folder)
        # With huge pages, the holes in a memory diff would not be exact.
        options = f"mode=0700,size={linux.memory_total() // 2},huge=never"
        linux.mount("aenvd", folder, "tmpfs", linux.MS_NOSUID, options)
    except OSError as error:
        raise SetupError(
            f"cannot mount ({error.strerror}); in a container, add --cap-add SYS_ADMIN"
        ) from None


@contextmanager
def _scratch(folder: Path) -> Iterator[None]:
    folder.mkdir(mode=0o700, parents=True)
    try:
        yield
    finally:
        shutil.rmtree(folder, ignore_errors=True)


@contextmanager
def lock_home(config: Config) -> Iterator[int]:
    """Become the node's only daemon. Yields the descriptor that holds the lock."""
    config.home.mkdir(mode=0o700, parents=True, exist_ok=True)
    with ExitStack() as held:
        try:
            fd = held.enter_context(locked(config.home / "lock", wait=False))
        except BlockingIOError:
            raise SetupError(
                f"another daemon is using {config.home}; stop it, or set AENV_HOME_PATH"
            ) from None
        yield fd


@contextmanager
def claim_host(config: Config, folder: ProcessFolder) -> Iterator[HostClaim]:
    """The process enters a private mount namespace, so that no mount outlives it."""
    with ExitStack() as held:
        node_id = _load_node_id(config)
        held.enter_context(_scratch(folder.path))
        folder_lock = held.enter_context(locked(folder.lock))
        held.enter_context(_scratch(folder.staging))
        held.enter_context(_scratch(folder.flat_cache))
        number = _take_number(held)
        runtime = config.path(config.runtime_path)
        _mount_runtime(runtime)
        cgroups = held.enter_context(open_cgroups(f"aenvd-{number}", enabled=config.cgroup.enabled))
        yield HostClaim(node_id, folder, folder_lock, number, runtime, cgroups)
