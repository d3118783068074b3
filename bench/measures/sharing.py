"""Whether sandboxes share what they have in common: their template's memory, and their image's blocks."""

import time
from collections import deque
from collections.abc import Callable, Iterator

from bench.harness.client import Box, Client, milliseconds
from bench.harness.environment import Bench
from bench.harness.host_memory import Usage, cold_usage, usage_at_rest
from bench.harness.rows import Row
from tests.support.daemon import NO_SPARE_SANDBOXES

TURN = ("/bin/bash", "-l", "-c", "date >> turns; ls /usr/bin | wc -l")


def _used_after_turns(bench: Bench, count: int, turns: int, between: Callable[[Client, Box], None]) -> Usage:
    with bench.shared_node(NO_SPARE_SANDBOXES) as client:
        # Warm up, so that what a daemon loads for its first sandbox is not charged to the side measured
        # first.
        client.sh(box := client.create(), ":")
        client.pause(box)
        client.kill(box)
        before = cold_usage(bench, client)
        for box in [client.create() for _ in range(count)] * turns:
            client.run(box, *TURN)
            between(client, box)
        return usage_at_rest(client) - before


def shared_memory(bench: Bench) -> Iterator[Row]:
    count, turns = bench.scaled(8), bench.scaled(5)
    waits: deque[float] = deque()

    def pause(client: Client, box: Box) -> None:
        waits.append((milliseconds(client.pause, box) + milliseconds(client.resume, box)) / 1000)

    ours = _used_after_turns(bench, count, turns, pause)
    # An older guest has changed more pages, so both sides must last as long.
    baseline = _used_after_turns(bench, count, turns, lambda *_: time.sleep(waits.popleft()))
    name = f"Host memory of {count} sandboxes, after {turns} turns with pauses"
    notes = [f"with pauses {ours}", f"with none {baseline}"]
    yield Row(name, "MiB", [max(ours.total, 1)], [max(baseline.total, 1)], "at most", 1.25, notes)


def shared_image(bench: Bench) -> Iterator[Row]:
    count, mib = bench.scaled(8, 2), bench.scaled(64, 2)
    # All I/O is direct. Filling a guest's page cache would bring pages of its memory image into the host's
    # page cache, and those would be counted.
    write = f"dd if=/dev/urandom of=data bs=1M count={mib} iflag=fullblock oflag=direct status=none; sync"
    read = "dd if=data of=/dev/null bs=1M iflag=direct status=none"
    with bench.shared_node(NO_SPARE_SANDBOXES) as client:
        client.sh(box := client.create(), write)
        template = client.snapshot(box)
        client.kill(box)
        first, *others = boxes = [client.create(template) for _ in range(count)]
        cold_usage(bench, client)
        for box in boxes:  # run dd once, so that loading dd itself is not counted as the data
            client.sh(box, f"{read} count=0")
        before = usage_at_rest(client)
        client.sh(first, read)
        one = usage_at_rest(client) - before
        for box in others:
            client.sh(box, read)
        every = usage_at_rest(client) - before
    if one.page_cache < mib / 2 and not bench.tiny:
        raise RuntimeError(f"reading {mib} MiB added only {one.page_cache:.0f} MiB to the page cache")
    name = f"Host page cache, after {count} sandboxes read the same {mib} MiB"
    notes = [f"after {count}, {every}", f"after one, {one}"]
    yield Row(name, "MiB", [max(every.page_cache, 1)], [max(one.page_cache, 1)], "at most", 1.25, notes)
