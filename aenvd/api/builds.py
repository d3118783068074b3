"""The routes that build a template."""

from quart import Blueprint, Response, current_app, request
from quart.typing import ResponseReturnValue

from aenvd.api import recipes
from aenvd.api.failures import printable
from aenvd.api.requests import PAGE_LIMIT, body, builder, node, query_number, timestamp
from aenvd.image.builds import Build, Line
from aenvd.snap.catalog import DEFAULT_TAG, check_tag, split_reference
from aenvd.tasks import in_thread

routes = Blueprint("builds", __name__)

_LINES_WITH_A_FAILURE = 10


@routes.post("/v3/templates")
async def request_build() -> ResponseReturnValue:
    asked = await body(recipes.NewBuild)
    reference = asked.name or asked.alias
    name, tag = split_reference(reference)
    tags = dict.fromkeys([*[tag] * (":" in reference), *map(check_tag, asked.tags)] or [DEFAULT_TAG])
    sizes = (recipes.in_bytes(asked.disk_mib), recipes.in_bytes(asked.least_free_mib) or 0)
    build = Build(name, tuple(tags), asked.vcpus, asked.memory_mib, *sizes)
    await builder().request(build)
    names = {"names": [name], "aliases": [name], "tags": list(tags)}
    return {"templateID": build.template_id, "buildID": build.id, "public": False, **names}, 202


@routes.get("/templates/<id>/files/<hash>")
async def upload_link(id: str, hash: str) -> ResponseReturnValue:
    name = recipes.files_upload(hash)
    scheme = "https" if request.headers.get("X-Forwarded-Proto") == "https" else request.scheme
    url = f"{scheme}://{request.host}{current_app.extensions['archives'].signed_path(name)}"
    return {"present": await in_thread(node().host.store.uploads.has, name), "url": url}, 201


@routes.post("/v2/templates/<id>/builds/<build_id>")
async def start_build(id: str, build_id: str) -> Response:
    await builder().start(id, build_id, (await body(recipes.StartBuild)).as_recipe())
    return Response(b"", status=202)


def _entry(line: Line) -> dict[str, str]:
    level = "error" if line.failed else "info"
    return {
        "timestamp": timestamp(line.at),
        "level": level,
        "message": printable(line.text),
        "step": line.step,
    }


def _page(build: Build, offset: str) -> list[dict[str, str]]:
    start = query_number(offset, 0)
    limit = min(query_number("limit", PAGE_LIMIT), PAGE_LIMIT)
    return [_entry(line) for line in build.log[start : start + limit]]


@routes.get("/templates/<id>/builds/<build_id>/status")
async def build_status(id: str, build_id: str) -> ResponseReturnValue:
    build = await builder().status(id, build_id)
    entries = _page(build, "logsOffset")
    shape: dict[str, object] = {
        "templateID": id,
        "buildID": build.id,
        "status": build.status,
        "logs": [entry["message"] for entry in entries],
        "logEntries": entries,
    }
    if build.status == "error":
        cause = _entry(build.log[-1])
        context = [_entry(line) for line in build.log[-_LINES_WITH_A_FAILURE:] if line.step == cause["step"]]
        shape["reason"] = {"message": cause["message"], "step": cause["step"], "logEntries": context}
    return shape


@routes.get("/templates/<id>/builds/<build_id>/logs")
async def build_logs(id: str, build_id: str) -> ResponseReturnValue:
    return {"logs": _page(await builder().status(id, build_id), "offset")}
