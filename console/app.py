"""The Quart app that serves the console's pages and forms, after checking the session."""

from typing import Any, cast

from quart import request
from quart_trio import QuartTrio
from werkzeug.routing import BaseConverter

from aenvd.api.control.app import call_quart
from aenvd.console.auth.rights import current_rights
from aenvd.console.client.api import ID_PATTERN
from aenvd.console.context import Console
from aenvd.console.pages import builds, catalog, groups, overview, resources, sandbox_list, sign_in, teams
from aenvd.console.pages.files import browser
from aenvd.console.pages.sandbox import actions, lineage, network, tabs, timeline
from aenvd.proxy.exchange import Exchange

_FORM_LIMIT = 1 << 20
_SECTIONS = (sign_in, overview, sandbox_list, groups, catalog, builds, resources, teams, browser)
_SANDBOX_PAGES = (tabs, actions, timeline, network, lineage)


class _Id(BaseConverter):
    """The URL converter `<id:...>`, which matches the ID of a sandbox, a template or a point."""

    regex = ID_PATTERN


async def _store_error(error: Exception) -> Any:
    """Store a view's error for `Pages.serve` to raise, so that pages and streams report errors alike."""
    cast(Any, request.scope)["errors"].append(error)
    return "", 500


class Pages:
    """Runs a request through Quart. Every page but the sign-in page needs a session."""

    def __init__(self, console: Console) -> None:
        self._sessions = console.sessions
        self._quart = QuartTrio("aenvd.console", static_folder=None)
        self._quart.url_map.converters["id"] = _Id
        self._quart.url_map.merge_slashes = False
        self._quart.extensions["console"] = console
        self._quart.register_error_handler(Exception, _store_error)
        for module in (*_SECTIONS, *_SANDBOX_PAGES):
            self._quart.register_blueprint(module.routes, url_prefix="/console")

    async def serve(self, exchange: Exchange) -> None:
        """Serve one page or form. An exception from its view is raised to the caller."""
        if exchange.path != sign_in.PATH:
            current_rights.set(await self._sessions.check_not_revoked(self._sessions.identify(exchange)))
        body = b"" if exchange.is_tunnel else await exchange.body(_FORM_LIMIT)
        scope: Any = {**exchange.scope, "exchange": exchange, "errors": []}
        replies: list[Any] = await call_quart(self._quart, scope, body)
        if scope["errors"]:
            raise scope["errors"][0]
        head, *pieces = replies
        await exchange.start(
            head["status"], {name.decode(): value.decode() for name, value in head["headers"]}
        )
        await exchange.finish(b"".join(piece["body"] for piece in pieces))
