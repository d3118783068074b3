"""The routes for a sandbox's metrics and logs."""

import json
from collections.abc import Iterable
from itertools import islice
from typing import Any

from quart import Blueprint, Response, jsonify, request
from quart.typing import ResponseReturnValue

from aenvd.api.control.access import for_teams
from aenvd.api.control.context import node
from aenvd.api.control.paging import PAGE_LIMIT
from aenvd.api.control.past import known_sandbox
from aenvd.api.control.query import query_list, query_number
from aenvd.api.formatting import timestamp
from aenvd.errors import InvalidRequest
from aenvd.sandbox.guest.usage import Sample
from aenvd.sandbox.history.entries import LOGS, Kind
from aenvd.sandbox.model import Event

routes = Blueprint("observation", __name__)

_FAR_FUTURE = 10**14


def _metric(vcpus: int | None, sample: Sample) -> dict[str, object]:
    return {
        "timestamp": timestamp(sample.at),
        "timestampUnix": int(sample.at.timestamp()),
        "cpuCount": vcpus,
        "cpuUsedPct": sample.cpu_percent,
        "memUsed": sample.memory_used,
        "memTotal": sample.memory_total,
        "memCache": sample.memory_cached,
        "diskUsed": sample.disk_used,
        "diskTotal": sample.disk_total,
    }


@routes.get("/sandboxes/<id>/metrics")
async def history(id: str) -> Response:
    summary, sandbox = await known_sandbox(id)
    start, end = query_number("start", 0), query_number("end", _FAR_FUTURE)
    if sandbox:
        sandbox.journal.watch()
        interval = node().host.config.observability.sandbox_metrics_interval_secs
        if not sandbox.journal.latest_sample or sandbox.journal.age > interval:
            await sandbox.sample()
    return jsonify(
        [
            _metric(summary.vcpus, Sample(**entry.fields, at=entry.time))
            for entry in await node().history.entries(id, (Kind.SAMPLE,))
            if start <= int(entry.time.timestamp()) <= end
        ]
    )


@routes.get("/sandboxes/metrics")
@for_teams
async def latest() -> ResponseReturnValue:
    ids = query_list("sandbox_ids")
    if len(ids) > PAGE_LIMIT:
        raise InvalidRequest(f"sandbox_ids must be at most {PAGE_LIMIT}, not {len(ids)}")
    found = {}
    for sandbox in filter(None, map(node().find, ids)):
        if sample := sandbox.journal.latest_sample:
            sandbox.journal.watch()
            found[sandbox.id] = _metric(sandbox.record.snapshot.vcpus, sample)
    return {"sandboxes": found}


def merge_latest(replies: Iterable[Any]) -> dict[str, object]:
    """Merge several nodes' replies to `GET /sandboxes/metrics` into one reply."""
    return {"sandboxes": {id: metric for reply in replies for id, metric in reply["sandboxes"].items()}}


def _entry(event: Event) -> dict[str, object]:
    return {
        "timestamp": timestamp(event.at),
        "level": "info",
        "message": event.message,
        "fields": event.fields,
    }


async def _events(id: str, cursor_parameter: str, *, backward: bool = False) -> list[Event]:
    _, sandbox = await known_sandbox(id)
    cursor = query_number(cursor_parameter, _FAR_FUTURE if backward else 0)
    if sandbox:
        await sandbox.catch_up_with_instance()
    entries = await node().history.entries(id, LOGS)
    events = [Event(**entry.fields, at=entry.time) for entry in entries]
    if backward:
        chosen = (event for event in reversed(events) if int(event.at.timestamp() * 1000) <= cursor)
    else:
        chosen = (event for event in events if int(event.at.timestamp() * 1000) >= cursor)
    search = request.args.get("search", "")
    return list(
        islice((event for event in chosen if search in event.message), query_number("limit", len(events)))
    )


@routes.get("/sandboxes/<id>/logs")
async def logs(id: str) -> ResponseReturnValue:
    events = await _events(id, "start")
    lines = [
        {
            "timestamp": timestamp(event.at),
            "line": json.dumps({**event.fields, "level": "info", "message": event.message}),
        }
        for event in events
    ]
    return {"logs": lines, "logEntries": [_entry(event) for event in events]}


@routes.get("/v2/sandboxes/<id>/logs")
async def log_entries(id: str) -> ResponseReturnValue:
    events = await _events(id, "cursor", backward=request.args.get("direction") == "backward")
    return {
        "logs": [] if request.args.get("level") in ("warn", "error") else [_entry(event) for event in events]
    }
