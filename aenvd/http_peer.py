"""One end of an HTTP/1 relay between a guest and a server. A service's caller and a runner both use it."""

import json
from collections.abc import Collection
from http import HTTPStatus
from typing import Protocol

import h11
import trio

Headers = list[tuple[bytes, bytes]]
Stream = trio.SocketStream | trio.SSLStream["Stream"]
HOP_BY_HOP = frozenset(b"connection keep-alive proxy-connection te trailer upgrade http2-settings".split())
CLOSE, UPGRADE = [(b"Connection", b"close")], [(b"Connection", b"Upgrade"), (b"Upgrade", b"websocket")]
_HEAD_LIMIT = 64 << 10
_REUSE_SECONDS = 1  # shorter than servers keep an idle connection, so that a request never meets its close
_MAX_PIECES_PER_SEND = 64  # a body of tiny chunks must not keep other connections waiting


class ByteStream(Protocol):
    async def receive_some(self) -> bytes | bytearray: ...
    async def send_all(self, data: bytes, /) -> None: ...


class Refusal(Exception):
    """The relay must answer the request itself, and then close the connection."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


def transport_of(stream: Stream) -> trio.SocketStream:
    """The TCP connection under any layers of TLS."""
    return transport_of(stream.transport_stream) if isinstance(stream, trio.SSLStream) else stream


def end_to_end(message: h11.Request | h11.Response, also_dropped: Collection[bytes] = ()) -> Headers:
    dropped = {*HOP_BY_HOP, *also_dropped}
    if any(name == b"transfer-encoding" for name, _ in message.headers):
        dropped.add(b"content-length")  # h11 goes by the encoding, but the next reader might not
    return [(name, value) for name, value in message.headers.raw_items() if name.lower() not in dropped]


class HttpPeer:
    """The guest or the server: a stream, and the state of HTTP on it."""

    def __init__(self, stream: ByteStream, role: type[h11.CLIENT] | type[h11.SERVER]) -> None:
        self.stream, self.http = stream, h11.Connection(role, _HEAD_LIMIT)

    async def receive(self) -> None:
        self.http.receive_data(bytes(await self.stream.receive_some()))

    async def next_event(self) -> object:
        while (event := self.http.next_event()) is h11.NEED_DATA:
            await self.receive()
        return event

    async def pass_body(self, sink: "HttpPeer", head: bytes) -> None:
        """Send `head` and then this peer's body, as it comes, to `sink`. Trailers are left out."""
        pieces = [head]
        while not isinstance(event := self.http.next_event(), h11.EndOfMessage):
            if isinstance(event, h11.Data):
                pieces.append(sink.http.send(event))
            if pieces and (event is h11.NEED_DATA or len(pieces) > _MAX_PIECES_PER_SEND):
                await sink.stream.send_all(b"".join(pieces))
                pieces.clear()
            if event is h11.NEED_DATA:
                await self.receive()
        if rest := b"".join([*pieces, sink.http.send(h11.EndOfMessage())]):
            await sink.stream.send_all(rest)

    def start_next_cycle(self) -> bool:
        """Returns False if the connection can carry no further request."""
        if can_go_on := self.http.our_state is self.http.their_state is h11.DONE:
            self.http.start_next_cycle()
        return can_go_on

    async def refuse(self, refusal: Refusal, method: bytes) -> None:
        """Answer this peer's request with an error. Raises BrokenResourceError if a reply has begun."""
        http, status = self.http, refusal.status
        if http.our_state not in (h11.IDLE, h11.SEND_RESPONSE):
            raise trio.BrokenResourceError
        body = json.dumps({"code": status, "message": str(refusal)}).encode()
        headers = [(b"Content-Type", b"application/json"), (b"Content-Length", b"%d" % len(body)), *CLOSE]
        head = http.send(h11.Response(status_code=status, headers=headers, reason=HTTPStatus(status).phrase))
        await self.stream.send_all(head if method == b"HEAD" else head + body)


class ServerPeer(HttpPeer):
    """The relay's connection to the server, which may carry the guest's next request too."""

    stream: Stream
    idle_since = 0.0

    @property
    def is_reusable(self) -> bool:
        transport = transport_of(self.stream)
        is_quiet = self.http.trailing_data == (b"", False) and not transport.socket.is_readable()
        return is_quiet and trio.current_time() - self.idle_since < _REUSE_SECONDS
