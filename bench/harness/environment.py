"""The environment that every benchmark runs in: a scratch folder, no route out, and real daemons."""

import os
import shutil
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from statistics import median

from attrs import Factory, define, evolve, field

from aenvd._util import linux, serialization
from aenvd.config.load import load_config
from aenvd.config.schema import Config
from aenvd.kit.build import set_up
from aenvd.node.vmm_choice import firecracker_paths
from aenvd.sandbox.database import Database
from aenvd.snap.format.manifest import Snapshot
from aenvd.snap.repo.catalog import Derived
from aenvd.snap.repo.layout import DERIVED
from bench.harness.client import Box, Client
from tests.support import prepare
from tests.support.daemon import KEY, Daemon
from tests.support.releases import RELEASES, build_kits, use_release

FIRST_RELEASE = RELEASES[0]
BEFORE_HISTORY = "51a3a85"  # a commit from just before the history was durable


@contextmanager
def scratch_folders() -> Iterator[Callable[[], Path]]:
    """Prepare and isolate a standalone benchmark. Yields a function that makes an empty folder."""
    prepare.everything()
    prepare.isolate()
    with tempfile.TemporaryDirectory(prefix="aenvd-bench-") as top:
        yield lambda: Path(tempfile.mkdtemp(dir=top))


@contextmanager
def node(home: Path, settings: Mapping[str, object] | None = None) -> Iterator[Daemon]:
    """Run a daemon for the length of the block, and point E2B's SDK at it through the environment."""
    daemon = Daemon(home, settings)
    try:
        daemon.start()
        os.environ.update(E2B_API_URL=daemon.url, E2B_SANDBOX_URL=daemon.url, E2B_API_KEY=KEY)
        yield daemon
    finally:
        if daemon.running:
            daemon.stop()


def seconds(action: Callable[[], object], times: int = 1) -> float:
    """The median time of `times` calls of `action`."""
    taken = []
    for _ in range(times):
        began = time.perf_counter()
        action()
        taken.append(time.perf_counter() - began)
    return median(taken)


@define
class Bench:
    top: Path
    tiny: bool
    settings: dict[str, object]
    guest_mib: int
    # These three are known after `warm_up`.
    vmm: str = field(init=False)
    block_device: str = field(init=False)
    base: Snapshot = field(init=False)  # what a sandbox of the template `base` starts from
    _shared: tuple[Mapping[str, object], Daemon] | None = None
    _shared_undo: ExitStack = Factory(ExitStack)

    def scaled(self, full: int, tiny: int = 1, *, lab: int | None = None) -> int:
        """Choose a count: `tiny` under --tiny, `lab` (if given) in the slow emulated lab, else `full`."""
        if self.tiny:
            return tiny
        return lab if prepare.IN_LAB and lab is not None else full

    def folder(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self.top))

    @contextmanager
    def scratch(self) -> Iterator[Path]:
        try:
            yield (folder := self.folder())
        finally:
            shutil.rmtree(folder)

    @property
    def _first_repository(self) -> Path:
        return self.top / "repository"

    @contextmanager
    def _daemon(
        self, settings: Mapping[str, object], environment: Mapping[str, str] | None = None
    ) -> Iterator[Daemon]:
        with self.scratch() as home:
            settings = {**self.settings, "machine.mem_size_mib": self.guest_mib, **settings}
            daemon = Daemon(home, settings, environment)
            if self._first_repository.exists():
                _link_repository(self._first_repository, daemon.repository)
            with _started(daemon):
                yield daemon

    def warm_up(self, settings: Mapping[str, object]) -> None:
        """Choose the VMM and boot the template `base`, so that later nodes need not.

        The daemon keeps running, as the shared node.
        """
        with self.shared_node(settings) as client:
            [about] = client.call("GET", "/nodes")
            self.vmm, self.base = about["vmm"], _base_memory_image(client.daemon)
            self.block_device = about["blockDevice"]
            self.settings["vmm"] = self.vmm.split()[0]
            _link_repository(client.daemon.repository, self._first_repository)

    @contextmanager
    def node(
        self, settings: Mapping[str, object] | None = None, environment: Mapping[str, str] | None = None
    ) -> Iterator[Client]:
        """A new daemon, for the length of the block."""
        self.stop_shared_node()
        with self._daemon(settings or {}, environment) as daemon:
            yield Client(daemon)

    @contextmanager
    def first_release(self, settings: Mapping[str, object], commit: str = FIRST_RELEASE) -> Iterator[Client]:
        """A daemon of the first release, or of another `commit`, from the git history, on the same VMM."""
        self.stop_shared_node()
        host = {key: self.settings[key] for key in ("vmm", "block.device", "firecracker.binary_path")}
        with self.scratch() as home, self.scratch() as source:
            daemon = Daemon(home, {**host, **settings})
            use_release(daemon, commit, source)
            with _started(daemon):
                yield Client(daemon)

    @contextmanager
    def shared_node(self, settings: Mapping[str, object]) -> Iterator[Client]:
        """Yield a client of a daemon that is emptied and kept, for the next block with the same settings."""
        if not self._shared or self._shared[0] != settings:
            self.stop_shared_node()
            self._shared = settings, self._shared_undo.enter_context(self._daemon(settings))
        daemon = self._shared[1]
        try:
            yield Client(daemon)
        except Exception:
            self._shared = None
            with self._shared_undo:  # passes the failure to `_daemon`, which prints the daemon's log
                raise
        daemon.remove_everything()
        daemon.api.delete("/pools")

    def stop_shared_node(self) -> None:
        self._shared = None
        self._shared_undo.close()


