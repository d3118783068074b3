"""The snapshot routes. A snapshot is stored as a template, so a create takes its ID as `templateID`."""

from itertools import islice

from quart import Blueprint, Response, request
from quart.typing import ResponseReturnValue

from aenvd._util.files import MIB
from aenvd._util.tasks import in_thread
from aenvd._util.validation import shown
from aenvd.api.control.access import for_teams
from aenvd.api.control.context import body, node
from aenvd.api.control.idempotency import idempotent
from aenvd.api.control.paging import page, page_size, page_start
from aenvd.api.formatting import timestamp
from aenvd.api.schema import bodies
from aenvd.errors import NotFound
from aenvd.node.snapshots import take_snapshot
from aenvd.sandbox.template.lookup import find_template
from aenvd.snap.repo.catalog import Template
from aenvd.snap.repo.layout import INDEX

routes = Blueprint("snapshots", __name__)


def _snapshot_json(template: Template, tag: str | None = None) -> dict[str, object]:
    tag = tag or template.default_tag
    build = template.build(tag)
    assert build
    return {
        "snapshotID": f"{template.name or template.id}:{tag}",
        "buildID": build.id,
        "names": [f"{template.name}:{other_tag}" for other_tag in template.tags] if template.name else [],
        "cpuCount": build.vcpus,
        "memoryMB": build.memory_mib,
        "diskSizeMB": build.disks[0].size // MIB,
        "createdAt": timestamp(template.created_at),
        "updatedAt": timestamp(template.updated_at),
    }


async def _find(reference: str) -> tuple[Template, str | None]:
    """Return the snapshot that `reference` names, and the tag in `reference` if it has one."""
    template, tag = await find_template(node().host.store, reference)
    if template.kind != "snapshot" or (":" in reference and not template.build(tag)):
        raise NotFound(f"snapshot {shown(reference)} was not found")
    return template, tag if ":" in reference else None


@routes.post("/sandboxes/<id>/snapshots")
@idempotent
async def create(id: str) -> ResponseReturnValue:
    params, sandbox = await body(bodies.TakeSnapshot), await node().get(id)
    template, tag = await take_snapshot(node(), sandbox, params.name, params.checkpoint, memory=params.memory)
    return _snapshot_json(template, tag), 201


@routes.get("/snapshots")
@for_teams
async def list_all() -> Response:
    size, after, sandbox = page_size(), page_start(INDEX), request.args.get("sandboxID") or None
    if name := request.args.get("name"):
        try:
            template, tag = await _find(name)
        except NotFound:
            return page([], size)
        if sandbox and sandbox not in template.sandboxes:
            return page([], size)
        return page([("", _snapshot_json(template, tag))], size)
    found = await in_thread(
        list, islice(node().host.store.catalog.scan("snapshot", sandbox, after), size + 1)
    )
    return page([(key, _snapshot_json(template)) for key, template in found], size)


@routes.get("/snapshots/<path:reference>")
@for_teams
async def describe(reference: str) -> ResponseReturnValue:
    return _snapshot_json(*await _find(reference))
