"""The route that lists the layers of a template's build, and how much of each is stored on this node."""

from collections.abc import Iterator

from quart import Blueprint
from quart.typing import ResponseReturnValue

from aenvd._util.tasks import in_thread
from aenvd._util.validation import shown
from aenvd.api.control.access import for_teams
from aenvd.api.control.context import node
from aenvd.errors import NotFound
from aenvd.sandbox.template.lookup import find_template
from aenvd.sandbox.template.memory_images import memory_image_key, with_machine_size
from aenvd.snap.format.manifest import Blob, Snapshot
from aenvd.snap.remote.read_context import ReadContext
from aenvd.snap.remote.sources import DEFAULT_READ_TIMEOUT
from aenvd.snap.store.store import Store

routes = Blueprint("layers", __name__)


def _layer(store: Store, kind: str, blob: Blob) -> dict[str, object]:
    if store.reader.locate(blob).path:
        source, cached = "local", blob.size
    else:
        source = "registry" if blob.registry else "repository"
        cached = store.sources.remote(blob, ReadContext(DEFAULT_READ_TIMEOUT)).cached_bytes()
    return {
        "digest": blob.name,
        "kind": kind,
        "source": source,
        "sizeBytes": blob.size,
        "cachedBytes": cached,
    }


def _layers(store: Store, snapshot: Snapshot) -> Iterator[dict[str, object]]:
    for index, disk in enumerate(snapshot.disks):
        yield from (_layer(store, "drive" if index else "disk", blob) for blob in disk.layers)
    if snapshot.memory:
        yield from (_layer(store, "memory", blob) for blob in snapshot.memory.layers)


@routes.get("/templates/<id>/builds/<build_id>/layers")
@for_teams
async def list_layers(id: str, build_id: str) -> ResponseReturnValue:
    host = node().host
    template, _ = await find_template(host.store, id)
    if (build := template.build(build_id)) is None:
        untagged = await in_thread(host.store.catalog.untagged, template)
        build = next((kept.snapshot for kept in untagged if kept.snapshot.id == build_id), None)
    if build is None:
        raise NotFound(f"build {shown(build_id)} of template {shown(id)} was not found")
    has_memory = bool(build.memory)
    # A build with no saved memory starts from a memory image. List that image's layers, if it has been made.
    if not has_memory:
        key = memory_image_key(host, node().vmm, with_machine_size(host.config, build))
        memory_image = await in_thread(host.store.catalog.get_derived, key)
        build = memory_image.snapshot if memory_image else build
    return {
        "nodeID": host.claim.node_id,
        "hasMemory": has_memory,
        "layers": await in_thread(list, _layers(host.store, build)),
    }
