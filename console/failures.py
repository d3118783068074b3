"""Where the console's errors become replies: a page for a visit, and JSON for a script."""

from urllib.parse import urlencode

from werkzeug.exceptions import HTTPException

from aenvd import errors
from aenvd.console.calls import ApiError
from aenvd.console.formatting import sentence
from aenvd.console.rendering import Renderer
from aenvd.console.sessions import TOKEN_HEADER
from aenvd.log import log
from aenvd.proxy.exchange import Exchange

_STATUSES = {
    errors.TooLarge: 413,
    errors.InvalidRequest: 400,
    errors.Unauthenticated: 401,
    errors.Forbidden: 403,
    errors.NotFound: 404,
    errors.Conflict: 409,
}


def _explain(error: Exception) -> tuple[int, str]:
    if isinstance(error, ApiError):
        # From the API, 401 is about a guest's accounts or a node's key. The visitor is still signed in.
        return 502 if error.status == 401 else error.status, str(error)
    if isinstance(error, HTTPException):
        return error.code or 500, "the console has no such page" if error.code == 404 else error.name
    for kind, status in _STATUSES.items():
        if isinstance(error, kind):
            return status, str(error)
    log.error("a page of the console failed", exc_info=error)
    return 500, f"internal error ({type(error).__name__}); the daemon's log has more"


async def report(exchange: Exchange, renderer: Renderer, error: Exception) -> None:
    status, message = _explain(error)
    if exchange.started:
        return
    if exchange.method != "GET" or exchange.is_tunnel or TOKEN_HEADER in exchange.headers:
        await exchange.reply(status, {"message": sentence(message)})
    elif status == 401:
        query = exchange.scope["query_string"]
        wanted = exchange.scope["raw_path"] + b"?" * bool(query) + query
        await exchange.reply(303, headers={"Location": f"/console/sign-in?{urlencode({'next': wanted})}"})
    else:
        await exchange.start(status, {"Content-Type": "text/html; charset=utf-8"})
        await exchange.finish(renderer.render("error.html", status=status, message=message))
