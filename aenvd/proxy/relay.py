"""One request to a port in a guest, on a connection of its own, streamed both ways."""

import hmac
import ssl
from collections.abc import Collection
from contextlib import suppress
from functools import cache

import h11
import trio

from aenvd.errors import Forbidden, GuestError, InvalidRequest
from aenvd.proxy.exchange import Exchange, Headers
from aenvd.proxy.routing import ID_HEADERS, PORT_HEADERS
from aenvd.sandbox.records import Record
from aenvd.sandbox.sandbox import Sandbox
from aenvd.tasks import background
from aenvd.vm.ports import connected

TRAFFIC_TOKEN = "e2b-traffic-access-token"

_HOP_BY_HOP = frozenset(
    b"connection keep-alive proxy-connection te trailer transfer-encoding upgrade".split()
)
_OURS = frozenset(name.encode() for name in (*ID_HEADERS, *PORT_HEADERS, TRAFFIC_TOKEN, "host", "expect"))
_HEAD_LIMIT = 64 << 10
_BROKEN = (trio.BrokenResourceError, trio.ClosedResourceError)


@cache
def _any_certificate() -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    return context


def check_traffic_token(exchange: Exchange, record: Record) -> None:
    if record.options.ingress.public:
        return
    token = exchange.headers.get(TRAFFIC_TOKEN, "")
    if not hmac.compare_digest(token.encode(), record.traffic_token.encode()):
        raise Forbidden(
            f"the sandbox is not public, and the header {TRAFFIC_TOKEN} is {'wrong' if token else 'missing'}"
        )


def _end_to_end(headers: Headers, also_dropped: Collection[bytes]) -> Headers:
    named = {
        word.strip().lower() for name, value in headers if name == b"connection" for word in value.split(b",")
    }
    if any(name == b"transfer-encoding" for name, _ in headers):
        named.add(b"content-length")
    return [pair for pair in headers if pair[0] not in _HOP_BY_HOP | named and pair[0] not in also_dropped]


def _request_headers(exchange: Exchange, record: Record, port: int, api_key: bytes) -> Headers:
    host, mask = exchange.headers.get("host", "localhost"), record.options.ingress.host_mask
    own = {
        "host": mask.replace("${PORT}", str(port)) if mask else host,
        "x-forwarded-host": host,
        "x-forwarded-proto": exchange.headers.get("x-forwarded-proto", exchange.scope["scheme"]),
        **(
            {"connection": "upgrade", "upgrade": "websocket"}
            if exchange.is_tunnel
            else {"connection": "close"}
        ),
    }
    added = [(name.encode(), value.encode("latin-1")) for name, value in own.items()]
    passed = _end_to_end(list(exchange.scope["headers"]), _OURS | {name for name, _ in added})
    # A client may send the node's key with every request, and a guest must never learn it.
    return added + [(name, value) for name, value in passed if api_key not in value]


class _Relay:
    def __init__(self, exchange: Exchange, stream: trio.abc.Stream, port: int) -> None:
        self._exchange, self._stream, self._port = exchange, stream, port
        self._http = h11.Connection(h11.CLIENT, _HEAD_LIMIT)

    async def _send(self, event: h11.Request | h11.Data | h11.EndOfMessage) -> None:
        await self._stream.send_all(self._http.send(event))

    async def _send_body(self, piece: bytes) -> None:
        with suppress(*_BROKEN):  # a server may answer before it has read everything
            while piece:
                await self._send(h11.Data(piece))
                piece = await self._exchange.receive_some()
            await self._send(h11.EndOfMessage())

    async def _next_event(self) -> object:
        while (event := self._http.next_event()) is h11.NEED_DATA:
            self._http.receive_data(bytes(await self._stream.receive_some(1 << 18)))
        return event

    async def _pass_response(self) -> bool:
        """False if the connection has become a tunnel."""
        while not isinstance(event := await self._next_event(), h11.EndOfMessage):
            if isinstance(event, h11.Data):
                await self._exchange.write(bytes(event.data))
            elif isinstance(event, h11.Response):
                await self._exchange.start_raw(event.status_code, _end_to_end(list(event.headers), [b"date"]))
            elif not isinstance(event, h11.InformationalResponse):
                raise trio.BrokenResourceError
            elif event.status_code == 101:
                await self._exchange.start_raw(101, [pair for pair in event.headers if pair[0] != b"date"])
                return False
        return True

    async def _tunnel(self) -> None:
        async def inward() -> None:
            with suppress(*_BROKEN):
                while piece := await self._exchange.receive_some():
                    await self._stream.send_all(piece)

        async with background() as tasks:
            tasks.start_soon(inward)
            await self._exchange.write(self._http.trailing_data[0])
            while data := await self._stream.receive_some(1 << 18):
                await self._exchange.write(bytes(data))

    async def run(self, target: bytes, headers: Headers) -> None:
        exchange = self._exchange
        # Only its first piece shows whether a request of no stated length has a body.
        first = b"" if exchange.is_tunnel else await exchange.receive_some()
        if first and not any(name == b"content-length" for name, _ in headers):
            headers.append((b"transfer-encoding", b"chunked"))
        # Names arrive in lower case. Simple servers and scripts expect the usual spelling.
        spelt = [(name.title(), value) for name, value in headers]
        try:
            await self._send(h11.Request(method=exchange.method, target=target, headers=spelt))
            async with background() as tasks:
                tasks.start_soon(self._send_body, first)
                whole = await self._pass_response()
            await (exchange.finish() if whole else self._tunnel())
        except h11.LocalProtocolError as error:
            raise InvalidRequest(f"the request cannot be passed on: {error}") from None
        except (h11.RemoteProtocolError, *_BROKEN):
            raise GuestError(
                f"the server on the sandbox's port {self._port} gave no valid HTTP reply"
            ) from None


async def relay(
    exchange: Exchange, sandbox: Sandbox, port: int, path: bytes, api_key: bytes, wait: float
) -> None:
    """Waits `wait` seconds for the port to open. Raises GuestGone if the sandbox stops meanwhile."""
    record, link, query = sandbox.record, sandbox.guest.link, exchange.scope["query_string"]
    ingress = record.options.ingress
    try:
        async with connected(link, port, wait, loopback=ingress.reaches_loopback) as plain:
            secure = port in ingress.https_ports
            stream = trio.SSLStream(plain, _any_certificate(), https_compatible=True) if secure else plain
            headers = _request_headers(exchange, record, port, api_key)
            await _Relay(exchange, stream, port).run(path + b"?" * bool(query) + query, headers)
    except GuestError:
        if link.closed:
            raise link.broken() from None
        raise
