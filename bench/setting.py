"""What every benchmark stands in: a scratch folder, no route out, and real daemons."""

import os
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path
from statistics import median

from attrs import define, evolve

from aenvd import formats, linux
from aenvd.config import load_config
from aenvd.image.kit import set_up
from aenvd.sandbox.records import Records
from aenvd.sandbox.vmm_choice import firecracker_paths
from aenvd.snap.catalog import DERIVED, Derived
from aenvd.snap.manifest import Snapshot
from bench.client import Box, Client
from tests.support import prepare
from tests.support.daemon import KEY, Daemon

NO_SPARE_SANDBOXES = {"pool.sandboxes.high_watermark": 0}


@contextmanager
def workplace() -> Iterator[Callable[[], Path]]:
    """Yields a maker of empty folders."""
    prepare.everything()
    prepare.isolate()
    with tempfile.TemporaryDirectory(prefix="aenvd-bench-") as top:
        yield lambda: Path(tempfile.mkdtemp(dir=top))


@contextmanager
def node(home: Path, settings: Mapping[str, object] | None = None) -> Iterator[Daemon]:
    """The SDK points at it."""
    daemon = Daemon(home, settings)
    try:
        daemon.start()
        os.environ.update(E2B_API_URL=daemon.url, E2B_SANDBOX_URL=daemon.url, E2B_API_KEY=KEY)
        yield daemon
    finally:
        if daemon.running:
            daemon.stop()


def seconds(action: Callable[[], object], times: int = 1) -> float:
    """The median."""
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
    vmm: str = ""
    _first_home: Path | None = None

    def scaled(self, full: int, tiny: int = 1) -> int:
        return tiny if self.tiny else full

    def folder(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self.top))

    @contextmanager
    def scratch(self) -> Iterator[Path]:
        try:
            yield (folder := self.folder())
        finally:
            shutil.rmtree(folder)

    def _daemon(self, home: Path, settings: Mapping[str, object]) -> Daemon:
        return Daemon(home, {**self.settings, "machine.mem_size_mib": self.guest_mib, **settings})

    def warm_up(self) -> None:
        """Chooses the VMM and boots `base`, once for every node."""
        daemon = self._daemon(self.folder(), {}).start()
        self.vmm = Client(daemon).call("GET", "/nodes")[0]["vmm"]
        self.settings["vmm"], self._first_home = self.vmm.split()[0], daemon.home
        daemon.stop()

    @contextmanager
    def node(self, settings: Mapping[str, object] | None = None) -> Iterator[Client]:
        assert self._first_home
        with self.scratch() as home:
            daemon, unshared = (
                self._daemon(home, settings or {}),
                shutil.ignore_patterns("pins", "sweeps", ".*"),
            )
            shutil.copytree(
                self._first_home / daemon.repository.name,
                daemon.repository,
                copy_function=os.link,
                ignore=unshared,
            )
            try:
                yield Client(daemon.start())
                for record in Client(daemon).call("GET", "/sandboxes"):
                    daemon.api.delete(f"/sandboxes/{record['sandboxID']}")
            finally:
                if daemon.running:
                    daemon.stop()


@contextmanager
def open_bench(*, tiny: bool) -> Iterator[Bench]:
    vmm = os.environ.get("AENV_VMM", "auto")
    config = load_config(
        {"AENV_DEPS_PATH": str(prepare.DEPS), "AENV_HOME_PATH": str(prepare.CACHE), "AENV_VMM": vmm}
    )
    chosen = "AENVD_TEST_FIRECRACKER" in os.environ
    set_up(evolve(config, vmm="qemu-tcg") if chosen else config)
    firecracker = prepare.FIRECRACKER / "firecracker" if chosen else firecracker_paths(config)[0]
    prepare.isolate()
    linux.unshare(linux.CLONE_NEWNS)
    linux.mount("", Path("/"), flags=linux.MS_REC | linux.MS_SLAVE)
    settings = {"vmm": vmm, "block.device": "auto", "firecracker.binary_path": str(firecracker)}
    # On the disk that the daemon would use: /tmp may be in memory.
    with tempfile.TemporaryDirectory(prefix="bench-", dir=prepare.CACHE) as top:
        bench = Bench(Path(top), tiny, dict(settings), 256 if tiny else 1024)
        bench.warm_up()
        yield bench


def base_variant(daemon: Daemon) -> Snapshot:
    [path] = (path for path in (daemon.repository / DERIVED).rglob("[!.]*") if path.is_file())
    return formats.decode(Derived, path.read_bytes(), path.name).snapshot


def paused_snapshot(daemon: Daemon, box: Box) -> Snapshot:
    with closing(Records(daemon.records.parent)) as records:
        return next(record.snapshot for record in records.load() if record.id == box.id)
