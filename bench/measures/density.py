"""How many sandboxes fit: the host memory that they use, and what many of them cost the daemon."""

import os
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import httpx

from bench.harness.client import Box, Client, milliseconds
from bench.harness.environment import Bench
from bench.harness.host_memory import empty_page_cache, free_mib
from bench.harness.rows import Row
from bench.measures.sharing import TURN
from tests.support.daemon import KEY
from tests.support.many_paused import copy_paused


@contextmanager
def _restarted_cold(bench: Bench, client: Client) -> Iterator[tuple[Client, float]]:
    """Restart the daemon with an empty page cache. Yields a client, and the MiB free before the start."""
    client.daemon.stop()
    empty_page_cache(bench)
    free = free_mib()
    yield Client(client.daemon.start()), free


def _overcommit(bench: Bench, name: str, count: int, free_before: float, bound: float) -> Row:
    used = max(free_before - free_mib(), 1)
    return Row(f"Overcommit, {count} {name}", "MiB", [count * bench.guest_mib], [used], "at least", bound)


def idle(bench: Bench) -> Iterator[Row]:
    count, seconds = bench.scaled(100, 2), bench.scaled(30)
    with bench.node() as warm, _restarted_cold(bench, warm) as (client, free):
        for _ in range(count):
            client.create()
        client.settle()
        time.sleep(seconds)
        yield _overcommit(bench, "idle", count, free, 20)
        before = client.cpu_seconds()
        time.sleep(2 * seconds)
        used = (client.cpu_seconds() - before) / (2 * seconds)
        yield Row(f"Our processes' CPU, {count} idle", "% of a core", [100 * used], [100], "at most", 0.02)


def after_work(bench: Bench) -> Iterator[Row]:
    count, mib = bench.scaled(20), bench.scaled(300, 3)

    def work(box: Box) -> None:
        Client(client.daemon).sh(box, f"cat data/* > /dev/null && python3 -c 'b\"x\" * ({mib} << 20)'")

    with bench.node() as warm:
        script = (
            f"mkdir data; head -c 1M /dev/urandom > seed; for n in $(seq {mib}); do cp seed data/$n; done"
        )
        warm.sh(box := warm.create(), script)
        template = warm.snapshot(box, memory=False)
        warm.kill(box, warm.create(template))
        with _restarted_cold(bench, warm) as (client, free), ThreadPoolExecutor(os.cpu_count()) as threads:
            list(threads.map(work, [client.create(template) for _ in range(count)]))
            time.sleep(bench.scaled(120))
            yield _overcommit(bench, "two minutes after work", count, free, 12)


def after_turns(bench: Bench) -> Iterator[Row]:
    count, turns = bench.scaled(50), bench.scaled(10)
    with bench.node() as warm, _restarted_cold(bench, warm) as (client, free):
        boxes = [client.create() for _ in range(count)]
        for box in boxes * turns:
            client.run(box, *TURN)
            client.pause(box)
            client.resume(box)
        client.settle()
        yield _overcommit(bench, f"after {turns} turns", count, free, 12)


def paused_memory(bench: Bench) -> Iterator[Row]:
    """The daemon's memory per paused sandbox.

    Each sandbox is really paused, since copying a record would miss whatever a pause leaves in the daemon.
    """
    count = bench.scaled(300, 2)

    def pause_some(client: Client, number: int) -> float:
        for _ in range(number):
            client.sh(box := client.create(), "true")
            client.pause(box)
        client.call("DELETE", "/pools")
        client.settle()
        time.sleep(bench.scaled(25))  # until the daemon has trimmed its heap
        return client.daemon.memory_bytes("RssAnon") / 1024

    with bench.node() as client:
        before = pause_some(client, bench.scaled(100))  # warm-up, to fill the daemon's bounded caches
        each = (pause_some(client, count) - before) / count
        yield Row(f"The daemon's memory for each of {count} paused", "KiB", [each], [30], "at most", 1)


def _with_paused(client: Client, count: int) -> tuple[Client, Box]:
    """Give the node `count` paused sandboxes.

    All but one are copied records, which is all that a listing of sandboxes reads.
    """
    client.pause(box := client.create())
    copy_paused(client.daemon, count)
    return Client(client.daemon), box


def many_paused(bench: Bench) -> Iterator[Row]:
    count = bench.scaled(10_000, 200)
    with bench.node() as first, bench.node() as second:
        nodes = [_with_paused(first, count), _with_paused(second, 100)]
        for name, path in {"Get": "/sandboxes/{}", "A page of the list": "/v2/sandboxes"}.items():
            pairs = [
                [milliseconds(client.raw, "GET", path.format(box.id)) for client, box in nodes]
                for _ in range(bench.scaled(300, 3))
            ]
            yield Row(f"{name}, {count} paused", "ms", *zip(*pairs, strict=True), "at most", 1.5)
        yield from _console_lists(bench, count, [client.daemon.url for client, _ in nodes])


def _console_lists(bench: Bench, count: int, urls: list[str]) -> Iterator[Row]:
    """Time the console's list, and the pages that read every record: a search with no match, and Groups.

    The baseline for each is the plain list on the node with few sandboxes.
    """
    many, few = f"{urls[0]}/console", f"{urls[1]}/console/sandboxes"
    with httpx.Client() as browser:
        grant = browser.post(f"{urls[0]}/console/sign-in", data={"key": KEY}).raise_for_status()
        browser.headers["X-CSRF-Token"] = grant.json()["token"]

        def visit(url: str) -> float:
            return milliseconds(lambda: browser.get(url).raise_for_status())

        for name, page, bound in [
            ("list", "/sandboxes", 1.5),
            ("search with no match", "/sandboxes?search=absent", 3),
            ("Groups", "/groups?key=task", 10),
        ]:
            pairs = [(visit(many + page), visit(few)) for _ in range(bench.scaled(300, 3))]
            yield Row(
                f"The console's {name}, {count} paused", "ms", *zip(*pairs, strict=True), "at most", bound
            )
