"""What E2B's envd offers on a guest's port 49983. Here it runs on the host, over the link to the agent."""

import hmac

from werkzeug import exceptions

from aenvd.api import file_transfer, filesystem_service, process_service
from aenvd.api.connect import serve_rpc
from aenvd.api.exchange import Exchange
from aenvd.api.failures import SANDBOX_NOT_FOUND
from aenvd.errors import GuestGone, Unauthenticated
from aenvd.sandbox.node import Node
from aenvd.sandbox.sandbox import Sandbox
from aenvd.strict import shown

PORT = "49983"

_METHODS = {**process_service.METHODS, **filesystem_service.METHODS}


async def _dispatch(exchange: Exchange, sandbox: Sandbox) -> None:
    guest = sandbox.guest
    if exchange.headers.get("e2b-sandbox-port", PORT) != PORT:
        raise exceptions.NotImplemented(f"this release of aenvd reaches only a sandbox's port {PORT}")
    if exchange.path == "/health":
        await exchange.reply(204)
        return
    token = exchange.headers.get("x-access-token", "")
    if not hmac.compare_digest(token.encode(), sandbox.record.access_token.encode()):
        raise Unauthenticated(
            f"the sandbox's access token (X-Access-Token) is {'wrong' if token else 'missing'}"
        )
    match exchange.method, exchange.path:
        case "POST", path if path in _METHODS:
            await serve_rpc(exchange, _METHODS[path], sandbox)
        case "GET", "/files":
            await file_transfer.download(exchange, guest)
        case "POST", "/files":
            await file_transfer.upload(exchange, guest)
        case "GET", "/envs":
            await exchange.reply(
                200, {**guest.defaults.environment, **process_service.identity_variables(sandbox)}
            )
        case _:
            raise exceptions.NotFound(f"a sandbox has no route for {exchange.method} {shown(exchange.path)}")


async def serve(exchange: Exchange, node: Node, sandbox_id: str) -> None:
    try:
        sandbox = node.find(sandbox_id)
        if sandbox is None:
            raise GuestGone(SANDBOX_NOT_FOUND)
        await _dispatch(exchange, sandbox)
    except GuestGone:
        # A stream is cut instead. Clients then ask /health, and get this.
        if not exchange.started:
            await exchange.reply(502, {"code": 502, "message": SANDBOX_NOT_FOUND, "sandboxId": sandbox_id})