@contextmanager
def _started(daemon: Daemon) -> Iterator[None]:
    try:
        daemon.start()
        yield
        _kill_running(daemon)
    except Exception:
        print(daemon.log_path.read_text()[-3000:], file=sys.stderr)
        raise
    finally:
        if daemon.running:
            daemon.stop()


def _link_repository(source: Path, target: Path) -> None:
    unshared = shutil.ignore_patterns("pins", "sweeps", ".*")
    shutil.copytree(source, target, copy_function=os.link, ignore=unshared)


def _kill_running(daemon: Daemon) -> None:
    """Kill the running sandboxes, since the daemon would spend time pausing each as it stops."""
    for record in Client(daemon).call("GET", "/sandboxes"):
        daemon.api.delete(f"/sandboxes/{record['sandboxID']}")


def _set_up(vmm: str) -> Path:
    """Builds the guest kit, and returns where Firecracker is if this host has it."""
    config = load_config(
        {"AENV_DEPS_PATH": str(prepare.DEPS), "AENV_HOME_PATH": str(prepare.CACHE), "AENV_VMM": vmm}
    )
    chosen = "AENVD_TEST_FIRECRACKER" in os.environ
    if not prepare.IN_LAB:  # the lab's disk already has the guest kit
        set_up(evolve(config, vmm="qemu-tcg") if chosen else config)
    return prepare.FIRECRACKER / "firecracker" if chosen else firecracker_paths(config)[0]


def _default_settings() -> dict[str, object]:
    """aenvd's defaults for the settings that tests reduce.

    A benchmark must measure what users get.
    """
    defaults = Config()
    return {
        "orchestrator.runners": defaults.max_runners,
        "snapshot.check_layers": defaults.snapshot.check_layers,
        "pool.low_watermark": defaults.pool.low_watermark,
        "pool.high_watermark": defaults.pool.high_watermark,
        "pool.sandboxes.high_watermark": defaults.pool.sandboxes.high_watermark,
        # One round in the lab can outlast the usual time for which a pool remembers its demand.
        "pool.idle_secs": defaults.pool.idle_secs * (10 if prepare.IN_LAB else 1),
    }


@contextmanager
def open_bench(
    *,
    tiny: bool,
    vmm: str,
    block_device: str,
    guest_mib: int | None,
    first_node: Mapping[str, object],
    with_first_release: bool,
    other_commits: Sequence[str] = (),
) -> Iterator[Bench]:
    """Set up and yield a Bench.

    The warm-up daemon gets the settings in `first_node`, so that the first measure can reuse it.
    """
    firecracker = _set_up(vmm)
    if with_first_release:
        build_kits(prepare.DEPS)
    build_kits(prepare.DEPS, other_commits)
    prepare.isolate()
    linux.unshare(linux.CLONE_NEWNS)
    linux.mount("", Path("/"), flags=linux.MS_REC | linux.MS_SLAVE)
    settings = {"vmm": vmm, "block.device": block_device, "firecracker.binary_path": str(firecracker)}
    guest_mib = guest_mib or (256 if tiny or prepare.IN_LAB else 1024)
    # Work in the test cache, which is on a real disk as a daemon's home is. /tmp may be in memory.
    with tempfile.TemporaryDirectory(prefix="bench-", dir=prepare.CACHE) as top:
        bench = Bench(Path(top), tiny, _default_settings() | settings, guest_mib)
        try:
            bench.warm_up(first_node)
            yield bench
        finally:
            bench.stop_shared_node()


def _base_memory_image(daemon: Daemon) -> Snapshot:
    [path] = (daemon.repository / DERIVED).glob("??/[!.]*")
    return serialization.decode(Derived, path.read_bytes(), path.name).snapshot


def paused_snapshot(daemon: Daemon, box: Box) -> Snapshot:
    with closing(Database(daemon.records.parent)) as records:
        return next(record.snapshot for record in records.load() if record.id == box.id)
