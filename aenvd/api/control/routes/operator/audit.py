"""Records each administrative act with the key that did it, and lists the acts for the administrator.

Every request that may change something is an act, unless it is a user's work with a sandbox. So a new route
is recorded without having to ask.
"""

import json
import re
import uuid
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import Any

from quart import Blueprint, Response, g, jsonify, request

from aenvd._util.clock import now
from aenvd.api.control.context import caller, node, optional_caller
from aenvd.api.control.past import requested_page
from aenvd.api.formatting import printable, timestamp
from aenvd.log import log
from aenvd.sandbox.history.entries import Entry, Kind

routes = Blueprint("audit", __name__)

# A sandbox's own history covers these routes. A move is the operator's business, so it is an act.
_SANDBOX_WORK = re.compile(r"(/v2)?/sandboxes(-cold|/<\w+>(?!/move$).*)?")
_NAMING_KEY = re.compile(r"id|name|\w+ID")
_MAX_FIELDS, _MAX_TEXT, _MAX_PATH, _MAX_DEPTH = 16, 100, 300, 3


def is_act(method: str, rule: str) -> bool:
    return method not in ("GET", "HEAD", "OPTIONS") and not _SANDBOX_WORK.fullmatch(rule)


def _json_object(content: bytes | str) -> dict[str, Any]:
    with suppress(ValueError, RecursionError):
        if isinstance(value := json.loads(content), dict):
            return value
    return {}


def _numbers(given: dict[str, Any], path: tuple[str, ...] = ()) -> Iterator[tuple[str, object]]:
    """The numbers, flags and nulls in a request's body, such as a new quota. Its text may hold a secret."""
    for name, value in given.items():
        if isinstance(value, dict) and len(path) < _MAX_DEPTH:
            yield from _numbers(value, (*path, name))
        elif value is None or (isinstance(value, int | float) and abs(value) < 1 << 63):
            yield printable(".".join((*path, name))[:_MAX_TEXT]), value


def _names(reply: dict[str, Any]) -> Iterator[tuple[str, object]]:
    """The IDs and the name in a reply, which say what a create made."""
    for name, value in reply.items():
        if _NAMING_KEY.fullmatch(name) and isinstance(value, str):
            yield name, value[:_MAX_TEXT]


async def _store(**outcome: object) -> None:
    id, began = g.act
    act = {"id": id, "method": request.method, "path": printable(request.path[:_MAX_PATH]), **outcome}
    node().history.add([Entry.of(caller().key, caller().team, Kind.ACT, began, act)])
    await node().history.flush()


def _is_act_requested() -> bool:
    return bool(optional_caller() and request.url_rule and is_act(request.method, request.url_rule.rule))


@routes.before_app_request
async def _record_intent() -> None:
    """An act is stored before it is done, so that a crash cannot leave one that nobody did."""
    if _is_act_requested():
        g.act = str(uuid.uuid4()), now()
        await _store(status=None)


@routes.after_app_request
async def _record_outcome(response: Response) -> Response:
    if _is_act_requested():
        g.setdefault("act", (str(uuid.uuid4()), now()))  # an earlier hook may have refused the request
        status, details = response.status_code, {}
        if status < 300:
            given, reply = (
                _json_object(await request.get_data(as_text=False)),
                _json_object(await response.get_data(as_text=False)),
            )
            details = dict(islice(_numbers(given), _MAX_FIELDS)) | dict(islice(_names(reply), _MAX_FIELDS))
        act = f"{request.method} {request.path[:_MAX_PATH]}"
        log.info("administrative act", act=act, status=status, key=caller().key, team=caller().team)
        await _store(status=status, details=details)
    return response


@routes.get("/audit-log")
async def list_acts() -> Response:
    team, key = request.args.get("teamID") or None, request.args.get("keyID") or None
    known = {"nodeID": node().host.claim.node_id, "details": {}}
    return jsonify(
        [
            {
                **known,
                **act.fields,
                "timestamp": timestamp(act.time),
                "keyID": act.subject,
                "teamID": act.team,
            }
            for act in await requested_page(of_acts=True, team=team, subject=key)
        ]
    )
