"""Creates, resumes, forks and a trivial command, against the floor."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

from bench.client import Client, milliseconds
from bench.floor import Floor
from bench.rows import Row
from bench.setting import NO_SPARE_SANDBOXES, Bench, base_variant, paused_snapshot

_HITS = 'aenvd_pool_takes_total{outcome="hit",pool="sandboxes"}'


def time_floor(floor: Floor, count: int = 1) -> float:
    with floor.namespaces(count) as namespaces, ExitStack() as undo, ThreadPoolExecutor(count) as threads:
        stacks = [undo.enter_context(ExitStack()) for _ in namespaces]
        return milliseconds(lambda: list(threads.map(floor.start, namespaces, stacks)))


def _time_creates(client: Client, floor: Floor, rounds: int) -> tuple[list[float], list[float]]:
    for _ in range(2):  # which shows the pools the demand
        client.kill(client.create())
    ours, floors, made = [], [], []
    hits = client.counter(_HITS)
    for _ in range(rounds):
        client.settle()
        floors.append(time_floor(floor))
        client.settle()
        ours.append(milliseconds(lambda: made.append(client.create())))
        client.kill(made.pop())
    expected = 0 if NO_SPARE_SANDBOXES.items() <= client.daemon.settings.items() else rounds
    if (hits := client.counter(_HITS) - hits) != expected:
        raise RuntimeError(f"{hits:g} of {rounds} creates were pool hits, not {expected}")
    return ours, floors


def creates(bench: Bench) -> Iterator[Row]:
    for name, settings, bound in (("pool hit", {}, 0.15), ("pool miss", NO_SPARE_SANDBOXES, 1.15)):
        with bench.node(settings) as client:
            floor = Floor(client.daemon, base_variant(client.daemon), bench.folder())
            yield Row(
                f"Create, {name}", "ms", *_time_creates(client, floor, bench.scaled(20)), "at most", bound
            )


def resumes(bench: Bench) -> Iterator[Row]:
    with bench.node(NO_SPARE_SANDBOXES) as client:
        client.sh(box := client.create(), "date > note")
        client.pause(box)
        floor = Floor(client.daemon, paused_snapshot(client.daemon, box), bench.folder())
        ours, floors = [], []
        for _ in range(bench.scaled(20)):
            client.settle()
            floors.append(time_floor(floor))
            ours.append(milliseconds(client.resume, box))
            client.pause(box)
        yield Row("Resume", "ms", ours, floors, "at most", 1.15)

        count, ours, floors, children = bench.scaled(16, 2), [], [], []
        client.resume(box)
        client.kill(*client.fork(box, count))
        for _ in range(bench.scaled(5)):
            client.settle()
            floors.append(time_floor(floor, count))
            client.settle()
            ours.append(milliseconds(lambda: children.append(client.fork(box, count))))
            client.kill(*children.pop())
        yield Row(f"Fork to {count}, until all answer", "ms", ours, floors, "at most", 1.2)


def commands(bench: Bench) -> Iterator[Row]:
    with bench.node(NO_SPARE_SANDBOXES) as client, ExitStack() as undo:
        floor, box = Floor(client.daemon, base_variant(client.daemon), bench.folder()), client.create()
        _, agent = floor.start(*undo.enter_context(floor.namespaces()), undo)
        client.settle()
        warm_up = bench.scaled(30)
        pairs = [
            (milliseconds(client.run, box, "/bin/true"), milliseconds(agent.run, "/bin/true"))
            for _ in range(warm_up + bench.scaled(1000))
        ]
        yield Row("A trivial command", "ms", *zip(*pairs[warm_up:], strict=True), "more", 3)
