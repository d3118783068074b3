"""A request to a sandbox: for envd, or for one of its own ports."""

from urllib.parse import unquote

from aenvd.api import envd
from aenvd.api.failures import SANDBOX_NOT_FOUND, reply_sandbox_gone
from aenvd.errors import GuestGone
from aenvd.proxy.exchange import Exchange
from aenvd.proxy.relay import Proxy, check_traffic_token
from aenvd.proxy.routing import Route
from aenvd.sandbox.node import Node

_WAIT_AFTER_WAKING = 10


async def serve(exchange: Exchange, node: Node, route: Route, proxy: Proxy) -> None:
    try:
        sandbox = node.find(route.sandbox_id)
        if sandbox is None:
            raise GuestGone(SANDBOX_NOT_FOUND)
        if route.port is None or route.port == envd.PORT:
            await envd.serve(exchange, sandbox, unquote(route.path))
        else:
            check_traffic_token(exchange, sandbox.record)
            with sandbox.use.request():
                # It may have been paused while its server was starting.
                wait = _WAIT_AFTER_WAKING if await sandbox.wake() else 0
                await proxy.relay(exchange, sandbox, route.port, route.path, wait)
    except GuestGone:
        await reply_sandbox_gone(exchange, route.sandbox_id)
