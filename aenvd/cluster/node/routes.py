"""A node's internal routes, under /cluster/. Only other roles call them, with the cluster secret."""

import re
from itertools import islice

from attrs import asdict, evolve
from quart import Blueprint, Response, current_app, jsonify, request

from aenvd import metrics
from aenvd._util import serialization
from aenvd._util.tasks import in_thread
from aenvd.api.control.context import node
from aenvd.api.control.routes.sandbox.branching import MAX_LINEAGE_POINTS, lineage_entry
from aenvd.api.control.routes.sandbox.sandboxes import fork_entry
from aenvd.api.envd.signatures import find_signer
from aenvd.callers import DEFAULT_TEAM
from aenvd.cluster.node.move_in import Arrivals, Offer, RemoteFork, Terms
from aenvd.cluster.node.placement_needs import needs_of
from aenvd.cluster.rpc.messages import Message, Needs, decode
from aenvd.errors import InvalidRequest, NotFound
from aenvd.node.lineage_points import find_in_tree, lend_point
from aenvd.node.lost_points import recovery_records
from aenvd.node.node import Node
from aenvd.node.team_usage import usage_here
from aenvd.proxy.exchange import parse_json
from aenvd.sandbox.template.lookup import find_template
from aenvd.sandbox.template.memory_images import memory_image_key, with_machine_size
from aenvd.snap.repo.blobs import CHUNK_SIZE

PREFIX = "/cluster/"
BODY_LIMIT = 256 << 20

routes = Blueprint("cluster", __name__, url_prefix=PREFIX)

_MAX_READ = 16 << 20


def _arrivals() -> Arrivals:
    found: Arrivals = current_app.extensions["arrivals"]
    return found


def _as_team() -> Node:
    """Here `node()` finds every team's sandboxes, and the default team's templates."""
    return node().for_team(request.args.get("team", DEFAULT_TEAM))


async def _message(kind: type[Message]) -> Message:
    return decode(kind, await request.get_json(force=True))


@routes.get("needs")
async def needs() -> Response:
    """What a template's sandboxes need of a node. A gateway passes this to the scheduler with a create."""
    host = _as_team().host
    template, tag = await find_template(host.store, request.args.get("template", ""))
    if (build := template.build(tag)) is None:
        return jsonify(asdict(Needs()))
    key = memory_image_key(host, node().vmm, build := with_machine_size(host.config, build))
    memory_image = None if build.memory else await in_thread(host.store.catalog.get_derived, key)
    return jsonify(asdict(needs_of(build, [memory_image.snapshot] if memory_image else [])))


@routes.get("roster")
async def roster() -> Response:
    """The teams and keys, for a gateway, which cannot read the repository."""
    return Response(
        serialization.to_json(await node().host.authenticator.refresh()), content_type="application/json"
    )


@routes.post("roster")
async def note_roster_change() -> Response:
    await node().quotas.renew()
    return jsonify({})


@routes.get("usage")
async def usage() -> Response:
    return jsonify(asdict(await usage_here(_as_team())))


@routes.post("terms")
async def check_terms() -> Response:
    """Succeed if this node could take a sandbox on the given Terms."""
    await _arrivals().check(await _message(Terms))
    return jsonify({})


@routes.post("handoffs/<id>")
async def decide(id: str) -> Response:
    """Answer a handoff. The body is the Offer, or is empty if the source only wants the answer."""
    offer = await _message(Offer) if await request.get_data() else None
    return jsonify(refusal=await _arrivals().decide(id, offer))


@routes.post("litters")
async def start_fork_children() -> Response:
    """Start children of a fork whose parent is on another node, and return the outcome of each."""
    return jsonify(list(map(fork_entry, await _arrivals().start_fork_children(await _message(RemoteFork)))))


@routes.get("trees/<root>")
async def tree(root: str) -> Response:
    """This node's part of the lineage tree that contains the point `root`, for a gateway to merge."""
    points = node().lineage.tree_around(root) if root in node().lineage else iter(())
    return jsonify(list(map(lineage_entry, islice(points, MAX_LINEAGE_POINTS + 1))))


@routes.post("trees/<root>/durable")
async def durable_tree(root: str) -> Response:
    """The tree's durable points, and their ancestors. The body lists the sandboxes to leave out."""
    records = await recovery_records(node(), root, set(await _message(list[str])))
    points = {point.id: point for each in records for point in (*each.ancestry, *each.checkpoints)}
    return jsonify(list(map(lineage_entry, islice(points.values(), MAX_LINEAGE_POINTS + 1))))


@routes.get("trees/<root>/points/<id>")
async def has_point(root: str, id: str) -> Response:
    point = find_in_tree(node().lineage, root, id)
    return jsonify(isKnown=bool(point), hasContent=bool(point and (point.content or point.kind == "sandbox")))


@routes.post("trees/<root>/points/<id>")
async def upload_point(root: str, id: str) -> Response:
    """Upload a point for another node, and answer with its ancestors and the point."""
    points = await lend_point(_as_team(), root, id)
    return Response(serialization.to_json(points), content_type="application/json")


@routes.get("lines/<build>")
async def ancestry(build: str) -> Response:
    """The point at which a snapshot's build was taken, and its ancestors, without their contents."""
    id = node().lineage.point_of_build(build)
    points = [evolve(each, content=None) for each in node().lineage.export([id] if id else [])]
    return Response(serialization.to_json(points), content_type="application/json")


@routes.get("mounts/<volume>")
async def users_of(volume: str) -> Response:
    """A list with the ID of one sandbox that has the volume mounted, or an empty list."""
    records = node().index.records()
    return jsonify(
        [each.id for each in records if any(mount.id == volume for mount in each.options.volumes)][:1]
    )


@routes.get("histories/<id>")
async def history_of(id: str) -> Response:
    """A list with how often the sandbox had moved when this node last had it, or an empty list."""
    summary = await node().history.summary(id)
    return jsonify([summary.moves] if summary else [])


@routes.post("signers")
async def signers() -> Response:
    """A list with the ID of this node's sandbox whose token signed a file URL, or an empty list."""
    asked = parse_json(await request.get_data())
    id = await find_signer(asked["method"], asked["query"], node().token_search)
    return jsonify([id] if id else [])


@routes.get("blobs/<name>")
async def read_blob(name: str) -> Response:
    """Serve a range of a layer to a peer, if this node already has those bytes.

    Nothing is fetched for the peer, since the peer can read the repository itself.
    """
    span = re.fullmatch(r"bytes=(\d{1,15})-(\d{1,15})", request.headers.get("Range", ""))
    store = node().host.store
    if not node().host.config.p2p.enabled:
        raise NotFound("p2p.enabled is off on this node")
    start, length = (int(span[1]), int(span[2]) + 1 - int(span[1])) if span else (0, 0)
    if start % CHUNK_SIZE or not 0 < length <= _MAX_READ:
        raise InvalidRequest(f"Range must start at a multiple of {CHUNK_SIZE}, and span at most {_MAX_READ}")
    if (data := await in_thread(store.reader.read_without_fetching, name, start, length)) is None:
        raise NotFound("this node does not have those bytes")
    metrics.PEER_BYTES.inc(length)
    headers = {"Content-Range": f"bytes {start}-{start + length - 1}/*"}
    return Response(data, 206, headers, content_type="application/octet-stream")
