"""The routes that move sandboxes between the nodes of a cluster."""

from attrs import field, frozen
from quart import Blueprint, Response
from quart.typing import ResponseReturnValue

from aenvd.api.control.access import for_administrator
from aenvd.api.control.context import body, no_content, node
from aenvd.api.control.routes.operator.nodes import check_is_this_node

routes = Blueprint("moves", __name__)


@frozen
class MoveSandbox:
    node: str | None = field(default=None, alias="nodeID")


@routes.post("/sandboxes/<id>/move")
@for_administrator
async def move(id: str) -> ResponseReturnValue:
    params, sandbox = await body(MoveSandbox), await node().get(id)
    return {"sandboxID": id, "nodeID": await node().cluster.move(sandbox.id, params.node)}


@routes.put("/nodes/<id>/drain")
async def drain(id: str) -> Response:
    check_is_this_node(id)
    await node().cluster.set_draining(True)
    return Response(b"", status=202)


@routes.delete("/nodes/<id>/drain")
async def stop_draining(id: str) -> Response:
    check_is_this_node(id)
    await node().cluster.set_draining(False)
    return no_content()


@routes.delete("/nodes/<id>")
async def forget(id: str) -> Response:
    await node().cluster.forget(id)
    return no_content()
