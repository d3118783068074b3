"""Works out which sandbox and port a request is for, from its host name or its headers."""

import re

from attrs import frozen

from aenvd._util.validation import shown
from aenvd.errors import InvalidRequest
from aenvd.proxy.exchange import Exchange

ENVD_PORT = 49983  # where E2B's clients expect envd; a runner answers there in place of the guest
LIVENESS_PATH = "/cluster/alive"  # unlike /health, a daemon answers it even while it holds requests back

ID_HEADERS = ("x-agentenv-sandbox-id", "e2b-sandbox-id")
PORT_HEADERS = ("x-agentenv-target-port", "e2b-sandbox-port")

_HOST = re.compile(r"([0-9]{1,5})-([a-z0-9]{20})\.")
_PREFIX = re.compile(rb"/proxy(?=/|$)")


@frozen
class Route:
    """The sandbox, port and path that a request is for. A `port` of None means envd."""

    sandbox_id: str
    port: int | None
    path: bytes  # still percent-encoded, as the client sent it

    @property
    def is_for_envd(self) -> bool:
        return self.port in (None, ENVD_PORT)


def _port(text: str) -> int:
    if not (text.isascii() and text.isdigit() and len(text) <= 5 and 0 < int(text) < 65536):
        raise InvalidRequest(f"a sandbox's port must be between 1 and 65535, not {shown(text)}")
    return int(text)


def _first(exchange: Exchange, names: tuple[str, ...]) -> str:
    return next(filter(None, map(exchange.headers.get, names)), "")


def sandbox_in_host(host: str) -> str | None:
    return named[2] if (named := _HOST.match(host.lower())) else None


def names_sandbox(exchange: Exchange) -> bool:
    return bool(_first(exchange, ID_HEADERS) or sandbox_in_host(exchange.headers.get("host", "")))


def is_liveness_probe(exchange: Exchange) -> bool:
    return exchange.path == LIVENESS_PATH and not names_sandbox(exchange)


def find_route(exchange: Exchange) -> Route | None:
    """Return the sandbox and port that the request names, or None if it is for the node itself."""
    path = exchange.scope["raw_path"]
    if named := _HOST.match(exchange.headers.get("host", "").lower()):
        return Route(named[2], _port(named[1]), path)
    sandbox_id, port = _first(exchange, ID_HEADERS), _first(exchange, PORT_HEADERS)
    if prefix := _PREFIX.match(path):
        if not (sandbox_id and port):
            raise InvalidRequest(f"/proxy needs the headers {ID_HEADERS[0]} and {PORT_HEADERS[0]}")
        path = path[prefix.end() :] or b"/"
    return Route(sandbox_id, _port(port) if port else None, path) if sandbox_id else None
