"""The routes that list the services on offer, and grant them to a sandbox."""

from typing import Any, cast

from quart import Blueprint, Response, jsonify, request

from aenvd.api.control.access import for_teams
from aenvd.api.control.context import no_content, node
from aenvd.api.formatting import timestamp
from aenvd.api.schema import bodies
from aenvd.api.schema.parsing import parse_request
from aenvd.proxy.exchange import parse_json
from aenvd.sandbox.operations.settings import set_services

routes = Blueprint("services", __name__)


@routes.get("/services")
@for_teams
async def list_offers() -> Response:
    offers = sorted(node().runners.offers.since(node().team).items())
    return jsonify([{"name": name, "offeredAt": timestamp(since)} for name, since in offers])


@routes.get("/sandboxes/<id>/services")
async def describe_grants(id: str) -> Response:
    return jsonify(dict((await node().get(id)).record.options.services))


@routes.put("/sandboxes/<id>/services")
async def replace_grants(id: str) -> Response:
    services = parse_request(cast(Any, bodies.Services), parse_json(await request.get_data()))
    await set_services(await node().get(id), services)
    return no_content()
