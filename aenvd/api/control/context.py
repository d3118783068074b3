"""What a control-plane route takes from Quart's context: the node, the caller and the request's body."""

from typing import Any, cast

from hypercorn.typing import HTTPScope
from quart import Response, current_app, request

from aenvd.api.schema.parsing import Body, parse_request
from aenvd.api.schema.unknown_keys import check_unknown_keys
from aenvd.callers import Caller
from aenvd.image.build.builder import Builder
from aenvd.node.node import Node
from aenvd.proxy.exchange import parse_json

_CALLER_KEY, _NODE_KEY = "aenvd.caller", "aenvd.node"  # in a request's ASGI scope


def with_caller(scope: HTTPScope, who: Caller | None, seen: Node) -> HTTPScope:
    """Return a request's scope, with what `caller` and `node` will give. `who` is None if it has no key."""
    return cast(HTTPScope, {**scope, _CALLER_KEY: who, _NODE_KEY: seen})


def optional_caller() -> Caller | None:
    found: Caller | None = cast(dict[str, Any], request.scope)[_CALLER_KEY]
    return found


def node() -> Node:
    """The node as the caller's team sees it."""
    found: Node = cast(dict[str, Any], request.scope)[_NODE_KEY]
    return found


def builder() -> Builder:
    found: Builder = current_app.extensions["builder"]
    return found


def caller() -> Caller:
    """Whose key the current request has. To a route, another team's object must not exist."""
    found = optional_caller()
    assert found
    return found


async def body(kind: type[Body]) -> Body:
    """Parse the current request's JSON body as the attrs class `kind`, or raise InvalidRequest."""
    given = parse_json(await request.get_data())
    params = parse_request(kind, given)
    check_unknown_keys(params, given)
    return params


def no_content() -> Response:
    return Response(b"", status=204)
