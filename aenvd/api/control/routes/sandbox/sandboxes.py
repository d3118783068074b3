"""The routes that list, pause, resume, fork, change and kill sandboxes, with E2B's /v2 forms of them."""

from itertools import islice
from typing import Any

from attrs import evolve
from quart import Blueprint, Response, jsonify, request
from quart.typing import ResponseReturnValue

from aenvd.api.control import responses
from aenvd.api.control.access import for_teams
from aenvd.api.control.context import body, caller, no_content, node
from aenvd.api.control.domains import sandbox_domain
from aenvd.api.control.hang_ups import abandonment_check
from aenvd.api.control.idempotency import idempotent
from aenvd.api.control.listing import POSITION_PREFIX, matching_records, position
from aenvd.api.control.network_checks import check_changed, check_inherited, checked_policy, with_parts
from aenvd.api.control.paging import page, page_size, page_start
from aenvd.api.control.routes.sandbox.create import ON_EXPIRY, timeout_or_default
from aenvd.api.failures import failure_for
from aenvd.api.schema import bodies
from aenvd.api.schema.parsing import parse_request
from aenvd.api.schema.unknown_keys import check_network_keys
from aenvd.errors import AenvError, InvalidRequest
from aenvd.node.cluster_hooks import RemoteResult
from aenvd.node.fork import Child, fork
from aenvd.node.team_usage import check_storage
from aenvd.proxy.exchange import parse_json
from aenvd.sandbox.model import FOR_EVER, Options, Record
from aenvd.sandbox.operations.balloon import read_balloon, set_balloon
from aenvd.sandbox.operations.kill import kill
from aenvd.sandbox.operations.pause import pause
from aenvd.sandbox.operations.resume import connect
from aenvd.sandbox.operations.settings import (
    check_policy_is,
    patch_extension,
    set_policy,
    set_retention,
    set_timeout,
)
from aenvd.sandbox.sandbox import Sandbox
from aenvd.teams.tokens import token_for

routes = Blueprint("sandboxes", __name__)


@routes.get("/sandboxes")
@for_teams
async def list_running() -> Response:
    return jsonify([responses.listed(record) for record in matching_records(running_only=True)])


@routes.get("/v2/sandboxes")
@for_teams
async def list_all() -> Response:
    size = page_size()
    records = islice(matching_records(page_start(POSITION_PREFIX)), size + 1)
    return page([(position(record), responses.listed(record)) for record in records], size)


@routes.get("/sandboxes/<id>")
async def describe(id: str) -> ResponseReturnValue:
    return responses.detail((await node().get(id)).record)


@routes.delete("/sandboxes/<id>")
async def delete_sandbox(id: str) -> Response:
    await kill(await node().get(id), key=caller().key)
    return no_content()


@routes.post("/sandboxes/<id>/connect")
@routes.post("/v2/sandboxes/<id>/connect")
@routes.post("/sandboxes/<id>/resume")
async def connect_sandbox(id: str) -> ResponseReturnValue:
    params, sandbox = await body(bodies.Resume), await node().get(id)
    size = (sandbox.record.snapshot.vcpus, sandbox.record.snapshot.memory_mib)
    if (params.vcpus or size[0], params.memory_mib or size[1]) != size:
        raise InvalidRequest(f"a sandbox keeps its size, {size[0]} vCPUs and {size[1]} MiB")
    resuming = request.path.endswith("/resume")
    was_paused = await connect(
        sandbox,
        timeout_or_default(params.timeout),
        reboot=not params.memory,
        only_if_paused=resuming,
        on_expiry=None if params.auto_pause is None else ON_EXPIRY[params.auto_pause],
    )
    return responses.connection_info(sandbox.record), 201 if was_paused else 200


@routes.post("/sandboxes/<id>/timeout")
async def update_timeout(id: str) -> Response:
    params = await body(bodies.SetTimeout)
    await set_timeout(await node().get(id), params.timeout)
    return no_content()


@routes.post("/sandboxes/<id>/refreshes")
async def refresh(id: str) -> Response:
    params = await body(bodies.Refresh)
    await set_timeout(
        await node().get(id), timeout_or_default(params.duration, short=True), may_shorten=False
    )
    return no_content()


@routes.post("/sandboxes/<id>/pause")
async def pause_sandbox(id: str) -> Response:
    params = await body(bodies.Pause)
    sandbox = await node().get(id)
    await pause(sandbox, key=caller().key, memory=params.memory, only_if_healthy=params.require_healthy_guest)
    if params.retention:
        await set_retention(sandbox, params.retention)
    return no_content()


