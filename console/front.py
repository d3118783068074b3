"""The console's one entry: a handler in front of the API's."""

import re
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from aenvd.config import Config
from aenvd.console import static_files, transfers
from aenvd.console.api import Api
from aenvd.console.app import Pages
from aenvd.console.calls import Caller
from aenvd.console.context import Console
from aenvd.console.failures import report
from aenvd.console.rendering import Renderer
from aenvd.console.sessions import Sessions, check_origin
from aenvd.console.shield import shielded
from aenvd.console.terminal import serve_terminal
from aenvd.errors import SetupError
from aenvd.image.web_assets import fetch_web_assets
from aenvd.log import log
from aenvd.proxy.exchange import Exchange, Handler
from aenvd.proxy.routing import names_sandbox
from aenvd.tasks import background, in_abandoned_thread

ROOT = "/console/"

_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; connect-src 'self'; "
    "form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
)
_HEADERS = {
    "Content-Security-Policy": _POLICY,
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-store",
}
_STREAM_PATH = re.compile(r"/console/sandboxes/([a-z0-9]{20})/(\w+)")
_STREAMS = {
    ("GET", "shell"): serve_terminal,
    ("GET", "download"): transfers.download,
    ("PUT", "upload"): transfers.upload,
}


async def _fetch_what_is_missing(config: Config) -> None:
    try:
        await in_abandoned_thread(fetch_web_assets, config.deps)
    except SetupError as error:
        log.warning("the console has no terminal and no charts; run `aenvd setup`", error=str(error))


async def _serve(exchange: Exchange, console: Console, pages: Pages) -> None:
    check_origin(exchange)
    named = _STREAM_PATH.fullmatch(exchange.path)
    if named and (stream := _STREAMS.get((exchange.method, named[2]))):
        with exchange.while_connected:
            await stream(exchange, console.api, console.sessions, named[1])
    elif exchange.path.startswith(static_files.PREFIX) and exchange.method == "GET":
        await console.static.serve(exchange)
    else:
        await pages.serve(exchange)


@asynccontextmanager
async def with_console(handle: Handler, api_key: str, config: Config) -> AsyncIterator[Handler]:
    """Yields a handler that serves the console, and passes every other request to `handle`."""

    async def front(exchange: Exchange) -> None:
        path = exchange.path
        is_entrance = path in ("/", "/console") and exchange.method in ("GET", "HEAD")
        if not (is_entrance or path.startswith(ROOT)) or names_sandbox(exchange):
            await handle(shielded(exchange))
        elif is_entrance:
            await exchange.reply(302, headers={"Location": ROOT})
        else:
            exchange.reply_headers |= _HEADERS
            try:
                await _serve(exchange, console, pages)
            except Exception as error:
                await report(exchange, console.renderer, error)

    async with background() as tasks:
        static = static_files.StaticFiles(config.deps)
        api = Api(Caller(handle, tasks), {"x-api-key": api_key})
        console = Console(api, Sessions(api_key), static, Renderer(static), config)
        pages = Pages(console)
        if not static.has_third_parties:
            tasks.start_soon(_fetch_what_is_missing, config)
        yield front
