"""Creates, resumes, forks and a trivial command, each against the floor (see floor.py)."""

import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

from bench.harness.client import Box, Client, milliseconds
from bench.harness.environment import Bench, paused_snapshot
from bench.harness.floor import Floor, WaitingVmm
from bench.harness.phases import Profile
from bench.harness.rows import Row
from tests.support.daemon import NO_SPARE_SANDBOXES


def _time_floor(floor: Floor) -> float:
    with floor.waiting() as [waiting]:
        taken = milliseconds(waiting.start)
        if taken > 1000 and waiting.packets_resent():  # TCP resends a first packet after a second
            print(f"A floor took {taken:.0f} ms, and may have lost a packet.", file=sys.stderr)
        return taken


def _time_floors(floor: Floor, count: int) -> float:
    with floor.waiting(count) as launched, ThreadPoolExecutor(count) as threads:
        # Each thread waits for the others, so all of them exist before the clock starts.
        list(threads.map(Barrier.wait, [Barrier(count)] * count))
        return milliseconds(lambda: list(threads.map(WaitingVmm.start, launched)))


def _create_row(client: Client, floor: Floor, rounds: int, *, pooled: bool) -> Row:
    for _ in range(2):  # warm-up: pools size themselves by recent demand
        client.kill(client.create())
    profile, ours, floors, made = Profile(client), [], [], []
    hits, expected = client.pool_hits(), rounds if pooled else 0
    for _ in range(rounds):
        client.settle()
        floors.append(_time_floor(floor))
        ours.append(profile.time_at_rest(lambda: made.append(client.create())))
        client.kill(made.pop())
    if (hits := client.pool_hits() - hits) != expected:
        raise RuntimeError(f"{hits:g} of {rounds} creates were pool hits, not {expected}")
    name, bound = ("Create, pool hit", 0.15) if pooled else ("Create, pool miss", 1.15)
    return Row(name, "ms", ours, floors, "at most", bound, profile.lines())


def creates(bench: Bench) -> Iterator[Row]:
    rounds = bench.scaled(20, lab=7)
    with bench.scratch() as folder:
        with bench.shared_node({}) as client:
            _time_floor(floor := Floor(client.daemon, bench.base, folder))  # to warm its files
            yield _create_row(client, floor, rounds, pooled=True)
        with bench.shared_node(NO_SPARE_SANDBOXES) as client:
            yield _create_row(client, floor, rounds, pooled=False)


def _resume_row(client: Client, floor: Floor, box: Box, rounds: int) -> Row:
    profile, ours, floors = Profile(client), [], []
    for _ in range(rounds):
        client.settle()
        floors.append(_time_floor(floor))
        ours.append(profile.time_at_rest(client.resume, box))
        client.pause(box)
    return Row("Resume", "ms", ours, floors, "at most", 1.15, profile.lines())


def _fork_row(client: Client, floor: Floor, box: Box, count: int, rounds: int) -> Row:
    client.kill(*client.fork(box, count))  # warm-up: pools size themselves by recent demand
    profile, ours, floors, children = Profile(client), [], [], []
    for _ in range(rounds):
        client.settle()
        floors.append(_time_floors(floor, count))
        ours.append(profile.time_at_rest(lambda: children.append(client.fork(box, count))))
        client.kill(*children.pop())
    return Row(f"Fork to {count}, until all answer", "ms", ours, floors, "at most", 1.2, profile.lines())


def resumes(bench: Bench) -> Iterator[Row]:
    with bench.shared_node(NO_SPARE_SANDBOXES) as client, bench.scratch() as folder:
        client.sh(box := client.create(), "date > note")
        client.pause(box)
        floor = Floor(client.daemon, paused_snapshot(client.daemon, box), folder)
        _time_floor(floor)  # to warm its files
        yield _resume_row(client, floor, box, bench.scaled(20, lab=7))
        client.resume(box)
        yield _fork_row(client, floor, box, bench.scaled(16, 2, lab=8), bench.scaled(5, lab=3))


def commands(bench: Bench) -> Iterator[Row]:
    with (
        bench.shared_node(NO_SPARE_SANDBOXES) as client,
        bench.scratch() as folder,
        Floor(client.daemon, bench.base, folder).waiting() as [waiting],
    ):
        agent, box = waiting.start(), client.create()
        client.settle()
        warm_up = bench.scaled(30)
        pairs = [
            (milliseconds(client.run, box, "/bin/true"), milliseconds(agent.run, "/bin/true"))
            for _ in range(warm_up + bench.scaled(1000))
        ]
        yield Row("A trivial command", "ms", *zip(*pairs[warm_up:], strict=True), "more", 3)
