"""Absolute times of the main operations, and the memory of an idle sandbox, with no baselines."""

import time
from collections.abc import Callable, Iterator
from statistics import median

from attrs import frozen

from bench.harness.client import Client, milliseconds
from bench.harness.environment import Bench
from bench.harness.host_memory import cold_usage, usage_at_rest
from bench.harness.rows import Samples, figure, markdown, p99
from bench.measures.captures import CHANGE_MEMORY
from tests.support.daemon import NO_SPARE_SANDBOXES

_MAX_ROUNDS, _MIN_ROUNDS = 50, 3


@frozen
class Figure:
    name: str
    unit: str
    samples: Samples

    def as_json(self) -> dict[str, object]:
        figures = {"median": median(self.samples), "p99": p99(self.samples), "samples": len(self.samples)}
        return {"name": self.name, "unit": self.unit, **figures}

    def cells(self) -> list[str]:
        count = len(self.samples)
        slowest = figure(p99(self.samples)) if count > 1 else ""
        return [self.name, self.unit, figure(median(self.samples)), slowest, str(count)]


def table(figures: list[Figure]) -> str:
    return markdown(["Measure", "Unit", "Median", "p99", "n"], (each.cells() for each in figures))


def _rounds(bench: Bench, seconds: float) -> Iterator[int]:
    """Yield as many rounds as fit in `seconds`, so that a slow host takes little longer than a fast one."""
    give_up = time.monotonic() + seconds
    for number in range(bench.scaled(_MAX_ROUNDS)):
        if number >= _MIN_ROUNDS and time.monotonic() > give_up:
            return
        yield number


def _time_at_rest(client: Client, action: Callable[..., object], *arguments: object) -> float:
    client.settle()
    return milliseconds(action, *arguments)


def _creates(bench: Bench, client: Client, *, pooled: bool) -> Figure:
    for _ in range(2):  # warm-up: pools size themselves by recent demand
        client.kill(client.create())
    times, made, hits = [], [], client.pool_hits()
    for _ in _rounds(bench, 15):
        times.append(_time_at_rest(client, lambda: made.append(client.create())))
        client.kill(made.pop())
    if (hits := client.pool_hits() - hits) != (len(times) if pooled else 0):
        raise RuntimeError(f"{hits:g} of {len(times)} creates were pool hits")
    return Figure("Create, pool hit" if pooled else "Create, pool miss", "ms", times)


def _pauses_and_resumes(bench: Bench, client: Client) -> Iterator[Figure]:
    pauses, resumes = [], []
    for _ in _rounds(bench, 25):
        client.sh(box := client.create(), CHANGE_MEMORY)
        pauses.append(_time_at_rest(client, client.pause, box))
        resumes.append(_time_at_rest(client, client.resume, box))
        client.kill(box)
    yield Figure("Resume", "ms", resumes)
    yield Figure("Pause, 16 MiB changed", "ms", pauses)


def _snapshots(bench: Bench, client: Client) -> Figure:
    times = []
    for _ in _rounds(bench, 15):
        client.sh(box := client.create(), CHANGE_MEMORY)
        times.append(_time_at_rest(client, client.snapshot, box))
        client.kill(box)
    return Figure("Snapshot, 16 MiB changed, until stored", "ms", times)


def _forks(bench: Bench, client: Client, count: int) -> Figure:
    box, times, children = client.create(), [], []
    client.kill(*client.fork(box, count))  # warm-up: pools size themselves by recent demand
    for _ in _rounds(bench, 10):
        times.append(_time_at_rest(client, lambda: children.extend(client.fork(box, count))))
        client.kill(*children)
        children.clear()
    client.kill(box)
    return Figure(f"Fork to {count}, until all answer", "ms", times)


def _idle_memory(bench: Bench, client: Client) -> Iterator[Figure]:
    """Memory per idle sandbox. The page cache starts empty, so the template's pages are counted too."""
    count = bench.scaled(20)
    before = cold_usage(bench, client)
    for _ in range(count):
        client.create()
    time.sleep(bench.scaled(5, 0))
    used = usage_at_rest(client) - before
    yield Figure(f"Host memory for each of {count} idle sandboxes", "MiB", [used.total / count])
    yield Figure("The same, less page cache", "MiB", [(used.total - used.page_cache) / count])


def measure(bench: Bench) -> Iterator[Figure]:
    with bench.shared_node({}) as client:
        yield _creates(bench, client, pooled=True)
    with bench.shared_node(NO_SPARE_SANDBOXES) as client:
        yield _creates(bench, client, pooled=False)
        yield from _pauses_and_resumes(bench, client)
        yield _snapshots(bench, client)
        yield _forks(bench, client, 1)
        yield _forks(bench, client, bench.scaled(8, 2))
    with bench.shared_node(NO_SPARE_SANDBOXES) as client:
        yield from _idle_memory(bench, client)
