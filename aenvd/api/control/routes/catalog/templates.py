"""The routes that list, name, tag, push and delete templates."""

from functools import partial
from itertools import islice
from typing import Any, get_args

from attrs import evolve
from quart import Blueprint, Response, jsonify, request
from quart.typing import ResponseReturnValue

from aenvd._util.files import MIB
from aenvd._util.tasks import in_abandoned_thread, in_thread
from aenvd._util.validation import shown
from aenvd.api.control.access import for_teams
from aenvd.api.control.context import body, builder, no_content, node
from aenvd.api.control.idempotency import idempotent
from aenvd.api.control.paging import NEXT_TOKEN_HEADER, next_token, page, page_size, page_start
from aenvd.api.control.query import query_list
from aenvd.api.control.responses import ENVD_VERSION
from aenvd.api.formatting import timestamp
from aenvd.api.schema import template_bodies
from aenvd.errors import Conflict, InvalidRequest, NotFound
from aenvd.image.build.status import Build, Status
from aenvd.image.push import push
from aenvd.image.runtime import runtime_of
from aenvd.node.snapshots import delete_template
from aenvd.sandbox.template.lookup import find_template, lease_template
from aenvd.sandbox.template.memory_images import with_machine_size
from aenvd.snap.format.manifest import Snapshot
from aenvd.snap.repo.catalog import BASE, DEFAULT_TAG, Template, check_tag, is_id
from aenvd.snap.repo.layout import INDEX

routes = Blueprint("templates", __name__)

JsonObject = dict[str, Any]

_UNPAGED_LIMIT = 1000
_POSITION_PREFIX = "build "


def _sizes(build: Snapshot) -> dict[str, object]:
    build = with_machine_size(node().host.config, build)
    return {
        "buildID": build.id,
        "cpuCount": build.vcpus,
        "memoryMB": build.memory_mib,
        "diskSizeMB": build.disks[0].size // MIB,
        "envdVersion": ENVD_VERSION,
    }


def _build_json(template: Template, build: Snapshot) -> JsonObject:
    times = dict.fromkeys(["createdAt", "updatedAt", "finishedAt"], timestamp(build.created_at))
    tags = [tag for tag, id in template.tags.items() if id == build.id]
    return {**_sizes(build), **times, "status": "ready", "tags": tags}


def _names(template: Template) -> list[str]:
    """The name by which the caller's team can find it."""
    if not template.name:
        return []
    if template.is_base or node().host.store.catalog.owns(template):
        return [template.name]
    owner = node().host.authenticator.roster.teams.get(template.team)
    return [f"{owner.name}/{template.name}"] if owner else []


def _template_json(template: Template, tag: str | None = None) -> dict[str, object]:
    """Describe a template, with the fields that E2B's /templates and /v2/templates each promise."""
    names, build = _names(template), template.build(tag or template.default_tag)
    if build is None:
        raise NotFound(f"template {template.name or template.id} has no build tagged {tag!r}")
    return {
        **_sizes(build),
        "templateID": template.id,
        "names": names,
        "aliases": names,
        "public": template.public,
        "createdAt": timestamp(template.created_at),
        "updatedAt": timestamp(template.updated_at),
        "createdBy": None,
        # E2B's clients require these two fields, but aenvd does not count a template's starts.
        "lastSpawnedAt": None,
        "spawnCount": 0,
        "buildCount": len(template.builds),
        "buildStatus": "ready",
        "isDefault": template.is_base,
        "isOwn": node().host.store.catalog.owns(template),
        "defaultBuild": _build_json(template, build),
    }


async def _find(reference: str) -> tuple[Template, str]:
    return await find_template(node().host.store, reference)


async def _unfinished_builds(name_or_id: str) -> list[Build]:
    """Return a template's unfinished builds.

    Call this before reading the template. In the other order, a build that finishes between the two reads
    would be in neither result.
    """
    return await in_thread(builder().builds(node().team).in_progress, name_or_id)


@routes.get("/templates")
@routes.get("/v2/templates")
@for_teams
async def list_all() -> Response:
    size = _UNPAGED_LIMIT if request.path == "/templates" and "limit" not in request.args else page_size()
    search = request.args.get("search", "").lower()
    scan = node().host.store.catalog.scan("template", None, page_start(INDEX))
    matching = (row for row in scan if search in f"{row[1].name} {row[1].id}".lower())
    found = await in_abandoned_thread(list, islice(matching, size + 1))
    return page([(key, _template_json(template)) for key, template in found], size)


