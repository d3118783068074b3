"""Groups sandboxes by the value of one metadata key, and acts on a whole group."""

import json
from collections import Counter, defaultdict

from attrs import Factory, define
from quart import Blueprint, Response, request

from aenvd._util.clock import now
from aenvd.console.client.api import Json, missing_nodes
from aenvd.console.client.transport import CallError
from aenvd.console.context import api, form_reply, render
from aenvd.console.forms import submitted
from aenvd.console.pages.sandbox.actions import ANY_ACTION, act_on_all
from aenvd.console.pages.sandbox_list import metadata_filter
from aenvd.errors import InvalidRequest, NotFound

routes = Blueprint("groups", __name__)

_MAX_ENDED, _EVENTS_PER_PAGE, _MAX_GROUPS, _MAX_KEYS = 1000, 100, 200, 50


@define
class Group:
    """How many sandboxes run, and how many are paused or have ended for each cause."""

    running: int = 0
    paused: Counter[str] = Factory(Counter)
    ended: Counter[str] = Factory(Counter)


async def _latest_ended() -> list[Json]:
    """Return the events of the latest kills. The data of each has the sandbox's metadata and its cause."""
    events: list[Json] = []
    while len(events) < _MAX_ENDED:
        # With an offset in place of `end`, each page would read all the earlier pages again.
        end = events[-1]["timestamp"] if events else None
        query = {"types": "sandbox.lifecycle.killed", "end": end, "limit": _EVENTS_PER_PAGE}
        events += (page := await api().get("/events/sandboxes", query))
        if len(page) < _EVENTS_PER_PAGE:
            break
    return events


async def _count_existing(key: str) -> tuple[Json, list[str]]:
    """Return the API's counts of the sandboxes that have not ended, and the nodes that did not answer."""
    async with api().open("GET", "/sandboxes/groups", {"key": key}) as reply:
        return json.loads(await reply.read()), missing_nodes(reply)


def _group_by(key: str, existing: list[Json], ended: list[Json]) -> dict[str, Group]:
    groups = defaultdict(
        Group, {each["value"]: Group(each["running"], Counter(each["paused"])) for each in existing}
    )
    for kill in ended:
        if (value := kill["sandbox_metadata"].get(key)) is not None:
            groups[value].ended[kill["cause"]] += 1
    return groups


@routes.get("/groups")
async def show() -> Response:
    key, ended = request.args.get("key", ""), [kill["eventData"] for kill in await _latest_ended()]
    counts, missing = await _count_existing(key)
    uses = Counter(counts["keys"]) + Counter(name for each in ended for name in each["sandbox_metadata"])
    keys = [name for name, _ in uses.most_common(_MAX_KEYS)]
    if keys and not key:
        counts, missing = await _count_existing(key := keys[0])
    groups = list(_group_by(key, counts["groups"], ended).items())
    return render(
        "groups.html",
        key=key,
        keys=keys,
        groups=groups[:_MAX_GROUPS],
        total=len(groups),
        missing_nodes=missing,
        ended_cut_at=len(ended) >= _MAX_ENDED and _MAX_ENDED,
        counted_at=now().isoformat(),
    )


@routes.get("/groups/ended")
async def list_ended() -> Response:
    key, value, ended = request.args.get("key", ""), request.args.get("value", ""), await _latest_ended()
    return render(
        "group_ended.html",
        key=key,
        value=value,
        kills=[kill for kill in ended if kill["eventData"]["sandbox_metadata"].get(key) == value],
        ended_cut_at=len(ended) >= _MAX_ENDED and _MAX_ENDED,
    )


@routes.post(f"/groups/{ANY_ACTION}")
async def act(name: str) -> Response:
    if not (wanted := metadata_filter()):
        raise InvalidRequest("choose a group")
    found = await api().all_pages("/v2/sandboxes", {"metadata": wanted})
    if found.missing_nodes:
        raise CallError(503, f"nothing was done, since {', '.join(found.missing_nodes)} did not answer")
    if not found.rows:
        raise NotFound("no sandbox of that group is left")
    return form_reply(await act_on_all(name, {each["sandboxID"] for each in found.rows}, await submitted()))
