"""The node's Prometheus metrics, and the timing of operations (such as a create) and of their phases."""

import time
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

from prometheus_client import Counter, Gauge, Histogram

_BUCKETS_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10, 60)

SANDBOXES = Gauge("aenvd_sandboxes", "Sandboxes on this node", ["state"])
CREATES = Counter("aenvd_creates", "Sandboxes that were asked for, forks included", ["outcome"])
REFUSALS = Counter("aenvd_refusals", "Starts that admission control refused", ["resource"])
STOPS = Counter("aenvd_stops", "Stops of sandboxes", ["cause"])
BUILDS = Counter("aenvd_builds", "Template builds that have ended", ["status"])
POOL_TAKES = Counter("aenvd_pool_takes", "Requests to a pool", ["pool", "outcome"])
POOL_SPARES = Gauge("aenvd_pool_spares", "What a pool holds", ["pool"])
MEMORY_AVAILABLE = Gauge("aenvd_memory_available_bytes", "Memory left, under the tightest limit")
BALLOONED = Gauge("aenvd_ballooned_bytes", "Memory that the balloon controller has asked guests for")
PEER_BYTES = Counter("aenvd_peer_bytes_served", "Bytes of layers that other nodes have read from this one")
HISTORY_DROPPED = Counter("aenvd_history_dropped", "Entries lost while the history could not be written")
WEBHOOK_EVENTS_DROPPED = Counter("aenvd_webhook_events_dropped", "Events deleted before their delivery")
WEBHOOK_ATTEMPTS = Counter("aenvd_webhook_attempts", "Requests to webhooks", ["status"])
REQUEST_SECONDS = Histogram(
    "aenvd_request_seconds",
    "Requests to the control plane",
    ["method", "route", "status"],
    buckets=_BUCKETS_SECONDS,
)
PHASE_SECONDS = Histogram(
    "aenvd_phase_seconds",
    "The phases of operations that succeeded",
    ["operation", "phase"],
    buckets=_BUCKETS_SECONDS,
)


def start_at_zero(counter: Counter, values: Iterable[str]) -> None:
    """Export a series for each value of the counter's label. Prometheus sees no increase in a new series."""
    for value in values:
        counter.labels(value)


_operation = ContextVar("operation", default="other")

Observation = tuple[str, str, str, float]  # "phase" or "take", two labels, and the seconds of a phase
_MAX_UNSENT = 10_000
_unsent: deque[Observation] | None = None


def divert_observations() -> deque[Observation]:
    """Queue this process's observations in the result, for a runner to send to its daemon's `record`."""
    global _unsent
    _unsent = deque(maxlen=_MAX_UNSENT)
    return _unsent


def record(observation: Observation) -> None:
    kind, *labels, seconds = observation
    if _unsent is not None:
        _unsent.append(observation)
    elif kind == "phase":
        PHASE_SECONDS.labels(*labels).observe(seconds)
    elif kind == "take":
        POOL_TAKES.labels(*labels).inc()


class Timing(NamedTuple):
    """A histogram of how long one kind of operation has taken."""

    # Cumulative counts, keyed by each bucket's upper bound in seconds. The last bound is infinity.
    count_at_most: dict[float, int]
    # The sum of all the durations.
    seconds: float


def operation_timings() -> dict[str, Timing]:
    """Return a histogram for each kind of operation, covering its successes since the daemon started."""
    buckets: defaultdict[str, dict[float, int]] = defaultdict(dict)
    sums = {}
    for family in PHASE_SECONDS.collect():
        for name, labels, value, *_ in family.samples:
            if labels["phase"] == "total" and name.endswith("_bucket"):
                buckets[labels["operation"]][float(labels["le"])] = int(value)
            elif labels["phase"] == "total" and name.endswith("_sum"):
                sums[labels["operation"]] = value
    return {operation: Timing(buckets[operation], seconds) for operation, seconds in sums.items()}


def counts_by_label(counter: Counter) -> dict[str, int]:
    """Return the values of a counter that has one label."""
    samples = (each for family in counter.collect() for each in family.samples)
    return {
        label: int(each.value)
        for each in samples
        if each.name.endswith("_total")
        for label in each.labels.values()
    }


@contextmanager
def phase(name: str) -> Iterator[None]:
    """Time the block as a phase of the current operation. A block that raises is not recorded."""
    started = time.perf_counter()
    yield
    record(("phase", _operation.get(), name, time.perf_counter() - started))


def set_operation(name: str) -> None:
    """Record this task's later phases under the operation `name`."""
    _operation.set(name)


def current_operation() -> str:
    return _operation.get()


@contextmanager
def operation(name: str) -> Iterator[None]:
    """Time the block as the operation `name`, and label its phases with `name`, even in child tasks."""
    token = _operation.set(name)
    try:
        with phase("total"):
            yield
    finally:
        _operation.reset(token)
