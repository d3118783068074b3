"""fio on an exported stack, against the same content as a qcow2 chain and as a loop device on a flat file."""

import json
import os
import random
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import trio

from aenvd._util.files import MIB, opened
from aenvd._util.tasks import background, in_thread
from aenvd.config.load import load_config
from aenvd.host.guest_kit import GuestKit
from aenvd.snap.block import ublk
from aenvd.snap.block.worker_pool import WorkerPool
from aenvd.snap.format.layer import writing_layer
from aenvd.snap.format.manifest import Blob
from aenvd.snap.remote.sources import Location
from bench.harness.environment import Bench
from bench.harness.rows import Row
from tests.support.daemon import eventually
from tests.support.prepare import DEPS

_DEPTH, _CLUSTER = 8, 64 << 10


class Job(NamedTuple):
    pattern: str
    block: str
    depth: int
    unit: str


# The reads come first: after the writes, reads would hit the writable layer and not the layers below it.
_JOBS = {
    "4 KiB random read, depth 1": Job("randread", "4k", 1, "IOPS"),
    "4 KiB random read, depth 32": Job("randread", "4k", 32, "IOPS"),
    "sequential read": Job("read", "1m", 1, "MiB/s"),
    "4 KiB random write, depth 1": Job("randwrite", "4k", 1, "IOPS"),
    "4 KiB random write, depth 32": Job("randwrite", "4k", 32, "IOPS"),
}


def _make_chains(folder: Path, size: int) -> None:
    """Write the same content as a qcow2 chain and as a stack of layers.

    The lowest layer is full. Each of the others covers a random eighth of the clusters.
    """
    clusters, chance = range(0, size, _CLUSTER), random.Random(1)
    for depth in range(_DEPTH + 1):
        backing = ["-b", f"{depth - 1}.qcow2", "-F", "qcow2"] if depth else []
        subprocess.run(
            ["qemu-img", "create", "-qf", "qcow2", *backing, folder / f"{depth}.qcow2", str(size)], check=True
        )
        if depth == _DEPTH:
            break  # the top qcow2 file is the writable layer, and starts empty
        offsets = sorted(chance.sample(clusters, len(clusters) // 8)) if depth else clusters
        writes = "".join(f"write -q -P {depth + 1} {offset} {_CLUSTER}\n" for offset in offsets)
        command = ["qemu-io", "--cache=unsafe", folder / f"{depth}.qcow2"]
        subprocess.run(command, input=writes, text=True, check=True, stdout=subprocess.DEVNULL)
        with writing_layer(folder / f"{depth}.layer", size) as layer:
            for offset in offsets:
                layer.add(offset, bytes([depth + 1]) * _CLUSTER)


@contextmanager
def _qemu_export(folder: Path, size: int) -> Iterator[Path]:
    (target := folder / "export").touch()
    drive = f"driver=qcow2,node-name=disk,file.driver=file,file.filename={folder}/{_DEPTH}.qcow2"
    export = f"type=fuse,id=export,node-name=disk,mountpoint={target},writable=on"
    with subprocess.Popen(["qemu-storage-daemon", "--blockdev", drive, "--export", export]) as process:
        try:
            eventually(lambda: target.stat().st_size == size)
            yield target
        finally:
            process.terminate()


@contextmanager
def _loop_device(folder: Path) -> Iterator[Path]:
    """A loop device on a flat copy. Like the other two exports, it reads through its file's page cache."""
    subprocess.run(["qemu-img", "convert", "-Oraw", folder / f"{_DEPTH}.qcow2", folder / "flat"], check=True)
    device = subprocess.check_output(["losetup", "--find", "--show", folder / "flat"], text=True).strip()
    with opened(Path(device)):
        # The detach takes effect at the last close, so the device is freed even if the benchmark is killed.
        subprocess.run(["losetup", "--detach", device], check=True)
        yield Path(device)


def _fio(paths: Sequence[Path], job: Job, rounds: int, milliseconds: int) -> list[list[float]]:
    """Return each path's results.

    The paths alternate within one run of fio, which is slow to start in the lab.
    """
    command = ["fio", "--output-format=json", "--thread", "--ioengine=libaio", "--direct=1", "--time_based"]
    command += [f"--rw={job.pattern}", f"--bs={job.block}", f"--iodepth={job.depth}"]
    command += [f"--runtime={milliseconds}ms"]
    for path in [*paths] * rounds:
        command += ["--name=turn", "--stonewall", f"--filename={path}"]
    turns = json.loads(subprocess.check_output(command))["jobs"]
    results = [turn["write" if "write" in job.pattern else "read"] for turn in turns]
    figures = [each["iops"] if job.unit == "IOPS" else each["bw_bytes"] / MIB for each in results]
    return [figures[first :: len(paths)] for first in range(len(paths))]


def _compare(bench: Bench, kind: str, ours: Path, qcow2: Path, loop: Path) -> list[Row]:
    for theirs in (qcow2, loop):
        subprocess.run(["cmp", ours, theirs], check=True)  # this also warms the page cache
    os.sync()
    rows, qcow2_bound = [], 2 if kind == "ublk" else 1.5
    rounds, milliseconds = bench.scaled(5, lab=3), bench.scaled(2000, 30, lab=1000)
    for name, job in _JOBS.items():
        mine, of_qcow2, of_loop = _fio([ours, qcow2, loop], job, rounds, milliseconds)
        title = f"Disk ({kind}), {name}, against"
        rows.append(Row(f"{title} qcow2", job.unit, mine, of_qcow2, "at least", qcow2_bound))
        rows.append(Row(f"{title} a loop device", job.unit, mine, of_loop, "at least", 0.6))
    return rows


async def _export_and_compare(bench: Bench, folder: Path, size: int, *theirs: Path) -> list[Row]:
    config, kit = load_config({"AENV_HOME_PATH": str(folder)}), GuestKit.find(DEPS)
    layers = [Location(Blob(str(depth), 0), folder / f"{depth}.layer") for depth in range(_DEPTH)]
    driver = ublk.Driver(kit.block_library)
    device = driver.add(0) if bench.block_device == "ublk" else None
    try:
        async with (
            background() as tasks,
            WorkerPool(tasks, folder, kit.block_library, config).claim() as worker,
        ):
            if device is not None:
                await worker.call("start_device", device=device, size=size)
                await in_thread(ublk.bypass_scheduler, device)  # as a node's pool of devices does
            node = await worker.call(
                "open", key="", layers=layers, size=0, writable=folder / "top", owner=0, device=device
            )
            kind, ours = (
                ("FUSE", worker.folder / str(node)) if device is None else ("ublk", ublk.block_path(device))
            )
            rows = await in_thread(_compare, bench, kind, ours, *theirs)
            await worker.call("close", key="")
    finally:
        if device is not None:
            driver.delete(device)
    return rows


def disks(bench: Bench) -> Iterator[Row]:
    with bench.scratch() as folder:
        _make_chains(folder, size := bench.scaled(512, 8, lab=64) * MIB)
        with _loop_device(folder) as loop, _qemu_export(folder, size) as qcow2:
            yield from trio.run(_export_and_compare, bench, folder, size, qcow2, loop)
