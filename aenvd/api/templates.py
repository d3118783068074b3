"""The routes that list, name, tag, push and delete templates."""

from itertools import islice

from attrs import evolve
from quart import Blueprint, Response, jsonify, request
from quart.typing import ResponseReturnValue

from aenvd.api import recipes
from aenvd.api.requests import (
    body,
    builder,
    no_content,
    node,
    page,
    page_size,
    page_start,
    query_list,
    timestamp,
)
from aenvd.api.shapes import ENVD_VERSION
from aenvd.errors import InvalidRequest, NotFound
from aenvd.files import MIB
from aenvd.image.push import push
from aenvd.sandbox.templates import BASE, find_template
from aenvd.sandbox.variants import sized
from aenvd.snap.catalog import INDEX, Template, check_tag, id_for_name, is_id
from aenvd.snap.manifest import Snapshot
from aenvd.strict import shown
from aenvd.tasks import in_abandoned_thread, in_thread

routes = Blueprint("templates", __name__)

_UNPAGED_LIMIT = 1000


def _sizes(build: Snapshot) -> dict[str, object]:
    build = sized(node().host, build)
    return {
        "buildID": build.id,
        "cpuCount": build.vcpus,
        "memoryMB": build.memory_mib,
        "diskSizeMB": build.disks[0].size // MIB,
        "envdVersion": ENVD_VERSION,
    }


def _build_shape(template: Template, build: Snapshot) -> dict[str, object]:
    times = dict.fromkeys(["createdAt", "updatedAt", "finishedAt"], timestamp(build.created_at))
    tags = [tag for tag, id in template.tags.items() if id == build.id]
    return {**_sizes(build), **times, "status": "ready", "tags": tags}


def _shape(template: Template) -> dict[str, object]:
    """With the fields of both of E2B's generations."""
    names, usual = (
        [template.name] if template.name else [],
        template.builds[template.tags[template.usual_tag]],
    )
    return {
        **_sizes(usual),
        "templateID": template.id,
        "names": names,
        "aliases": names,
        "public": template.public,
        "createdAt": timestamp(template.created_at),
        "updatedAt": timestamp(template.updated_at),
        "createdBy": None,
        # E2B's clients need these two, and aenvd does not count.
        "lastSpawnedAt": None,
        "spawnCount": 0,
        "buildCount": len(template.builds),
        "buildStatus": "ready",
        "isDefault": template.name == BASE,
        "defaultBuild": _build_shape(template, usual),
    }


async def _find(reference: str) -> tuple[Template, str]:
    return await find_template(node().host.store, reference)


@routes.get("/templates")
@routes.get("/v2/templates")
async def list_all() -> Response:
    size = _UNPAGED_LIMIT if request.path == "/templates" and "limit" not in request.args else page_size()
    search = request.args.get("search", "").lower()
    scan = node().host.store.catalog.scan("template", None, page_start(INDEX))
    matching = (row for row in scan if search in f"{row[1].name} {row[1].id}".lower())
    found = await in_abandoned_thread(list, islice(matching, size + 1))
    return page([(key, _shape(template)) for key, template in found], size)


@routes.get("/templates/<path:reference>")
@routes.get("/v2/templates/<path:reference>")
async def describe(reference: str) -> ResponseReturnValue:
    template, _ = await _find(reference)
    return {**_shape(template), "builds": [_build_shape(template, each) for each in template.builds.values()]}


@routes.get("/templates/<path:reference>/builds")
async def list_builds(reference: str) -> Response:
    """Those that have a tag, and the others of the last week."""
    template = await in_thread(node().host.store.catalog.find, reference)
    id = template.id if template else reference if is_id(reference) else id_for_name(reference)
    usual = node().host.config.machine
    shapes = {
        build.id: {
            "buildID": build.id,
            "status": build.status,
            "createdAt": timestamp(build.created_at),
            "updatedAt": timestamp(build.updated_at),
            "cpuCount": build.vcpus or usual.vcpu_count,
            "memoryMB": build.memory_mib or usual.mem_size_mib,
            "tags": [],
        }
        for build in await in_thread(builder().builds.of_template, id)
    }
    if template:
        shapes |= {id: _build_shape(template, build) for id, build in template.builds.items()}
    if not shapes:
        raise NotFound(f"template {shown(reference)} was not found")
    statuses = query_list("status")
    after = page_start("build ")
    rows = [(f"build {shape['createdAt']} {id}", shape) for id, shape in shapes.items()]
    wanted = [
        row
        for row in rows
        if (not after or row[0] < after) and (not statuses or row[1]["status"] in statuses)
    ]
    return page(sorted(wanted, reverse=True), page_size())


@routes.get("/templates/aliases/<path:reference>")
async def resolve_name(reference: str) -> ResponseReturnValue:
    template, tag = await _find(reference)
    if ":" in reference and not template.build(tag):
        raise NotFound(f"template {shown(reference)} was not found")
    return {"templateID": template.id, "public": template.public}


@routes.patch("/templates/<path:reference>")
@routes.patch("/v2/templates/<path:reference>")
async def update(reference: str) -> ResponseReturnValue:
    asked, (template, _) = await body(recipes.UpdateTemplate), await _find(reference)
    if (public := asked.public) is not None:
        await in_thread(
            node().host.store.catalog.amend, template.id, lambda each: evolve(each, public=public)
        )
    return {"names": _shape(template)["names"]}


@routes.delete("/templates/<path:reference>")
async def delete(reference: str) -> Response:
    if deleted := await node().delete_template(reference):
        await in_thread(builder().builds.forget, deleted.id)
    return no_content()


@routes.get("/templates/<path:reference>/tags")
async def list_tags(reference: str) -> Response:
    template, _ = await _find(reference)
    return jsonify(
        [
            {"tag": tag, "buildID": id, "createdAt": timestamp(template.builds[id].created_at)}
            for tag, id in template.tags.items()
        ]
    )


async def _to_retag(reference: str, tags: tuple[str, ...]) -> tuple[Template, str]:
    template, tag = await _find(reference)
    if not [check_tag(each) for each in tags]:
        raise InvalidRequest("tags must not be empty")
    return template, tag


@routes.post("/templates/tags")
async def assign_tags() -> ResponseReturnValue:
    asked = await body(recipes.AssignTags)
    template, target = await _to_retag(asked.target, asked.tags)
    changed = await in_thread(node().host.store.catalog.add_tags, template.id, target, asked.tags)
    return {"buildID": changed.tags[asked.tags[0]], "tags": list(asked.tags)}, 201


@routes.delete("/templates/tags")
async def remove_tags() -> Response:
    asked, store = await body(recipes.RemoveTags), node().host.store
    template, _ = await _to_retag(asked.name, asked.tags)
    await in_thread(store.catalog.remove_tags, template.id, asked.tags)
    await store.free_space()
    return no_content()


@routes.post("/snapshots/<path:reference>/push")
async def push_disk(reference: str) -> ResponseReturnValue:
    asked = await body(recipes.Push)
    login = await in_abandoned_thread(asked.credentials.login()) if asked.credentials else None
    return {
        "imageRef": await push(node(), reference, asked.image, login, allow_unsynced=asked.allow_unsynced)
    }, 201
