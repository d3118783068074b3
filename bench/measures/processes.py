"""What aenvd's own processes cost, and how that is spread over the daemon and its runners."""

import http.client
import operator
import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from pathlib import Path

import psutil

from aenvd._util.files import MIB
from bench.harness.client import Box, Client, milliseconds
from bench.harness.environment import BEFORE_HISTORY, FIRST_RELEASE, Bench
from bench.harness.rows import Row, figure
from tests.support.daemon import NO_SPARE_SANDBOXES, TIMEOUT, eventually

_SMALL_GUESTS = {"machine.vcpu_count": 1, "machine.mem_size_mib": 256}
_LINE_BY_LINE = "n=0; while [ $n -lt {0} ]; do echo line $n; n=$((n + 1)); done"
_STAND_IN = Path(__file__).parents[1] / "harness/stand_in"


def _cpu_meter(client: Client, *, serial: bool) -> Callable[[Callable[[], object], int], float]:
    """Returns a function that gives the CPU time for each of the `count` things that an action does.

    The background work that follows is included. What the node uses anyway in that long is taken off.
    """
    spent = client.serial_cpu_seconds if serial else client.cpu_seconds

    def measure(action: Callable[[], object]) -> tuple[float, float]:
        began, before = time.monotonic(), spent()
        action()
        client.wait_until_quiet()
        return spent() - before, time.monotonic() - began

    # The least of several, since a second may catch a job that is no part of idling.
    client.settle()
    idle_share = min(operator.truediv(*measure(lambda: time.sleep(1))) for _ in range(3))

    def cost(action: Callable[[], object], count: int) -> float:
        busy, seconds = measure(action)
        return 1000 * max(busy - idle_share * seconds, 0) / count

    return cost


def serial_cpu(bench: Bench) -> Iterator[Row]:
    """The daemon's CPU for each change of state, which is what caps a host with many cores."""
    count, gets = bench.scaled(10, 2), bench.scaled(1000, 10)

    def one_round(client: Client) -> list[float]:
        boxes: list[Box] = []
        actions = [
            (lambda: boxes.extend(client.create() for _ in range(count)), count),
            (lambda: [client.raw("GET", f"/sandboxes/{boxes[0].id}") for _ in range(gets)], gets),
            (lambda: list(map(client.pause, boxes)), count),
            (lambda: list(map(client.resume, boxes)), count),
        ]
        costs = [cost(action, times) for action, times in actions]
        client.kill(*boxes)
        client.settle()
        return costs

    with bench.node(_SMALL_GUESTS) as client:
        cost = _cpu_meter(client, serial=True)
        create, get, pause, resume = zip(
            *[one_round(client) for _ in range(1 + bench.scaled(5))][1:], strict=True
        )
    rate = f"by calculation, one core of the daemon allows {figure(1000 / max(create))} creates a second"
    yield Row("Serial CPU of a create", "ms", create, get, "at most", 3, [rate])
    yield Row("Serial CPU of a pause", "ms", pause, get, "at most", 3)
    yield Row("Serial CPU of a resume", "ms", resume, get, "at most", 3)


def history_cpu(bench: Bench) -> Iterator[Row]:
    """Both daemons run throughout, and take turns, so that a change in the host's load affects both."""
    count = bench.scaled(10, 2)

    def one_round(client: Client, cost: Callable[[Callable[[], object], int], float]) -> float:
        boxes: list[Box] = []

        def create() -> None:
            boxes.extend(client.create() for _ in range(count))
            time.sleep(5.2)  # so that the last batch of the history is counted

        spent = cost(create, count)
        client.kill(*boxes)
        time.sleep(1.5)  # and so that the kills' batch is not
        client.settle()
        return spent

    with bench.node(_SMALL_GUESTS) as ours, bench.first_release(_SMALL_GUESTS, BEFORE_HISTORY) as theirs:
        meters = [(client, _cpu_meter(client, serial=True)) for client in (ours, theirs)]
        rounds = [[one_round(*meter) for meter in meters] for _ in range(1 + bench.scaled(5))][1:]
    name, note = "Serial CPU of a create, with the history on", f"the baseline is {BEFORE_HISTORY}"
    yield Row(name, "ms", *zip(*rounds, strict=True), "at most", 1.1, [note])


def _turn(client: Client, box: Box) -> None:
    client.pause(box)
    client.resume(box)
    client.run(box, "/bin/true")


def _costs_of_use(bench: Bench, client: Client) -> list[list[float]]:
    """The samples for each row of `cpu_of_use`."""
    commands, mib, turns, lines = (
        bench.scaled(100),
        bench.scaled(32),
        bench.scaled(10),
        bench.scaled(100_000, 100),
    )
    box = client.create()
    client.sh(
        box,
        f"head -c {mib}M /dev/urandom > /tmp/file; cd /tmp; python3 -m http.server 8001 >/dev/null 2>&1 &",
    )
    content = os.urandom(mib * MIB)

    def transfer() -> None:
        client.upload(box, "/tmp/file", content)
        client.download(box, "/files?path=/tmp/file")

    eventually(lambda: client.is_listening(box, 8001))
    actions = [
        # The two sandboxes are in different runners, so the daemon must pass the connection on each time.
        (lambda: [client.run(each, "/bin/true") for each in (box, other) * commands], 2 * commands, True),
        (lambda: client.download(box, "/file", port=8001), mib, True),
        (transfer, 2 * mib, True),
        (lambda: [_turn(client, other) for _ in range(turns)], turns, False),
        (lambda: client.sh(other, _LINE_BY_LINE.format(lines)), 1, False),
    ]
    _turn(client, other := client.create())
    meters = {serial: _cpu_meter(client, serial=serial) for serial in (True, False)}
    return [
        [meters[serial](action, count) for _ in range(bench.scaled(3))] for action, count, serial in actions
    ]


