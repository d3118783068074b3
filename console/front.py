"""The console's one entry: a handler in front of the API's."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from aenvd.config import Config
from aenvd.console.shield import shielded
from aenvd.proxy.direct import Handler
from aenvd.proxy.exchange import Exchange
from aenvd.proxy.routing import names_sandbox

ROOT = "/console/"


@asynccontextmanager
async def with_console(handle: Handler, api_key: str, config: Config) -> AsyncIterator[Handler]:
    """Yields a handler that serves the console, and passes every other request to `handle`."""

    async def front(exchange: Exchange) -> None:
        if exchange.path == "/" and exchange.method == "GET" and not names_sandbox(exchange):
            await exchange.reply(302, headers={"Location": ROOT})
        else:
            await handle(shielded(exchange))

    yield front
