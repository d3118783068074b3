"""The routes for a sandbox's history: checkpoints and their durability, rollback, diff and lineage."""

import base64
import os
import posixpath
from itertools import islice
from typing import cast, get_args

from quart import Blueprint, Response, current_app, jsonify, request
from quart.typing import ResponseReturnValue

from aenvd._util.validation import shown
from aenvd.api.control import responses
from aenvd.api.control.context import body, no_content, node
from aenvd.api.control.idempotency import idempotent
from aenvd.api.control.paging import page, page_size, page_start
from aenvd.api.control.query import bounded_query, query_choice
from aenvd.api.control.routes.sandbox.create import timeout_or_default
from aenvd.api.control.waiting import wait_seconds, waiting
from aenvd.api.formatting import printable, timestamp
from aenvd.api.schema import bodies
from aenvd.errors import InvalidRequest
from aenvd.node.diff.model import MAX_CHANGES, MAX_DIFF_BYTES, NOW, START, DiffFormat, DiffRequest, FileChange
from aenvd.node.diff.service import DiffService
from aenvd.node.lineage_points import roll_back_to_point
from aenvd.node.team_usage import check_storage
from aenvd.sandbox.model import Point
from aenvd.sandbox.operations.checkpoint import delete_checkpoint, make_durable, take_checkpoint
from aenvd.sandbox.operations.rollback import roll_back
from aenvd.sandbox.operations.settings import set_durability

routes = Blueprint("branching", __name__)

MAX_LINEAGE_POINTS = 10_000

_POSITION_PREFIX = "checkpoint "
_MAX_PATH_BYTES = 4000
_CONTENT_TYPES = {"patch": "text/x-diff", "tar": "application/x-tar"}


def _point_fields(point: Point) -> dict[str, object]:
    return {
        "sandboxID": point.sandbox,
        "parentID": point.parent,
        "name": point.name,
        "createdAt": timestamp(point.created_at),
        "addedBytes": point.added_bytes,
    }


def _checkpoint(point: Point) -> dict[str, object]:
    point = node().uploader.as_reported(point)
    durability = {"durability": point.durability, "durabilityError": point.durability_error}
    return {"checkpointID": point.id, **_point_fields(point), **durability, "automatic": point.automatic}


@routes.post("/sandboxes/<id>/checkpoints")
@idempotent
async def create_checkpoint(id: str) -> ResponseReturnValue:
    params = await body(bodies.TakeCheckpoint)
    await check_storage(node())
    point = await take_checkpoint(await node().get(id), params.name, durable=params.durable)
    return _checkpoint(point), 201


@routes.get("/sandboxes/<id>/checkpoints")
async def list_checkpoints(id: str) -> Response:
    points, after = node().lineage.checkpoints((await node().get(id)).id), page_start(_POSITION_PREFIX)
    rows = [
        (f"{_POSITION_PREFIX}{timestamp(point.created_at)} {point.id}", _checkpoint(point))
        for point in points
    ]
    return page(
        [row for row in rows if row[0] > after], page_size() if request.args.get("limit") else len(rows)
    )


@routes.get("/sandboxes/<id>/checkpoints/<checkpoint_id>")
async def describe_checkpoint(id: str, checkpoint_id: str) -> ResponseReturnValue:
    seconds, sandbox = wait_seconds(), await node().get(id)
    before = _checkpoint(node().lineage.checkpoint(id, checkpoint_id))
    with waiting(seconds):
        await node().uploader.wait_for_upload(id, checkpoint_id)
    if sandbox.record.handoff:  # it is moving, or has moved, so the next request reaches its new node
        return before
    return _checkpoint(node().lineage.checkpoint((await node().get(id)).id, checkpoint_id))


@routes.post("/sandboxes/<id>/checkpoints/<checkpoint_id>/durable")
async def make_checkpoint_durable(id: str, checkpoint_id: str) -> ResponseReturnValue:
    return _checkpoint(await make_durable(await node().get(id), checkpoint_id)), 202


@routes.delete("/sandboxes/<id>/checkpoints/<checkpoint_id>")
async def remove_checkpoint(id: str, checkpoint_id: str) -> Response:
    await delete_checkpoint(await node().get(id), checkpoint_id)
    return no_content()


@routes.put("/sandboxes/<id>/durability")
async def update_durability(id: str) -> Response:
    params = await body(bodies.Durability)
    await set_durability(await node().get(id), params.policy())
    return no_content()


