"""fio on an exported stack, against qemu-storage-daemon's FUSE export of the same chain as qcow2."""

import json
import random
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import trio

from aenvd.config import load_config
from aenvd.files import MIB
from aenvd.sandbox.host import uses_ublk
from aenvd.sandbox.kit import Kit
from aenvd.snap import ublk
from aenvd.snap.layer import writing_layer
from aenvd.snap.manifest import Blob
from aenvd.snap.sources import Location
from aenvd.snap.workers import Workers
from aenvd.tasks import background, in_thread
from bench.rows import Row
from bench.setting import Bench
from tests.support.daemon import eventually
from tests.support.prepare import DEPS

_DEPTH, _CLUSTER = 8, 64 << 10
_JOBS = {
    "4 KiB random read": ("randread", "4k", "IOPS"),
    "sequential read": ("read", "1m", "MiB/s"),
    "4 KiB random write": ("randwrite", "4k", "IOPS"),
}


def _make_chains(folder: Path, size: int) -> None:
    """The lowest layer is full. Each of the others covers a random eighth of the clusters."""
    clusters, chance = range(0, size, _CLUSTER), random.Random(1)
    for depth in range(_DEPTH + 1):
        backing = ["-b", f"{depth - 1}.qcow2", "-F", "qcow2"] if depth else []
        subprocess.run(
            ["qemu-img", "create", "-qf", "qcow2", *backing, folder / f"{depth}.qcow2", str(size)], check=True
        )
        if depth == _DEPTH:
            break  # the writable one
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


def _fio(path: Path, job: tuple[str, str, str], milliseconds: int) -> float:
    pattern, block, unit = job
    options = f"--name=job --rw={pattern} --bs={block} --direct=1 --time_based --runtime={milliseconds}ms"
    output = subprocess.check_output(["fio", *options.split(), f"--filename={path}", "--output-format=json"])
    result = json.loads(output)["jobs"][0]["write" if "write" in pattern else "read"]
    return float(result["iops"] if unit == "IOPS" else result["bw_bytes"] / MIB)


def _compare(bench: Bench, kind: str, ours: Path, theirs: Path) -> list[Row]:
    subprocess.run(["cmp", ours, theirs], check=True)  # which also brings both into the page cache
    rows = []
    for name, job in _JOBS.items():
        pairs = [
            [_fio(path, job, bench.scaled(2000, 50)) for path in (ours, theirs)]
            for _ in range(bench.scaled(5))
        ]
        rows.append(Row(f"Disk ({kind}), {name}", job[2], *zip(*pairs, strict=True), "at least", 1.5))
    return rows


async def _export_and_compare(bench: Bench, folder: Path, theirs: Path) -> list[Row]:
    config, kit = load_config({"AENV_HOME_PATH": str(folder)}), Kit.find(DEPS)
    layers = [Location(Blob(str(depth), 0), folder / f"{depth}.layer") for depth in range(_DEPTH)]
    device = ublk.add_device(0) if uses_ublk(config) else None
    try:
        async with background() as tasks, Workers(tasks, folder, kit.block_library, config).lease() as worker:
            node = await worker.call(
                "open", key="", layers=layers, size=0, writable=folder / "top", owner=0, device=device
            )
            kind, ours = (
                ("FUSE", worker.folder / str(node)) if device is None else ("ublk", ublk.block_path(device))
            )
            rows = await in_thread(_compare, bench, kind, ours, theirs)
            await worker.call("close", key="")
    finally:
        if device is not None:
            ublk.delete_device(device)
    return rows


def disks(bench: Bench) -> Iterator[Row]:
    with bench.scratch() as folder:
        _make_chains(folder, size := bench.scaled(512, 8) * MIB)
        with _qemu_export(folder, size) as theirs:
            yield from trio.run(_export_and_compare, bench, folder, theirs)