@routes.get("/templates/<path:reference>")
@routes.get("/v2/templates/<path:reference>")
@for_teams
async def describe(reference: str) -> Response:
    template, tag = await _find(reference)
    summary = _template_json(template, tag if ":" in reference else None)
    builds = [
        (_position(entry), entry) for entry in map(partial(_build_json, template), template.builds.values())
    ]
    rows = _newest_first(builds)
    size = page_size() if request.args.get("limit") else len(rows)
    described = template.build(tag if ":" in reference else template.default_tag)
    assert described
    listed = [fields for _, fields in rows[:size]]
    response = jsonify({**summary, "imageConfig": runtime_of(described), "builds": listed})
    if len(rows) > size:
        response.headers[NEXT_TOKEN_HEADER] = next_token(rows[size - 1][0])
    return response


def _position(build: JsonObject) -> str:
    return f"{_POSITION_PREFIX}{build['createdAt']} {build['buildID']}"


def _newest_first(rows: list[tuple[str, JsonObject]]) -> list[tuple[str, JsonObject]]:
    """Sort (position, build) rows newest first, and drop the rows before the requested page."""
    after = page_start(_POSITION_PREFIX)
    return sorted((row for row in rows if not after or row[0] < after), reverse=True)


def _unfinished_build_json(build: Build) -> JsonObject:
    defaults = node().host.config.machine
    return {
        "buildID": build.id,
        "status": build.status,
        "createdAt": timestamp(build.created_at),
        "updatedAt": timestamp(build.updated_at),
        "cpuCount": build.vcpus or defaults.vcpu_count,
        "memoryMB": build.memory_mib or defaults.mem_size_mib,
        "tags": [] if build.status == "error" else list(build.tags),
    }


@routes.get("/templates/<path:reference>/builds")
@for_teams
async def list_builds(reference: str) -> Response:
    """List a template's tagged builds, plus any untagged, unfinished or failed builds under a week old."""
    catalog = node().host.store.catalog
    template = await in_thread(catalog.find, reference)
    if template:
        id = template.id
    elif is_id(reference):
        id = reference
    else:
        id = catalog.id_for(reference)
    recorded = await in_thread(builder().builds(node().team).of_template, id)
    descriptions = {build.id: _unfinished_build_json(build) for build in recorded if build.status != "ready"}
    # Read the template again. A build is committed before it is recorded as ready, so only a read made after
    # `recorded` is sure to include every ready build.
    if template := await in_thread(catalog.get, id):
        descriptions |= {id: _build_json(template, build) for id, build in template.builds.items()}
        for kept in await in_thread(catalog.untagged, template):
            expiry = {"expiresAt": kept.kept_until and timestamp(kept.kept_until)}
            descriptions[kept.snapshot.id] = _build_json(template, kept.snapshot) | expiry
    if not descriptions:
        raise NotFound(f"template {shown(reference)} was not found")
    statuses, tags = {*query_list("statuses"), *query_list("status")} - {""}, set(query_list("tags")) - {""}
    if unknown := statuses - set(get_args(Status)):
        raise InvalidRequest(
            f"a status must be one of {', '.join(get_args(Status))}, not {shown(min(unknown))}"
        )
    wanted = [
        (_position(fields), fields)
        for fields in descriptions.values()
        if (not statuses or fields["status"] in statuses) and (not tags or tags.intersection(fields["tags"]))
    ]
    return page(_newest_first(wanted), page_size())


@routes.get("/templates/aliases/<path:reference>")
@for_teams
async def resolve_name(reference: str) -> ResponseReturnValue:
    under_way = await _unfinished_builds(reference)
    try:
        template, tag = await _find(reference)
    except NotFound:
        # The template does not exist yet, but the Harbor harness needs its ID to follow the first build of
        # `name:tag`. Builds of the default tag are left out, because a client that builds a plain `name` asks
        # this route whether the template is ready to use.
        if not (tagged := [build for build in under_way if DEFAULT_TAG not in build.tags]):
            raise
        return {"templateID": tagged[0].template_id, "public": False}
    if ":" in reference and not template.build(tag):
        raise NotFound(f"template {shown(reference)} was not found")
    return {"templateID": template.id, "public": template.public}


