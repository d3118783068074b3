"""Checkpoints against pauses, rollbacks against resumes, and forked rollouts against fresh ones."""

import os
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial

from aenvd._util.files import MIB
from bench.harness.client import Box, Client, milliseconds
from bench.harness.environment import Bench
from bench.harness.rows import Row
from examples import best_of_eight
from tests.support.daemon import KEY, NO_SPARE_SANDBOXES, stored_bytes


def _checkpoint(client: Client, box: Box) -> str:
    return str(client.call("POST", f"/sandboxes/{box.id}/checkpoints")["checkpointID"])


def _roll_back(client: Client, box: Box, checkpoint: str) -> None:
    client.call("POST", f"/sandboxes/{box.id}/rollback", checkpointID=checkpoint)


def _after_a_step(client: Client) -> Box:
    client.sh(box := client.create(), "head -c 16M /dev/urandom > /dev/shm/changed")
    client.settle()
    return box


def checkpoints(bench: Bench) -> Iterator[Row]:
    taken, paused, rolled, resumed, made = [], [], [], [], []
    with bench.node(NO_SPARE_SANDBOXES) as client:
        for _ in range(bench.scaled(15)):
            box = _after_a_step(client)
            taken.append(milliseconds(lambda box: made.append(_checkpoint(client, box)), box))
            client.settle()
            rolled.append(milliseconds(_roll_back, client, box, made.pop()))
            client.kill(box)
            paused.append(milliseconds(client.pause, box := _after_a_step(client)))
            client.settle()
            resumed.append(milliseconds(client.resume, box))
            client.kill(box)
        yield Row("Checkpoint, against a pause", "ms", taken, paused, "at most", 1.1)
        yield Row("Rollback, against a resume", "ms", rolled, resumed, "at most", 1.2)

        count, box = bench.scaled(200, 2), client.create()
        for _ in range(count):
            client.sh(box, "date >> history")
            _checkpoint(client, box)
        time.sleep(bench.scaled(5, 0))  # let the last background merge of layers finish
        stored = stored_bytes(client.daemon.layers) / MIB
        yield Row(f"{count} checkpoints, against 1 GiB", "MiB", [stored], [1024], "at most", 1)


def _checkpoint_and_wait(client: Client, box: Box, durable: bool) -> None:
    route = f"/sandboxes/{box.id}/checkpoints"
    taken = client.call("POST", route, durable=durable)
    # An ordinary checkpoint is asked for too, so that both sides make the same requests.
    ended = client.call("GET", f"{route}/{taken['checkpointID']}?wait=600")
    assert ended["durability"] == ("durable" if durable else "local"), ended


def durable_stalls(bench: Bench) -> Iterator[Row]:
    """The guest is watched until the upload has ended, so a stall that the upload causes counts too."""
    stalls: dict[bool, list[float]] = {True: [], False: []}
    with bench.node(NO_SPARE_SANDBOXES) as client:
        for durable in [True, False] * bench.scaled(15):
            box = _after_a_step(client)
            stalls[durable].append(client.stall(box, partial(_checkpoint_and_wait, client, box, durable)))
            client.kill(box)
            os.sync()
    yield Row(
        "Stall in a durable checkpoint, against an ordinary one", "ms", *stalls.values(), "at most", 1.2
    )


def _best_of_fresh(attempts: list[str]) -> None:
    count = len(attempts)
    with ExitStack() as cleanup, ThreadPoolExecutor(count) as threads:
        boxes = threads.map(lambda _: best_of_eight.prepare(), range(count))
        best_of_eight.compete([cleanup.enter_context(box) for box in boxes], attempts)


def rollouts(bench: Bench) -> Iterator[Row]:
    with bench.node(NO_SPARE_SANDBOXES) as client:
        os.environ.update(E2B_API_URL=client.daemon.url, E2B_SANDBOX_URL=client.daemon.url, E2B_API_KEY=KEY)
        # A node's first diff boots the VM that compares disks. Do that before the timing starts.
        client.call("GET", f"/sandboxes/{(box := client.create()).id}/diff")
        client.kill(box)
        attempts = best_of_eight.ATTEMPTS[: bench.scaled(8)]
        pairs = [
            [milliseconds(each, attempts) / 1000 for each in (best_of_eight.best_of_forks, _best_of_fresh)]
            for _ in range(bench.scaled(3))
        ]
        yield Row(
            f"{len(attempts)} rollouts, forked against afresh", "s", *zip(*pairs, strict=True), "at most", 1
        )