def cpu_of_use(bench: Bench) -> Iterator[Row]:
    settings = {**_SMALL_GUESTS, **NO_SPARE_SANDBOXES}  # two spares could be in one runner
    with bench.node({**settings, "orchestrator.runners": 2}) as client:
        ours = _costs_of_use(bench, client)
    with bench.first_release(settings) as client:
        theirs = _costs_of_use(bench, client)
    bounds = {
        "Serial CPU of a command": 0.25,
        "Serial CPU of a MiB through the proxy": 0.25,
        "Serial CPU of a MiB of a file transfer": 0.25,
        "All CPU of a turn of pause, resume and command": 0.5,
        "All CPU of 100,000 lines of output": 0.25,
    }
    for (name, bound), *samples in zip(bounds.items(), ours, theirs, strict=True):
        yield Row(f"{name}, against {FIRST_RELEASE}", "ms", *samples, "at most", bound)


def _memory_with_idle(bench: Bench, client: Client, count: int) -> float:
    for _ in range(count):
        client.create()
    client.settle()
    time.sleep(bench.scaled(25))  # until each process has trimmed its heap
    return sum(psutil.Process(pid).memory_full_info().pss for pid in client.own_pids()) / MIB


def _longest_wait(client: Client, action: Callable[[], object]) -> float:
    """The longest that a stream of requests to the control plane waits during the action, in milliseconds."""
    waits, done = [], threading.Event()

    def ask() -> None:
        with closing(Client(client.daemon)) as asking:
            while not done.wait(0.01):
                waits.append(milliseconds(asking.raw, "GET", "/sandboxes?metadata=absent%3Dtrue"))

    (thread := threading.Thread(target=ask)).start()
    action()
    is_whole = thread.is_alive()
    done.set()
    thread.join()
    if not is_whole:
        raise RuntimeError("a request failed")
    return max(waits)


def _start_time(client: Client) -> float:
    def is_ready() -> bool:
        try:
            with closing(Client(client.daemon)) as asking:
                return asking.raw("GET", "/health") == b""
        except (RuntimeError, OSError, http.client.HTTPException):
            return False

    client.daemon.stop()
    began = time.perf_counter()
    client.daemon.launch()
    eventually(is_ready, 3 * TIMEOUT)
    return 1000 * (time.perf_counter() - began)


def hundred_running(bench: Bench) -> Iterator[Row]:
    count, runs = bench.scaled(100, 2), bench.scaled(3)
    with bench.node(_SMALL_GUESTS) as client:
        starts = [_start_time(client) for _ in range(runs)]
        ours = _memory_with_idle(bench, client := Client(client.daemon), count)
        waits = [
            _longest_wait(client, lambda: client.daemon.run_restart().check_returncode()) for _ in range(runs)
        ]
    with bench.first_release(_SMALL_GUESTS) as client:
        theirs = _memory_with_idle(bench, client, count)
    yield Row(
        f"Memory of our processes, {count} idle, against {FIRST_RELEASE}",
        "MiB",
        [ours],
        [theirs],
        "at most",
        1.5,
    )
    yield Row(f"The longest wait in a restart, {count} running", "ms", waits, starts, "at most", 1)


def _times_of_use(bench: Bench, client: Client, box: Box) -> tuple[Sequence[float], Sequence[float]]:
    creates = []
    for _ in range(2 + bench.scaled(15)):
        client.settle()
        began = time.perf_counter()
        made = client.create()
        creates.append(1000 * (time.perf_counter() - began))
        client.kill(made)
    client.settle()
    return creates[2:], [milliseconds(client.run, box, "/bin/true") for _ in range(bench.scaled(300, 3))]


def thousand_running(bench: Bench) -> Iterator[Row]:
    """The sandboxes that are timed are real. The others have the stand-in for a VMM."""
    few, many = bench.scaled(10, 2), bench.scaled(1000, 4)
    path = os.pathsep.join([str(_STAND_IN), *filter(None, [os.environ.get("PYTHONPATH")])])
    with bench.node(_SMALL_GUESTS, {"PYTHONPATH": path}) as client:
        box, samples = client.create(), []
        stand_in = client.snapshot(marked := client.create(envVars={"STAND_IN": "1"}))
        client.kill(marked)
        for more in (few - 1, many - few):
            for _ in range(more):
                client.create(stand_in)
            client.call("DELETE", "/pools")
            samples.append(_times_of_use(bench, client, box))
    for name, baseline, ours in zip(("A create", "A command"), *samples, strict=True):
        yield Row(f"{name}, {many} running (stand-in VMMs)", "ms", ours, baseline, "at most", 1.3)
