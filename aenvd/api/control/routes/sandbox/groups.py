"""The route that counts sandboxes by the value of a metadata key, which spares a client the whole list."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

from quart import Blueprint, request
from quart.typing import ResponseReturnValue

from aenvd.api.control.access import for_teams
from aenvd.api.control.context import node
from aenvd.api.formatting import timestamp
from aenvd.sandbox.states import Cause, Status

routes = Blueprint("groups", __name__)

_MAX_KEYS = 50


@routes.get("/sandboxes/groups")
@for_teams
async def count() -> ResponseReturnValue:
    key, records = request.args.get("key", ""), list(node().records(newest_first=True))
    groups: dict[str, Any] = {}
    for record in records:
        if (value := record.options.metadata.get(key)) is None:
            continue
        if not (group := groups.get(value)):
            started_at = timestamp(record.started_at)
            group = groups[value] = {"value": value, "startedAt": started_at, "running": 0, "paused": {}}
        if record.status is Status.RUNNING:
            group["running"] += 1
        else:
            cause = record.last_stop.cause if record.last_stop else Cause.PAUSED
            group["paused"][cause] = group["paused"].get(cause, 0) + 1
    keys = Counter(name for record in records for name in record.options.metadata)
    return {"keys": dict(keys.most_common(_MAX_KEYS)), "groups": list(groups.values())}


def merge_groups(replies: Iterable[Any]) -> dict[str, object]:
    """Merge several nodes' replies to `GET /sandboxes/groups` into one reply."""
    keys: Counter[str] = Counter()
    groups: dict[str, Any] = {}
    for reply in replies:
        keys.update(reply["keys"])
        for part in reply["groups"]:
            if (group := groups.setdefault(part["value"], part)) is not part:
                group["startedAt"] = max(group["startedAt"], part["startedAt"])
                group["running"] += part["running"]
                group["paused"] = Counter(group["paused"]) + Counter(part["paused"])
    newest_first = sorted(groups.values(), key=lambda group: group["startedAt"], reverse=True)
    return {"keys": dict(keys.most_common(_MAX_KEYS)), "groups": newest_first}
