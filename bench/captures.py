"""Pauses and snapshots: against a full snapshot, after heavy writes, and deep in a chain."""

import os
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial

from bench.client import Box, Client, milliseconds
from bench.floor import Floor
from bench.rows import Row
from bench.setting import NO_SPARE_SANDBOXES, Bench, base_variant

_CHANGE_MEMORY = "head -c 16M /dev/urandom > /dev/shm/changed"


def pauses(bench: Bench) -> Iterator[Row]:
    with bench.node(NO_SPARE_SANDBOXES) as client:
        ours, full = [], []
        for _ in range(bench.scaled(10)):
            client.sh(box := client.create(), _CHANGE_MEMORY)
            client.settle()
            ours.append(milliseconds(client.pause, box))
            client.kill(box)
            # Afresh each time, as QEMU's balloon may punch holes in an unprotected image.
            with bench.scratch() as folder, ExitStack() as undo:
                floor = Floor(client.daemon, base_variant(client.daemon), folder)
                vmm, agent = floor.start(*undo.enter_context(floor.namespaces()), undo)
                agent.run("/bin/sh", "-c", _CHANGE_MEMORY)
                full.append(milliseconds(vmm.save_everything, folder / "saved"))
        yield Row("Pause, 16 MiB changed", "ms", ours, full, "at most", 0.1)


def _after_writing(client: Client, mib: int) -> Box:
    client.sh(box := client.create(), f"dd if=/dev/zero of=large bs=1M count={mib} oflag=direct status=none")
    client.settle()
    return box


def after_writes(bench: Bench) -> Iterator[Row]:
    mib = bench.scaled(1024, 8)
    stalls: dict[int, list[float]] = {mib: [], 0: []}
    paused: dict[int, list[float]] = {mib: [], 0: []}
    with bench.node(NO_SPARE_SANDBOXES) as client:
        for written in [mib, 0] * bench.scaled(7):
            box = _after_writing(client, written)
            stalls[written].append(client.stall(box, partial(client.snapshot, box, name="written")))
            client.kill(box)
            client.call("DELETE", "/templates/written")
            os.sync()
            paused[written].append(milliseconds(client.pause, box := _after_writing(client, written)))
            client.kill(box)
            os.sync()
    yield Row(f"Stall in a snapshot, after {mib} MiB of writes", "ms", *stalls.values(), "at most", 1.3)
    yield Row(f"Pause, after {mib} MiB of writes", "ms", *paused.values(), "at most", 1.3)


def _step(client: Client, box: Box) -> None:
    client.sh(box, "date >> history; sync")


def _time_next_snapshot(client: Client, box: Box) -> tuple[float, float]:
    """The guest's stall, and the time to start another sandbox from it."""
    _step(client, box)
    client.settle()
    made: list = []
    stall = client.stall(box, lambda: made.append(client.snapshot(box)))
    client.settle()
    restore = milliseconds(lambda: made.append(client.create(made[0])))
    client.kill(made[1])
    return stall, restore


def chains(bench: Bench) -> Iterator[Row]:
    depth, deep, shallow = bench.scaled(200, 3), [], []
    with bench.node(NO_SPARE_SANDBOXES) as client:
        long_lived = client.create()
        for _ in range(depth - 1):
            _step(client, long_lived)
            client.snapshot(long_lived)
        for _ in range(bench.scaled(11)):
            deep.append(_time_next_snapshot(client, long_lived))
            _step(client, box := client.create())
            client.snapshot(box)
            shallow.append(_time_next_snapshot(client, box))
            client.kill(box)
    for at, name in enumerate(("Stall", "Restore")):
        sides = ([each[at] for each in side] for side in (deep, shallow))
        yield Row(f"{name}, from snapshot {depth} of a chain", "ms", *sides, "at most", 1.5)
