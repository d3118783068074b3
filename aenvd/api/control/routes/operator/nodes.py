"""The routes about the node itself: its description, its pools, its metrics and its OpenAPI document."""

import math
import platform
import shutil
from importlib.resources import files

import prometheus_client
import psutil
from attrs import asdict
from quart import Blueprint, Response, jsonify
from quart.typing import ResponseReturnValue

from aenvd import __version__, metrics
from aenvd._util.files import MIB
from aenvd._util.validation import shown
from aenvd.api.control import responses
from aenvd.api.control.access import for_anyone
from aenvd.api.control.context import builder, no_content, node, optional_caller
from aenvd.api.failures import failure_for
from aenvd.errors import NotFound
from aenvd.host.compatibility import host_cpu
from aenvd.node.team_usage import usage_for_metrics
from aenvd.sandbox.states import Status

routes = Blueprint("nodes", __name__)


def _allocated(state: Status) -> tuple[int, int, int]:
    """Return the number of sandboxes in `state`, and their total vCPUs and bytes of memory."""
    index = node().index
    return index.count(state), index.vcpus[state], index.memory_mib[state] * MIB


def _latencies() -> dict[str, object]:
    """Return each operation's latency as a histogram, since histograms can be summed across nodes."""
    return {
        operation: {
            "count": counts[math.inf],
            "totalSeconds": seconds,
            "buckets": [[bound, count] for bound, count in counts.items() if bound < math.inf],
        }
        for operation, (counts, seconds) in metrics.operation_timings().items()
        if not operation.startswith("refill_")
    }


def _in_cluster() -> dict[str, object]:
    """Return the fields of a node's description that only a member of a cluster has."""
    url, failure = node().cluster.url, node().cluster.drain_failure
    drain = {"drainFailure": failure_for(failure).as_http()} if failure else {}
    return {"url": url, **drain} if url else {}


def _node_json() -> dict[str, object]:
    host, memory = node().host, psutil.virtual_memory()
    cache = host.store.sources.cache
    disk = shutil.disk_usage(host.config.home)
    running, running_vcpus, running_memory = _allocated(Status.RUNNING)
    paused, paused_vcpus, paused_memory = _allocated(Status.PAUSED)
    return {
        "id": host.claim.node_id,
        "version": __version__,
        "status": "draining" if node().shutting_down.is_set() or node().admission.closed else "ready",
        **_in_cluster(),
        "vmm": node().vmm.build,
        "blockDevice": "ublk" if host.block.devices.uses_ublk else "fuse",
        "machineInfo": {"cpuArchitecture": platform.machine(), "cpuModel": host_cpu()[0]},
        "sandboxCount": running,
        "sandboxPausedCount": paused,
        "sandboxStartingCount": node().admission.starting,
        "sandboxQueuedCount": node().admission.queued,
        "createSuccesses": node().creates["started"],
        "createFails": node().creates["failed"],
        "refusals": metrics.counts_by_label(metrics.REFUSALS),
        "stops": metrics.counts_by_label(metrics.STOPS),
        "cache": {"usedBytes": cache.used(), "limitBytes": cache.limit},
        "latencies": _latencies(),
        "builds": list(map(responses.build, builder().recent())),
        "metrics": {
            "cpuCount": psutil.cpu_count(),
            "cpuPercent": round(psutil.cpu_percent()),
            "memoryTotalBytes": memory.total,
            "memoryUsedBytes": memory.total - memory.available,
            "sandboxMemoryBytes": node().admission.private_memory,
            "allocatedCPU": running_vcpus,
            "allocatedMemoryBytes": running_memory,
            "pausedAllocatedCPU": paused_vcpus,
            "pausedAllocatedMemoryBytes": paused_memory,
            "disks": [
                {"mountPoint": str(host.config.home), "usedBytes": disk.used, "totalBytes": disk.total}
            ],
        },
    }


@routes.get("/nodes")
async def list_all() -> Response:
    return jsonify([_node_json()])


def check_is_this_node(id: str) -> None:
    if id != node().host.claim.node_id:
        raise NotFound(f"node {shown(id)} was not found")


@routes.get("/nodes/<id>")
async def describe(id: str) -> ResponseReturnValue:
    check_is_this_node(id)
    return _node_json()


@routes.get("/pools")
async def list_pools() -> ResponseReturnValue:
    await node().runners.poll()
    sizes = node().runners.pool_sizes()
    return {name: {"spares": spares, "target": target} for name, (spares, target) in sizes.items()}


@routes.delete("/pools")
async def empty_pools() -> Response:
    await node().runners.empty_pools()
    return no_content()


async def _team_metrics() -> prometheus_client.CollectorRegistry:
    registry, labels = prometheus_client.CollectorRegistry(), ["team", "resource"]
    usage = prometheus_client.Gauge(
        "aenvd_team_usage", "What a team uses on this node", labels, registry=registry
    )
    quota = prometheus_client.Gauge(
        "aenvd_team_quota", "What it may use in the cluster", labels, registry=registry
    )
    for team in node().host.authenticator.roster.teams.values():
        here = await usage_for_metrics(node().for_team(team.id))
        for resource, amount in {**asdict(here.usage), "paused": here.paused}.items():
            usage.labels(team.name, resource).set(amount)
        for resource, limit in asdict(team.quota).items():
            if limit is not None:
                quota.labels(team.name, resource).set(limit)
    return registry


@routes.get("/metrics")
@for_anyone
async def for_prometheus() -> Response:
    await node().runners.poll()
    for state in (Status.RUNNING, Status.PAUSED):
        metrics.SANDBOXES.labels(state).set(node().index.count(state))
    for name, (spares, _) in node().runners.pool_sizes().items():
        metrics.POOL_SPARES.labels(name).set(spares)
    content = prometheus_client.generate_latest()
    if (who := optional_caller()) and who.is_admin:  # anyone may read the rest
        content += prometheus_client.generate_latest(await _team_metrics())
    return Response(content, content_type=prometheus_client.CONTENT_TYPE_LATEST)


@routes.get("/openapi.yaml")
@for_anyone
async def document() -> Response:
    return Response((files("aenvd.api") / "openapi.yaml").read_bytes(), content_type="application/yaml")
