"""Pauses and snapshots: against a full snapshot, after heavy writes, and deep in a chain."""

import os
from collections.abc import Iterator
from functools import partial

from aenvd._util.files import MIB
from bench.harness.client import Box, Client, milliseconds
from bench.harness.environment import Bench
from bench.harness.floor import Floor
from bench.harness.phases import Profile
from bench.harness.rows import Row
from tests.support.daemon import NO_SPARE_SANDBOXES

CHANGE_MEMORY = "head -c 16M /dev/urandom > /dev/shm/changed"


def _time_full_snapshot(floor: Floor) -> float:
    floor.renew_memory()
    # Read the memory image first. A full snapshot reads every hole in it, and would otherwise spend most of
    # its time, which varies severalfold, waiting for the kernel to fill the page cache with zeros.
    with (floor.folder / "memory").open("rb") as image:
        while image.read(MIB):
            pass
    os.sync()
    with floor.waiting() as [waiting]:
        waiting.start().run("/bin/sh", "-c", CHANGE_MEMORY)
        taken = milliseconds(waiting.vmm.save_everything, floor.folder / "saved")
    (floor.folder / "saved").unlink()
    return taken


def pauses(bench: Bench) -> Iterator[Row]:
    with bench.shared_node(NO_SPARE_SANDBOXES) as client, bench.scratch() as folder:
        floor, profile, ours, full = Floor(client.daemon, bench.base, folder), Profile(client), [], []
        for _ in range(bench.scaled(15, lab=5)):
            client.sh(box := client.create(), CHANGE_MEMORY)
            ours.append(profile.time_at_rest(client.pause, box))
            client.kill(box)
            client.settle()
            full.append(_time_full_snapshot(floor))
        yield Row("Pause, 16 MiB changed", "ms", ours, full, "at most", 0.1, profile.lines())


def _after_writing(client: Client, mib: int) -> Box:
    client.sh(box := client.create(), f"dd if=/dev/zero of=large bs=1M count={mib} oflag=direct status=none")
    client.settle()
    return box


def _stall_row(client: Client, mib: int, rounds: int) -> Row:
    stalls: dict[int, list[float]] = {mib: [], 0: []}
    profiles = {written: Profile(client) for written in stalls}
    for written in [mib, 0] * rounds:
        box = _after_writing(client, written)
        with profiles[written].recording():
            stalls[written].append(client.stall(box, partial(client.snapshot, box, name="written")))
        client.kill(box)
        client.call("DELETE", "/templates/written")
        os.sync()
    notes = [f"after {written} MiB, {line}" for written, each in profiles.items() for line in each.lines()]
    return Row(
        f"Stall in a snapshot, after {mib} MiB of writes", "ms", *stalls.values(), "at most", 1.3, notes
    )


def stalls(bench: Bench) -> Iterator[Row]:
    with bench.shared_node(NO_SPARE_SANDBOXES) as client:
        yield _stall_row(client, bench.scaled(256, 4), bench.scaled(7, lab=3))


def after_writes(bench: Bench) -> Iterator[Row]:
    mib, rounds = bench.scaled(1024, 8), bench.scaled(7, lab=3)
    paused: dict[int, list[float]] = {mib: [], 0: []}
    with bench.shared_node(NO_SPARE_SANDBOXES) as client:
        yield _stall_row(client, mib, rounds)
        for written in [mib, 0] * rounds:
            paused[written].append(milliseconds(client.pause, box := _after_writing(client, written)))
            client.kill(box)
            os.sync()
    yield Row(f"Pause, after {mib} MiB of writes", "ms", *paused.values(), "at most", 1.3)


def _step(client: Client, box: Box) -> None:
    client.sh(box, "date >> history; sync")


def _time_next_snapshot(client: Client, box: Box) -> tuple[float, float]:
    """Take a snapshot. Returns the guest's stall, and the time to create a sandbox from the snapshot."""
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
