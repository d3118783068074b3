"""The console's entry point: an HTTP handler that serves /console/ and passes other requests to the API."""

import re
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from functools import partial

from aenvd._util.tasks import background, in_abandoned_thread, logging_failure
from aenvd.config.schema import Config
from aenvd.console.app import Pages
from aenvd.console.auth.sessions import TOKEN_HEADER, Sessions, check_origin, wants_page
from aenvd.console.client.api import ApiClient
from aenvd.console.client.transport import LocalTransport
from aenvd.console.context import Console
from aenvd.console.failures import report
from aenvd.console.pages import sign_in
from aenvd.console.pages.files import transfers
from aenvd.console.pages.sandbox.terminal import serve_terminal
from aenvd.console.render import static_files
from aenvd.console.render.jinja import Renderer
from aenvd.errors import SetupError
from aenvd.kit.web_assets import fetch_web_assets
from aenvd.log import log
from aenvd.proxy.exchange import Exchange, Handler
from aenvd.proxy.isolation import isolate
from aenvd.proxy.routing import names_sandbox
from aenvd.proxy.websocket import offered_protocols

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
# These routes stream their bodies, so they bypass Quart.
_STREAM_PATH = re.compile(r"/console/(?P<section>\w+)/(?P<id>[a-z0-9]{20,24})/(?P<kind>\w+)")
_STREAMS: dict[tuple[str, str, str], Callable[[Exchange, ApiClient, str], Awaitable[None]]] = {
    ("GET", "sandboxes", "shell"): serve_terminal,
    ("GET", "sandboxes", "download"): partial(transfers.download, "sandboxes"),
    ("PUT", "sandboxes", "upload"): partial(transfers.upload, "sandboxes"),
    ("GET", "volumes", "download"): partial(transfers.download, "volumes"),
    ("PUT", "volumes", "upload"): partial(transfers.upload, "volumes"),
}


async def _fetch_missing_packages(config: Config) -> None:
    try:
        await in_abandoned_thread(fetch_web_assets, config.deps)
    except SetupError as error:
        log.warning("the console has no terminal and no charts; run `aenvd setup`", error=str(error))


def _session_of_stream(exchange: Exchange, sessions: Sessions, kind: str) -> str:
    """Identify the session of a terminal, an upload or a download.

    A browser cannot add the token's header to a link or a WebSocket. So a download's link carries a ticket,
    and a terminal sends the token as a subprotocol.
    """
    if kind == "download":
        query = exchange.query
        return sessions.identify_by_ticket(
            exchange, exchange.path + query.get("path", ""), query.get("ticket", "")
        )
    return sessions.identify(exchange, offered_protocols(exchange)[-1] if kind == "shell" else None)


def _needs_loader(exchange: Exchange, sessions: Sessions) -> bool:
    """Whether this is a navigation, which carries the cookie but not the token.

    A navigation gets an empty page, whose script, loader.js, requests the same URL again with the token.
    """
    is_visit = wants_page(exchange) and TOKEN_HEADER not in exchange.headers
    return is_visit and exchange.path != sign_in.PATH and sessions.has_cookie(exchange)


async def _serve(exchange: Exchange, console: Console, pages: Pages) -> None:
    check_origin(exchange)
    match, sessions = _STREAM_PATH.fullmatch(exchange.path), console.sessions
    if match and (stream := _STREAMS.get((exchange.method, match["section"], match["kind"]))):
        with exchange.while_connected:
            session = _session_of_stream(exchange, sessions, match["kind"])
            async with sessions.until_revoked(session):
                await stream(exchange, sessions.api_for(session), match["id"])
    elif exchange.path.startswith(static_files.PREFIX) and exchange.method == "GET":
        await console.static.serve(exchange)
    elif _needs_loader(exchange, sessions):
        await exchange.start(200, {"Content-Type": "text/html; charset=utf-8"})
        await exchange.finish(console.renderer.render("loader.html"))
    else:
        await pages.serve(exchange)


@asynccontextmanager
async def with_console(handle: Handler, api_key: str, config: Config) -> AsyncIterator[Handler]:
    """Yields a handler that serves the console, and passes every other request to `handle`."""

    async def front(exchange: Exchange) -> None:
        path = exchange.path
        redirects_to_root = path in ("/", "/console") and exchange.method in ("GET", "HEAD")
        if not (redirects_to_root or path.startswith(ROOT)) or names_sandbox(exchange):
            await handle(isolate(exchange))
        elif redirects_to_root:
            await exchange.reply(302, headers={"Location": ROOT})
        else:
            exchange.reply_headers |= _HEADERS
            try:
                await _serve(exchange, console, pages)
            except Exception as error:
                await report(exchange, console.renderer, error)

    async with background() as tasks:
        static = static_files.StaticFiles(config.deps)
        api = ApiClient(LocalTransport(handle, tasks), {"x-api-key": api_key, "x-allow-partial": "true"})
        console = Console(Sessions(api_key, api), static, Renderer(static), config)
        pages = Pages(console)
        if not static.has_npm_packages:
            tasks.start_soon(logging_failure, _fetch_missing_packages, config)
        yield front
