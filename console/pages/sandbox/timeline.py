"""A sandbox's timeline, and the page of one run or grade. Both outlast the sandbox."""

from collections.abc import Iterator

from quart import Blueprint, Response

from aenvd.api.control.paging import PAGE_LIMIT
from aenvd.console.client.api import Json, segment
from aenvd.console.context import api, render

routes = Blueprint("timeline", __name__)

_MAX_OF_EACH = 100


def entries_from_events(events: list[Json]) -> Iterator[Json]:
    for event in events:
        at, data = event["timestamp"], event["eventData"]
        if "checkpoint_id" in data:
            name = data.get("checkpoint_name")
            yield {"at": at, "kind": "checkpoint", "id": data["checkpoint_id"], "name": name}
        elif "snapshot_id" in data:
            yield {"at": at, "kind": "snapshot", "id": data["snapshot_id"]}
        elif "rolled_back_to" in data:
            yield {"at": at, "kind": "rollback", "id": data["rolled_back_to"]}
        elif "egress" in data.get("changed", ()):
            yield {"at": at, "kind": "network"}
        elif (kind := event["type"].rpartition(".")[2]) != "updated":
            yield {"at": at, "kind": kind}


async def _latest_entries(id: str, *names: str) -> list[Json]:
    """Reads on past the events that a timeline leaves out, since a client may set a timeout at every turn."""
    query: dict[str, str | int] = {"types": ",".join(f"sandbox.lifecycle.{name}" for name in names)}
    entries: list[Json] = []
    while len(entries) < _MAX_OF_EACH:
        events = await api().get(f"/events/sandboxes/{id}", {**query, "limit": PAGE_LIMIT})
        entries += entries_from_events(events)
        if len(events) < PAGE_LIMIT:
            break
        query["end"] = events[-1]["timestamp"]
    return entries[:_MAX_OF_EACH]


@routes.get("/sandboxes/<id:id>/timeline")
async def show(id: str) -> Response:
    record = await api().get(f"/unstable/sandboxes/{id}/record")
    events = await _latest_entries(id, "created", "resumed", "checkpointed")
    updates = await _latest_entries(id, "updated")
    runs = await api().get_if_any(f"/sandboxes/{id}/runs", {"limit": _MAX_OF_EACH}) or []
    sandbox = await api().get_if_any(f"/sandboxes/{id}")
    checkpoints = await api().get_if_any(f"/sandboxes/{id}/checkpoints") or []
    entries = [
        *events,
        *updates,
        *({"at": run["startedAt"], **run} for run in runs),
        *({"kind": "stop", **stop} for stop in record["stops"][:_MAX_OF_EACH]),
    ]
    return render(
        "sandbox/timeline.html" if sandbox else "sandbox/ended.html",
        box=sandbox or record,
        tab="timeline",
        entries=sorted(entries, key=lambda entry: entry["at"], reverse=True),
        checkpoints={each["checkpointID"]: each for each in checkpoints},
        cut_at=max(map(len, (events, updates, runs, record["stops"]))) >= _MAX_OF_EACH and _MAX_OF_EACH,
    )


@routes.get("/sandboxes/<id:id>/runs/<run>")
async def show_run(id: str, run: str) -> Response:
    return render("sandbox/run.html", run=await api().get(f"/sandboxes/{id}/runs/{segment(run)}"))