def fork_entry(child: Sandbox | AenvError | RemoteResult) -> RemoteResult:
    """Return one entry of a fork's reply: the child sandbox, or the error that kept it from starting."""
    if isinstance(child, Sandbox):
        return {"sandbox": responses.connection_info(child.record)}
    if isinstance(child, AenvError):
        return {"error": failure_for(child).as_http()}
    if not (fields := child.get("sandbox")):
        return child
    # Another node started this child, and knew neither the client's key nor the domain that it uses.
    names = fields.keys() & {"envdAccessToken", "trafficAccessToken"}
    tokens = {name: token_for(caller(), fields[name]) for name in names}
    return {"sandbox": {**fields, **tokens, "domain": sandbox_domain()}}


def _child(parent: Record, options: Options, params: bodies.Fork, own: bodies.ForkChild) -> Child:
    metadata = {**options.metadata, **params.metadata, **own.metadata}
    added = {**params.environment, **own.environment}
    variables = {**parent.snapshot.defaults.environment, **added} if added else {}
    if max(len(metadata), len(variables)) > bodies.ENTRY_LIMIT:
        raise InvalidRequest(
            f"metadata or envVars, with the parent's, is past the limit of {bodies.ENTRY_LIMIT} entries"
        )
    return Child(evolve(options, metadata=metadata), added)


@routes.post("/sandboxes/<id>/fork")
@idempotent
async def fork_sandbox(id: str) -> ResponseReturnValue:
    params, parent = await body(bodies.Fork), await node().get(id)
    params.check_choice()
    await check_storage(node(), may_be_stale=True)
    check_inherited(parent.record.options.egress)
    options = parent.record.options
    if params.auto_pause is not None:
        options = evolve(options, on_expiry=ON_EXPIRY[params.auto_pause])
    if params.durability:
        options = evolve(options, durability=params.durability.policy())
    children = await fork(
        node(),
        parent,
        [_child(parent.record, options, params, own) for own in params.each_child()],
        timeout_or_default(params.timeout),
        params.checkpoint,
        params.point,
        abandonment_check(),
    )
    return list(map(fork_entry, children)), 201


@routes.get("/sandboxes/<id>/stops")
async def list_stops(id: str) -> Response:
    return jsonify([responses.stop(stop) for stop in await node().stops(id)])


@routes.put("/sandboxes/<id>/balloon")
async def update_balloon(id: str) -> Response:
    params = await body(bodies.SetBalloon)
    await set_balloon(await node().get(id), params.mib)
    return no_content()


@routes.get("/sandboxes/<id>/balloon")
async def describe_balloon(id: str) -> ResponseReturnValue:
    return {"actualMB": await read_balloon(await node().get(id))}


@routes.put("/sandboxes/<id>/network")
async def set_network(id: str) -> Response:
    params = parse_request(bodies.UpdateNetwork, given := parse_json(await request.get_data()))
    sandbox = await node().get(id)
    # A client may send back the whole `network` object that GET returned. Only the egress policy can be
    # changed, so other keys are accepted only with their current values.
    current = responses.network(options := sandbox.record.options)
    changed = {key: value for key, value in given.items() if value != current.get(key)}
    check_network_keys(bodies.UpdateNetwork, changed)
    policy = await checked_policy(
        params, options.team, internet=params.allow_internet_access, current=options.egress
    )
    await set_policy(sandbox, policy)
    return no_content()


@routes.patch("/sandboxes/<id>/network")
async def change_network(id: str) -> Response:
    """Unlike a PUT, this keeps the rules and the proxy, whose credentials no client can read back."""
    params = parse_request(bodies.PatchNetwork, parse_json(await request.get_data()), refuse_unknown=True)
    sandbox = await node().get(id)
    current = sandbox.record.options.egress
    check_policy_is(sandbox, with_parts(current, params.expected))
    await check_changed(policy := with_parts(current, params))
    await set_policy(sandbox, policy, replacing=current)
    return no_content()


@routes.put("/sandboxes/<id>/paused-retention")
async def update_retention(id: str) -> Response:
    params = await body(bodies.SetRetention)
    await set_retention(await node().get(id), params.retention or FOR_EVER)
    return no_content()


@routes.get("/sandboxes/<id>/custom-extension-params")
async def describe_extension(id: str) -> Response:
    return jsonify((await node().get(id)).record.options.extension)


@routes.patch("/sandboxes/<id>/custom-extension-params")
async def update_extension(id: str) -> Response:
    patch = parse_request(dict[str, Any], parse_json(await request.get_data()))
    return jsonify(await patch_extension(await node().get(id), patch))