@routes.patch("/templates/<path:reference>")
@routes.patch("/v2/templates/<path:reference>")
@for_teams
async def update(reference: str) -> ResponseReturnValue:
    params, (template, _) = await body(template_bodies.UpdateTemplate), await _find(reference)
    node().host.store.catalog.check_owns(template)
    can_be_shared = template.kind != "snapshot"
    # With one team there is nobody to share with, so a snapshot's flag is only stored.
    if params.public and not can_be_shared and (await node().host.authenticator.recent()).has_several_teams:
        raise InvalidRequest(
            "a snapshot cannot be shared, since its sandboxes join its lineage; build a template from it"
        )
    if (public := params.public) is not None:
        await in_thread(
            node().host.store.catalog.update_existing,
            template.id,
            lambda stored: evolve(stored, public=public, shared=public and can_be_shared),
        )
    return {"names": _template_json(template)["names"]}


@routes.delete("/templates/<path:reference>")
@for_teams
async def delete(reference: str) -> Response:
    builds, (name, colon, tag) = builder().builds(node().team), reference.partition(":")
    cancelled = [build.id for build in await in_thread(builds.cancel, name, tag if colon else None)]
    try:
        template, left = await delete_template(node(), reference)
    except NotFound:
        if not cancelled:
            raise
        return no_content()
    if left is None:
        await in_thread(builds.forget_ended, template.id, keep=cancelled)
    else:
        await in_thread(builds.forget, template.id, template.builds.keys() - left.builds.keys())
    return no_content()


@routes.get("/templates/<path:reference>/tags")
@for_teams
async def list_tags(reference: str) -> Response:
    """List each tag with its build. A tag with no finished build shows its latest unfinished build."""
    under_way = await _unfinished_builds(reference)
    builds: dict[str, Build | Snapshot] = {tag: build for build in under_way for tag in build.tags}
    try:
        template, _ = await _find(reference)
        builds |= {tag: template.builds[id] for tag, id in template.tags.items()}
    except NotFound:
        if not builds:
            raise
    return jsonify(
        [
            {"tag": tag, "buildID": build.id, "createdAt": timestamp(build.created_at)}
            for tag, build in builds.items()
        ]
    )


def _check_tags(tags: tuple[str, ...]) -> None:
    if not tags:
        raise InvalidRequest("tags must not be empty")
    for tag in tags:
        check_tag(tag)


@routes.post("/templates/tags")
@for_teams
@idempotent
async def assign_tags() -> ResponseReturnValue:
    params, store = await body(template_bodies.AssignTags), node().host.store
    _check_tags(params.tags)
    with store.lease() as lease:  # the lease keeps an untagged build from expiring meanwhile
        template, build = await lease_template(store, params.target, lease)
        if template.name == BASE and DEFAULT_TAG in params.tags and template.build(DEFAULT_TAG) != build:
            raise InvalidRequest(f"the tag {DEFAULT_TAG} of the {BASE} template cannot be moved")
        await in_thread(store.catalog.add_tags, template.id, build.id, params.tags)
    return {"buildID": build.id, "tags": list(params.tags)}, 201


@routes.delete("/templates/tags")
@for_teams
async def remove_tags() -> Response:
    params = await body(template_bodies.RemoveTags)
    _check_tags(params.tags)
    for build in await _unfinished_builds(params.name.partition(":")[0]):
        if tags := [tag for tag in params.tags if tag in build.tags]:
            raise Conflict(
                f"a build that is under way would bring back the tag {tags[0]}; "
                f"wait for it, or delete {build.name}:{tags[0]}"
            )
    template, _ = await _find(params.name)
    if template.name == BASE and DEFAULT_TAG in params.tags:
        raise InvalidRequest(f"the tag {DEFAULT_TAG} of the {BASE} template cannot be removed")
    await in_thread(node().host.store.catalog.remove_tags, template.id, params.tags)
    return no_content()


@routes.post("/snapshots/<path:reference>/push")
@for_teams
async def push_disk(reference: str) -> ResponseReturnValue:
    params = await body(template_bodies.Push)
    login = await in_abandoned_thread(params.credentials.login()) if params.credentials else None
    return {
        "imageRef": await push(node(), reference, params.image, login, allow_unsynced=params.allow_unsynced)
    }, 201