@routes.get("/sandboxes/<id>/durability")
async def describe_durability(id: str) -> ResponseReturnValue:
    policy = (await node().get(id)).record.options.durability
    return {"onPause": policy.on_pause, "intervalSeconds": policy.interval, "checkpoints": policy.checkpoints}


@routes.post("/sandboxes/<id>/rollback")
async def roll_back_sandbox(id: str) -> ResponseReturnValue:
    params, sandbox = await body(bodies.FromPoint), await node().get(id)
    params.check_choice()
    if params.point is not None:
        await roll_back_to_point(node(), sandbox, params.point, params.timeout, timeout_or_default(None))
        target = {"pointID": params.point}
    elif params.checkpoint is not None:
        await roll_back(sandbox, params.checkpoint, params.timeout, timeout_or_default(None))
        target = {"checkpointID": params.checkpoint}
    else:
        raise InvalidRequest("checkpointID is required, or else pointID")
    await node().uploader.wait_for_record(id)  # or a recovery could bring back what was just rolled back
    return {**responses.connection_info(sandbox.record), **target}


def _diff_options() -> DiffRequest:
    """Read from the query which two states to compare, and how to report the differences."""
    repository = request.args.get("repo")
    if repository is not None and "path" in request.args:
        raise InvalidRequest("give path or repo, not both")
    name, path = ("path", request.args.get("path") or "/") if repository is None else ("repo", repository)
    if not path.startswith("/") or "\0" in path or len(path.encode()) > _MAX_PATH_BYTES:
        raise InvalidRequest(
            f"{name} must be absolute, and at most {_MAX_PATH_BYTES} bytes, not {shown(path)}"
        )
    return DiffRequest(
        request.args.get("from") or START,
        request.args.get("to") or NOW,
        ("/" + posixpath.normpath(path).lstrip("/"),),
        cast(DiffFormat, query_choice("format", get_args(DiffFormat))),
        bounded_query("limit", MAX_CHANGES),
        bounded_query("maxBytes", MAX_DIFF_BYTES),
        query_choice("memory", ("true", "false")) == "true",
        query_choice("scope", ("sandbox", "lineage")) == "lineage",
        query_choice("unsafePaths", ("false", "true")) == "true",
        repository is not None,
    )


def change_entry(change: FileChange, prefix: str = "") -> dict[str, object]:
    path = change.path.removeprefix(prefix)
    fields = {"path": printable(path), "kind": change.kind, "type": change.type}
    if fields["path"] != path:
        # The path is not UTF-8, so also send its exact bytes.
        fields["pathBase64"] = base64.b64encode(os.fsencode(path)).decode()
    return {**fields, "size": change.size, "mode": change.mode}


@routes.get("/sandboxes/<id>/diff")
async def diff(id: str) -> Response:
    options, comparer = _diff_options(), cast(DiffService, current_app.extensions["comparer"])
    answer = await comparer.diff(await node().get(id), options)
    found, prefix = answer.comparison, f"{options.paths[0].rstrip('/')}/" if options.in_repository else ""
    if options.format == "json":
        changes = [change_entry(change, prefix) for change in found.changes]
        response = jsonify(changes=changes, truncated=found.truncated)
    else:
        response = Response(answer.content, content_type=_CONTENT_TYPES[options.format])
        response.headers["X-Content-Type-Options"] = "nosniff"
    response.headers["X-Diff-Truncated"] = str(found.truncated).lower()
    return response


def lineage_entry(point: Point) -> dict[str, object]:
    """Return a point as an entry of the `nodes` list in the reply of the lineage route."""
    fields = {"id": point.id, "kind": point.kind, **_point_fields(point), "deleted": point.deleted}
    content, has_memory = point.content, bool(point.content and point.content.memory)
    if point.kind == "sandbox":
        if sandbox := node().find(point.id):
            content = sandbox.record.snapshot
            has_memory = sandbox.is_running or bool(content.memory)
        fields |= {"startID": point.start, "state": sandbox.record.status if sandbox else "starting"}
    if content:
        fields["content"] = {
            "hasMemory": has_memory,
            "cpuCount": content.vcpus or 0,
            "memoryMB": content.memory_mib or 0,
        }
    if point.build:
        fields["buildID"] = point.build
    return fields


@routes.get("/sandboxes/<id>/lineage")
async def lineage(id: str) -> ResponseReturnValue:
    points = list(islice(node().lineage.tree((await node().get(id)).id), MAX_LINEAGE_POINTS + 1))
    nodes = list(map(lineage_entry, points[:MAX_LINEAGE_POINTS]))
    return {"sandboxID": id, "nodes": nodes, "truncated": len(points) > MAX_LINEAGE_POINTS}
