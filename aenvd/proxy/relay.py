"""One request to a port in a guest, streamed both ways."""

import hmac
import re
from collections.abc import Collection
from contextlib import suppress
from functools import partial

import httptools
import trio

from aenvd.errors import Forbidden, GuestError, InvalidRequest
from aenvd.proxy.exchange import Exchange, Headers
from aenvd.proxy.routing import ID_HEADERS, PORT_HEADERS
from aenvd.proxy.upstream import Destination, Upstream, Upstreams
from aenvd.sandbox.records import Record
from aenvd.sandbox.sandbox import Sandbox
from aenvd.tasks import background

TRAFFIC_TOKEN = "e2b-traffic-access-token"

_HOP_BY_HOP = frozenset(
    b"connection keep-alive proxy-connection te trailer transfer-encoding upgrade".split()
)
_OURS = frozenset(name.encode() for name in (*ID_HEADERS, *PORT_HEADERS, TRAFFIC_TOKEN, "host", "expect"))
_HEAD_LIMIT = 64 << 10
_HEAD_END = re.compile(rb"\n\r?\n")
_TOKEN = rb"[-!#$%&'*+.^_`|~0-9a-zA-Z]+"
_VALID_HEAD = re.compile(rb"%s [!-~]+ HTTP/1\.1\r\n(?:%s: [^\0\r\n]*\r\n)*\r\n" % (_TOKEN, _TOKEN))
_REPEATABLE = ("GET", "HEAD", "OPTIONS")
_BROKEN = (trio.BrokenResourceError, trio.ClosedResourceError)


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
    named.update(_HOP_BY_HOP, also_dropped)
    return [pair for pair in headers if pair[0] not in named]


def _request_headers(exchange: Exchange, record: Record, port: int, api_key: bytes) -> Headers:
    host, mask = exchange.headers.get("host", "localhost"), record.options.ingress.host_mask
    own = {
        "host": mask.replace("${PORT}", str(port)) if mask else host,
        "x-forwarded-host": host,
        "x-forwarded-proto": exchange.headers.get("x-forwarded-proto", exchange.scope["scheme"]),
        **({"connection": "upgrade", "upgrade": "websocket"} if exchange.is_tunnel else {}),
    }
    added = [(name.encode(), value.encode("latin-1")) for name, value in own.items()]
    passed = _end_to_end(list(exchange.scope["headers"]), _OURS | {name for name, _ in added})
    # A client may send the node's key with every request, and a guest must never learn it.
    return added + [(name, value) for name, value in passed if api_key not in value]


def _request_head(method: str, target: bytes, headers: Headers) -> bytes:
    # Names arrive in lower case. Simple servers and scripts expect the usual spelling.
    lines = [b"%s: %s\r\n" % (name.title(), value) for name, value in headers]
    head = b"%s %s HTTP/1.1\r\n%s\r\n" % (method.encode(), target, b"".join(lines))
    if head.count(b"\n") != len(lines) + 2 or not _VALID_HEAD.fullmatch(head):
        raise InvalidRequest("the request cannot be passed on: its path or a header is not valid in HTTP/1.1")
    return head


class _Response:
    """Parses one, from its head on."""

    def __init__(self, head: bytes) -> None:
        self.headers: Headers = []
        self.pieces: list[bytes] = []
        self.complete = self._in_body = False
        self._parser = httptools.HttpResponseParser(self)
        self._parser.set_dangerous_leniencies(
            lenient_optional_cr_before_lf=True
        )  # as hand-written servers need
        with suppress(httptools.HttpParserUpgrade):
            self._parser.feed_data(head)
        if not self._in_body:
            raise trio.BrokenResourceError
        self.feed = self._parser.feed_data

    def on_header(self, name: bytes, value: bytes) -> None:
        if not self._in_body:
            self.headers.append((name.lower(), value.rstrip(b" \t")))

    def on_headers_complete(self) -> None:
        if self._in_body:
            raise trio.BrokenResourceError("a second response, to no request")
        self.status, self.keep_alive = self._parser.get_status_code(), self._parser.should_keep_alive()
        self._in_body = True

    def on_body(self, data: bytes) -> None:
        self.pieces.append(data)

    def on_message_complete(self) -> None:
        self.complete = True


