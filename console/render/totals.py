"""Sums the figures of all nodes, for the Overview page and the list of sandboxes."""

import math
import zlib
from collections import Counter

from attrs import Factory, define

from aenvd.console.client.api import Json

_OPERATIONS = ("create", "resume", "pause", "fork", "checkpoint", "rollback", "snapshot", "kill")
_CRASHES = ("guest_panic", "host_oom", "vmm_crash", "storage", "node_lost", "power_loss")


@define
class Latency:
    """One operation's latency histogram. `count_at_most` maps each bucket's bound to its cumulative count."""

    count: int = 0
    seconds: float = 0
    count_at_most: Counter[float] = Factory(Counter)

    def bound(self, share: float) -> float | None:
        """Return the time within which `share` of the operations ended, or None if past the last bucket."""
        needed = math.ceil(share * self.count)
        return min((bound for bound, count in self.count_at_most.items() if count >= needed), default=None)


def _figures(node: Json) -> dict[str, int]:
    metrics, cache = node["metrics"], node.get("cache", {})
    queued, stops = node.get("sandboxQueuedCount", 0), node.get("stops", {})
    return {
        "running": node["sandboxCount"],
        "paused": node["sandboxPausedCount"],
        "starting": node["sandboxStartingCount"] - queued,
        "queued": queued,
        "creates": node["createSuccesses"],
        "failed_creates": node["createFails"],
        "resumes": node.get("latencies", {}).get("resume", {}).get("count", 0),
        "refusals": sum(node.get("refusals", {}).values()),
        "crashes": sum(stops.get(cause, 0) for cause in _CRASHES),
        "promised": metrics["allocatedMemoryBytes"],
        "used": metrics.get("sandboxMemoryBytes", 0),
        "host_used": metrics["memoryUsedBytes"],
        "cached": cache.get("usedBytes", 0),
        "cache_limit": cache.get("limitBytes", 0),
    }


class Totals:
    """The sums over the nodes that reported metrics. `silent` has the IDs of the others."""

    def __init__(self, nodes: list[Json]) -> None:
        reporting = [node for node in nodes if "metrics" in node]
        self.silent = [node["id"] for node in nodes if "metrics" not in node]
        self._reporting = sorted(node["id"] for node in reporting)
        self.vmms = Counter(node["vmm"] for node in reporting)
        self.figures: Counter[str] = Counter()
        latencies = {operation: Latency() for operation in _OPERATIONS}
        for node in reporting:
            self.figures.update(_figures(node))
            for operation, histogram in node.get("latencies", {}).items():
                latency = latencies.setdefault(operation, Latency())
                latency.count += histogram["count"]
                latency.seconds += histogram["totalSeconds"]
                latency.count_at_most.update(dict(histogram["buckets"]))
        self.latencies = {operation: latency for operation, latency in latencies.items() if latency.count}

    def sample(self) -> dict[str, object]:
        """Return the current figures for charts.js.

        Each operation has a [total seconds, count] pair. The chart plots the mean latency between samples.
        `nodes` is a checksum of the nodes' IDs, since only sums over the same nodes can be subtracted.
        """
        latencies = {name: self.latencies.get(name, Latency()) for name in _OPERATIONS}
        pairs = {name: [latency.seconds, latency.count] for name, latency in latencies.items()}
        return {**self.figures, **pairs, "nodes": zlib.crc32(" ".join(self._reporting).encode())}
