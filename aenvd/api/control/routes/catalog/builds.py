"""The routes that build a template."""

from collections.abc import Sequence
from itertools import islice

from quart import Blueprint, Response, current_app, request
from quart.typing import ResponseReturnValue

from aenvd._util.tasks import in_thread
from aenvd.api.control import responses
from aenvd.api.control.access import for_teams, for_writers
from aenvd.api.control.context import body, builder, caller, node
from aenvd.api.control.idempotency import idempotent
from aenvd.api.control.paging import PAGE_LIMIT, page, page_size, page_start
from aenvd.api.control.query import query_choice, query_number
from aenvd.api.formatting import printable, timestamp
from aenvd.api.schema import template_bodies
from aenvd.image.build.status import Build, LogLine
from aenvd.node.team_usage import check_storage
from aenvd.snap.repo.catalog import DEFAULT_TAG, Catalog, check_tag, split_reference

routes = Blueprint("builds", __name__)

_FAILURE_CONTEXT_LINES = 10
_FAR_FUTURE = 10**14
_POSITION_PREFIX = "saved "


@routes.post("/v3/templates")
@for_teams
@idempotent
async def request_build() -> ResponseReturnValue:
    params = await body(template_bodies.NewBuild)
    reference = params.name or params.alias
    name, tag = split_reference(reference)
    tag_in_name = [tag] if ":" in reference else []
    tags = dict.fromkeys([*tag_in_name, *map(check_tag, params.tags)] or [DEFAULT_TAG])
    sizes = (template_bodies.in_bytes(params.disk_mib), template_bodies.in_bytes(params.min_free_mib) or 0)
    build = Build(name, tuple(tags), params.vcpus, params.memory_mib, *sizes, team=caller().team)
    await builder().request(build)
    names = {"names": [name], "aliases": [name], "tags": list(tags)}
    return {"templateID": build.template_id, "buildID": build.id, "public": False, **names}, 202


@routes.get("/templates/<id>/files/<hash>")
@for_writers
async def upload_link(id: str, hash: str) -> ResponseReturnValue:
    """Tell whether a COPY step's files are stored already, and give a URL for uploading them."""
    name = template_bodies.files_upload(hash)
    await check_storage(node(), may_be_stale=True)
    scheme = "https" if request.headers.get("X-Forwarded-Proto") == "https" else request.scheme
    url = f"{scheme}://{request.host}{current_app.extensions['archives'].signed_path(name, caller())}"
    return {"present": await in_thread(node().host.store.uploads.has, name), "url": url}, 201


@routes.post("/v2/templates/<id>/builds/<build_id>")
@for_teams
@idempotent
async def start_build(id: str, build_id: str) -> Response:
    await builder().start(caller().team, id, build_id, (await body(template_bodies.StartBuild)).as_recipe())
    return Response(b"", status=202)


def _listed(catalog: Catalog, build: Build) -> dict[str, object]:
    """A build's record stays "ready" when its tags move on, so the catalog is asked what became of it."""
    tags: list[str] = []
    is_kept = False
    if build.status == "ready" and (template := catalog.get(build.template_id)):
        tags = [tag for tag, id in template.tags.items() if id == build.id]
        is_kept = bool(tags) or any(kept.snapshot.id == build.id for kept in catalog.untagged(template))
    return {
        **responses.build(build),
        "tags": tags,
        "isKept": is_kept,
    }


@routes.get("/builds")
@for_teams
async def list_latest() -> Response:
    size, catalog = page_size(), node().host.store.catalog
    found = (
        builder().builds(caller().team).latest(page_start(_POSITION_PREFIX).removeprefix(_POSITION_PREFIX))
    )
    rows = ((_POSITION_PREFIX + position, _listed(catalog, build)) for position, build in found)
    return page(await in_thread(list, islice(rows, size + 1)), size)


def _entry(line: LogLine) -> dict[str, str]:
    level = "error" if line.failed else "info"
    return {
        "timestamp": timestamp(line.at),
        "level": level,
        "message": printable(line.text),
        "step": line.step,
    }


def _page(lines: Sequence[LogLine], offset_parameter: str) -> list[dict[str, str]]:
    """Return the log lines that the query's `level`, `limit` and offset parameter select."""
    if query_choice("level", ("debug", "info", "warn", "error")) in ("warn", "error"):
        lines = [line for line in lines if line.failed]
    start = query_number(offset_parameter, 0)
    limit = min(query_number("limit", PAGE_LIMIT), PAGE_LIMIT)
    return [_entry(line) for line in lines[start : start + limit]]


@routes.get("/templates/<id>/builds/<build_id>/status")
@for_teams
async def build_status(id: str, build_id: str) -> ResponseReturnValue:
    build = await builder().status(caller().team, id, build_id)
    entries = _page(build.log, "logsOffset")
    fields: dict[str, object] = {
        "templateID": id,
        "buildID": build.id,
        "status": build.status,
        "logs": [entry["message"] for entry in entries],
        "logEntries": entries,
    }
    if build.status == "error":
        cause = _entry(build.log[-1])
        context = [_entry(line) for line in build.log[-_FAILURE_CONTEXT_LINES:] if line.step == cause["step"]]
        fields["reason"] = {"message": cause["message"], "step": cause["step"], "logEntries": context}
    return fields


@routes.get("/templates/<id>/builds/<build_id>/logs")
@for_teams
async def build_logs(id: str, build_id: str) -> ResponseReturnValue:
    """Return a build's log from `cursor`, a Unix time in milliseconds.

    E2B's `source` parameter is ignored, because an aenvd build has only one log.
    """
    log = (await builder().status(caller().team, id, build_id)).log
    if query_choice("direction", ("forward", "backward")) == "forward":
        cursor = query_number("cursor", 0)
        lines = [line for line in log if int(line.at.timestamp() * 1000) >= cursor]
    else:
        cursor = query_number("cursor", _FAR_FUTURE)
        lines = [line for line in reversed(log) if int(line.at.timestamp() * 1000) <= cursor]
    return {"logs": _page(lines, "offset")}