class _Relay:
    def __init__(self, exchange: Exchange, upstream: Upstream) -> None:
        self.heard_anything = False
        self._exchange, self._upstream, self._stream = exchange, upstream, upstream.stream
        self._received = b""
        self._sent = self._whole = False

    async def _send(self, head: bytes, piece: bytes, *, chunked: bool) -> None:
        with suppress(*_BROKEN):  # a server may answer before it has read everything
            while piece:
                await self._stream.send_all(
                    head + (b"%x\r\n%s\r\n" % (len(piece), piece) if chunked else piece)
                )
                head, piece = b"", await self._exchange.receive_some()
            await self._stream.send_all(head + b"0\r\n\r\n" * chunked)
            self._sent = True

    async def _next_response(self) -> _Response:
        while not (end := _HEAD_END.search(self._received)):
            if len(self._received) > _HEAD_LIMIT or not (
                data := await self._stream.receive_some(_HEAD_LIMIT)
            ):
                raise trio.BrokenResourceError
            self._received, self.heard_anything = self._received + data, True
        head, self._received = self._received[: end.end()], self._received[end.end() :]
        return _Response(head)

    async def _pass_unsized(self, response: _Response, *, chunked: bool) -> bool:
        data, since_piece = self._received, 0
        while True:
            response.feed(data)
            since_piece = 0 if response.pieces else since_piece + len(data)
            await self._exchange.write(b"".join(response.pieces))
            response.pieces.clear()
            if response.complete:
                return True
            data = bytes(await self._stream.receive_some(1 << 18))
            if since_piece > _HEAD_LIMIT or (chunked and not data):
                raise trio.BrokenResourceError
            if not data:
                return False

    async def _pass_body(self, response: _Response) -> bool:
        """Returns whether the connection is left between two messages."""
        exchange, named = self._exchange, dict(response.headers)
        bodiless = exchange.method == "HEAD" or response.status in (204, 304)
        if not bodiless and b"content-length" not in named:
            return await self._pass_unsized(
                response, chunked=b"chunked" in named.get(b"transfer-encoding", b"").lower()
            )
        length = 0 if bodiless else int(named[b"content-length"])
        await exchange.write(self._received[:length])
        if length > len(self._received):
            await exchange.write_from(self._stream, length - len(self._received))
        return len(self._received) <= length

    async def _pass_response(self) -> None:
        while (response := await self._next_response()).status < 200:
            if response.status == 101 and self._exchange.is_tunnel:
                await self._exchange.start_raw(101, [pair for pair in response.headers if pair[0] != b"date"])
                await self._tunnel()
                return
        await self._exchange.start_raw(response.status, _end_to_end(response.headers, [b"date"]))
        self._upstream.reusable = await self._pass_body(response) and response.keep_alive and self._sent
        self._whole = True

    async def _tunnel(self) -> None:
        async def inward() -> None:
            with suppress(*_BROKEN):
                while piece := await self._exchange.receive_some():
                    await self._stream.send_all(piece)

        async with background() as tasks:
            tasks.start_soon(inward)
            await self._exchange.write(self._received)
            while data := await self._stream.receive_some(1 << 18):
                await self._exchange.write(bytes(data))

    async def run(self, head: bytes, first: bytes, *, chunked: bool) -> None:
        """`first` is the body's first piece."""
        if first:
            async with background() as tasks:
                tasks.start_soon(partial(self._send, head, first, chunked=chunked))
                await self._pass_response()
        else:
            await self._send(head, b"", chunked=False)
            await self._pass_response()
        if self._whole:
            await self._exchange.finish()


class Proxy:
    def __init__(self, api_key: str, upstreams: Upstreams) -> None:
        self._api_key, self._upstreams = api_key.encode(), upstreams

    async def relay(self, exchange: Exchange, sandbox: Sandbox, port: int, path: bytes, wait: float) -> None:
        """Waits `wait` seconds for the port to open. Raises GuestGone if the sandbox stops meanwhile."""
        record, link, query = sandbox.record, sandbox.guest.link, exchange.scope["query_string"]
        ingress, headers = record.options.ingress, _request_headers(exchange, record, port, self._api_key)
        # Only its first piece shows whether a request of no stated length has a body.
        first = b"" if exchange.is_tunnel else await exchange.receive_some()
        if chunked := bool(first) and not any(name == b"content-length" for name, _ in headers):
            headers.append((b"transfer-encoding", b"chunked"))
        head = _request_head(exchange.method, path + b"?" * bool(query) + query, headers)
        destination = Destination(link, port, ingress.reaches_loopback, port in ingress.https_ports)
        # A server may close a kept connection just as a request goes out, so only one that can be sent
        # again may take that risk.
        repeatable = not first and exchange.method in _REPEATABLE
        try:
            for fresh in (not repeatable, True):
                async with self._upstreams.connection(destination, wait, fresh=fresh) as upstream:
                    relay = _Relay(exchange, upstream)
                    with suppress(httptools.HttpParserError, httptools.HttpParserUpgrade, *_BROKEN):
                        return await relay.run(head, first, chunked=chunked)
                if upstream.idle_since is None or relay.heard_anything:
                    break
            raise GuestError(f"the server on the sandbox's port {port} gave no valid HTTP reply")
        except GuestError:
            if link.closed:
                raise link.broken() from None
            raise
