"""The lifecycle routes, in both of E2B's generations."""

from quart import Blueprint, Response, jsonify, request
from quart.typing import ResponseReturnValue

from aenvd.api import bodies, shapes
from aenvd.api.failures import failure_for
from aenvd.api.listing import POSITION_PREFIX, matching_records, position
from aenvd.api.recipes import ColdStart, in_bytes
from aenvd.api.requests import body, no_content, node, page, page_size, page_start
from aenvd.errors import InvalidRequest
from aenvd.image.cold import Drive, cold_start
from aenvd.sandbox.lifecycle import State
from aenvd.sandbox.node import Wish
from aenvd.sandbox.records import OnExpiry
from aenvd.sandbox.sandbox import Sandbox

routes = Blueprint("sandboxes", __name__)

_USUAL_TIMEOUT, _FIRST_GENERATION_TIMEOUT = 300, 15
_ON_EXPIRY: dict[bool | None, OnExpiry] = {True: "pause", False: "kill", None: "default"}


def _timeout(asked: int | None, *, short: bool = False) -> int:
    if asked is not None:
        return asked
    configured = node().host.config.orchestrator.default_sandbox_timeout_secs
    return configured or (_FIRST_GENERATION_TIMEOUT if short else _USUAL_TIMEOUT)


def _wish(asked: bodies.Create) -> Wish:
    if "Idempotency-Key" in request.headers:
        raise InvalidRequest("Idempotency-Key is not supported by this release of aenvd")
    return Wish(
        timeout=_timeout(asked.timeout, short=request.path == "/sandboxes"),
        metadata=asked.metadata,
        environment=asked.environment,
        on_expiry=_ON_EXPIRY[asked.auto_pause],
        vcpus=asked.vcpus,
        memory_mib=asked.memory_mib,
    )


def _created(sandbox: Sandbox) -> ResponseReturnValue:
    return shapes.handle(sandbox.record), 201, {"X-Agentenv-Sandbox-Id": sandbox.id}


@routes.post("/sandboxes")
@routes.post("/v2/sandboxes")
async def create() -> ResponseReturnValue:
    asked = await body(bodies.Create)
    return _created(await node().create(asked.template, _wish(asked), reboot=not asked.memory))


@routes.post("/sandboxes-cold")
async def create_from_image() -> ResponseReturnValue:
    asked = await body(ColdStart)
    drives = [Drive(asked.image, in_bytes(asked.disk_mib)), *(each.drive() for each in asked.drives)]
    return _created(await cold_start(node(), drives, _wish(asked), asked.start, asked.ready))


@routes.get("/sandboxes")
async def list_running() -> Response:
    return jsonify([shapes.listed(record) for record in matching_records() if record.state is State.RUNNING])


@routes.get("/v2/sandboxes")
async def list_all() -> Response:
    size = page_size()
    records = matching_records(page_start(POSITION_PREFIX))[: size + 1]
    return page([(position(record), shapes.listed(record)) for record in records], size)


@routes.get("/sandboxes/<id>")
async def describe(id: str) -> ResponseReturnValue:
    return shapes.detail((await node().get(id)).record)


@routes.delete("/sandboxes/<id>")
async def kill(id: str) -> Response:
    await (await node().get(id)).kill()
    return no_content()


@routes.post("/sandboxes/<id>/connect")
@routes.post("/v2/sandboxes/<id>/connect")
@routes.post("/sandboxes/<id>/resume")
async def connect(id: str) -> ResponseReturnValue:
    asked, sandbox = await body(bodies.Resume), await node().get(id)
    size = (sandbox.record.snapshot.vcpus, sandbox.record.snapshot.memory_mib)
    if (asked.vcpus or size[0], asked.memory_mib or size[1]) != size:
        raise InvalidRequest(f"a sandbox keeps its size, {size[0]} vCPUs and {size[1]} MiB")
    resuming = request.path.endswith("/resume")
    was_paused = await sandbox.connect(
        _timeout(asked.timeout), reboot=not asked.memory, only_if_paused=resuming
    )
    return shapes.handle(sandbox.record), 201 if was_paused else 200


@routes.post("/sandboxes/<id>/timeout")
async def set_timeout(id: str) -> Response:
    asked = await body(bodies.SetTimeout)
    await (await node().get(id)).set_timeout(asked.timeout)
    return no_content()


@routes.post("/sandboxes/<id>/refreshes")
async def refresh(id: str) -> Response:
    asked = await body(bodies.Refresh)
    await (await node().get(id)).set_timeout(_timeout(asked.duration, short=True), may_shorten=False)
    return no_content()


@routes.post("/sandboxes/<id>/pause")
async def pause(id: str) -> Response:
    asked = await body(bodies.Pause)
    await (await node().get(id)).pause(memory=asked.memory, only_if_healthy=asked.require_healthy_guest)
    return no_content()


@routes.post("/sandboxes/<id>/fork")
async def fork(id: str) -> ResponseReturnValue:
    asked = await body(bodies.Fork)
    children = await node().fork(await node().get(id), asked.count, _timeout(asked.timeout))
    return [
        {"sandbox": shapes.handle(child.record)}
        if isinstance(child, Sandbox)
        else {"error": failure_for(child).as_http()}
        for child in children
    ], 201


@routes.get("/sandboxes/<id>/stops")
async def list_stops(id: str) -> Response:
    return jsonify([shapes.stop(stop) for stop in await node().stops(id)])


@routes.put("/sandboxes/<id>/balloon")
async def set_balloon(id: str) -> Response:
    asked = await body(bodies.SetBalloon)
    await (await node().get(id)).set_balloon(asked.mib)
    return no_content()


@routes.get("/sandboxes/<id>/balloon")
async def describe_balloon(id: str) -> ResponseReturnValue:
    return {"actualMB": await (await node().get(id)).balloon()}
