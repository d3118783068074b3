"""The routes for lifecycle events, and for the record of a sandbox that may have ended."""

from collections.abc import Iterable

from quart import Blueprint, Response, jsonify
from quart.typing import ResponseReturnValue

from aenvd._util.validation import shown
from aenvd.api.control.access import for_teams
from aenvd.api.control.context import caller, node
from aenvd.api.control.domains import sandbox_domain
from aenvd.api.control.past import known_sandbox, requested_page
from aenvd.api.control.query import query_list
from aenvd.api.formatting import timestamp
from aenvd.errors import InvalidRequest
from aenvd.sandbox.history.changes import EVENT_LABELS
from aenvd.sandbox.history.entries import Entry, Kind, microseconds
from aenvd.sandbox.history.events import api_event
from aenvd.sandbox.states import State, Status

routes = Blueprint("events", __name__)

_STATUSES = {State.RUNNING: Status.RUNNING, State.GONE: Status.GONE}  # any other state shows as paused


def checked_types(types: Iterable[str], field: str) -> tuple[str, ...]:
    """Refuse a misspelt type of event, which would otherwise match nothing."""
    distinct = tuple(dict.fromkeys(types))
    for each in distinct:
        if each not in EVENT_LABELS:
            raise InvalidRequest(f"{field} must be among {', '.join(EVENT_LABELS)}, not {shown(each)}")
    return distinct


async def _events(sandbox_id: str | None) -> Response:
    types = checked_types(query_list("types"), "types")
    entries = await requested_page(of_acts=False, team=caller().team, subject=sandbox_id, types=types)
    summaries = await node().history.summaries({entry.subject for entry in entries})
    return jsonify([api_event(entry, of) for entry in entries if (of := summaries[entry.subject])])


@routes.get("/events/sandboxes")
@for_teams
async def of_team() -> Response:
    return await _events(None)


@routes.get("/events/sandboxes/<id>")
@for_teams
async def of_sandbox(id: str) -> Response:
    await known_sandbox(id)
    return await _events(id)


def _decision(entry: Entry) -> dict[str, object]:
    fields = entry.fields["fields"]
    numbers = {name: int(fields[name]) for name in ("port", "skipped") if name in fields}
    return {"at": timestamp(entry.time), "decision": entry.kind, **fields, **numbers}


@routes.get("/unstable/sandboxes/<id>/record")
@for_teams
async def record(id: str) -> ResponseReturnValue:
    summary, sandbox = await known_sandbox(id)
    if sandbox:
        await sandbox.catch_up_with_instance()
    history, stopped_at = node().history, summary.stopped_at
    entries = await history.entries(id, (Kind.STOP, Kind.ALLOWED, Kind.DENIED))
    stops = [{**each.fields, "at": timestamp(each.time)} for each in entries if each.kind is Kind.STOP]
    has_expired = bool(stopped_at and microseconds(stopped_at) < history.cutoff())
    return {
        "sandboxID": id,
        "templateID": summary.template_id,
        **({"alias": summary.template_name} if summary.template_name else {}),
        "startedAt": timestamp(summary.started_at),
        "stoppedAt": stopped_at and timestamp(stopped_at),
        "domain": sandbox_domain(),
        "cpuCount": summary.vcpus,
        "memoryMB": summary.memory_mib,
        "diskSizeMB": summary.disk_mib,
        "retentionExpired": has_expired,
        "eventsRetentionExpired": has_expired,
        "teamID": summary.team,
        "state": _STATUSES.get(summary.state, Status.PAUSED),
        "metadata": dict(summary.metadata),
        "stops": stops[::-1],
        "egress": [_decision(each) for each in entries if each.kind is not Kind.STOP],
    }
