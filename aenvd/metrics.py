"""The node's counters, for Prometheus."""

from prometheus_client import Counter, Gauge, Histogram

SANDBOXES = Gauge("aenvd_sandboxes", "Sandboxes on this node", ["state"])
CREATES = Counter("aenvd_creates", "Sandboxes that were asked for, forks included", ["outcome"])
STOPS = Counter("aenvd_stops", "Stops of sandboxes", ["cause"])
BUILDS = Counter("aenvd_builds", "Template builds that have ended", ["status"])
REQUEST_SECONDS = Histogram(
    "aenvd_request_seconds",
    "Requests to the control plane",
    ["method", "route", "status"],
    buckets=(0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10, 60),
)
