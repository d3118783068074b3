"""Opens a WebSocket to a node or a gateway."""

import json
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import asynccontextmanager, contextmanager
from typing import Any, cast

import h11
import httpx
import trio
from trio_websocket import ConnectionRejected, WebSocketConnection, wrap_client_stream

from aenvd.http_peer import Stream
from aenvd.tunnel.dial import Address, drop
from aenvd.tunnel.errors import STREAM_ERRORS, TunnelError
from aenvd.tunnel.tasks import background

_HANDSHAKE_SECONDS = 120  # a node holds requests while it restarts, or resumes a sandbox
_RECEIVE_BYTES = 256 << 10


class _Transport:
    """A WebSocket's stream. It raises if it ends in the handshake, which trio-websocket would wait out."""

    def __init__(self, stream: Stream, server: Address) -> None:
        self.has_handshake = False
        self._stream, self._server = stream, server

    def check_handshake(self) -> None:
        if not self.has_handshake:
            raise TunnelError(f"{self._server} hung up, or does not speak HTTP")

    @contextmanager
    def _checking_failure(self) -> Iterator[None]:
        try:
            yield
        except STREAM_ERRORS:
            self.check_handshake()
            raise

    async def send_all(self, data: bytes) -> None:
        with self._checking_failure():
            await self._stream.send_all(data)

    async def receive_some(self, max_bytes: int | None) -> bytes | bytearray:
        with self._checking_failure():
            if not (data := await self._stream.receive_some(max_bytes)):
                self.check_handshake()
            return data

    async def aclose(self) -> None:
        drop(self._stream)
        self.check_handshake()


class Server:
    """A node or a gateway, with the headers that authenticate each request to it."""

    def __init__(self, url: str, headers: Mapping[str, str]) -> None:
        try:
            parsed = httpx.URL(url)
            is_valid = parsed.scheme in ("http", "https") and parsed.host and (parsed.port or 0) < 65536
        except (httpx.InvalidURL, UnicodeError):
            is_valid = False
        if not is_valid:
            raise TunnelError(f"the API's URL must look like http://localhost:8000, not {url!r}")
        if not all(value.isascii() and value.isprintable() for value in headers.values()):
            raise TunnelError("the API key holds a line break or a character that is not ASCII")
        self._address = Address(parsed, uses_proxies=True)
        self._host, self._prefix = parsed.netloc.decode(), parsed.raw_path.decode().rstrip("/")
        self._headers = [(name.encode(), value.strip().encode()) for name, value in headers.items()]

    def __str__(self) -> str:
        return str(self._address)

    def _refusal(self, rejected: ConnectionRejected) -> TunnelError:
        try:
            reply = json.loads(rejected.body or b"")
            return TunnelError(str(reply["message"]), rejected.status_code, reply.get("error_code"))
        except (ValueError, TypeError, KeyError):
            return TunnelError(f"{self} answered {rejected.status_code}, but not as aenvd does")

    @asynccontextmanager
    async def websocket(self, target: str) -> AsyncIterator[WebSocketConnection]:
        """Raises TunnelError if it cannot be opened. Leaving the block cuts it, with no closing handshake."""
        stream = await self._address.connect()
        transport = _Transport(stream, self._address)
        try:
            async with background() as tasks:
                with trio.move_on_after(_HANDSHAKE_SECONDS) as handshake:
                    connection = await wrap_client_stream(
                        tasks,
                        cast(Any, transport),
                        self._host,
                        self._prefix + target,
                        extra_headers=list(self._headers),
                        receive_buffer_size=_RECEIVE_BYTES,
                    )
                if handshake.cancelled_caught:
                    raise TunnelError(f"{self} did not answer in {_HANDSHAKE_SECONDS} s")
                transport.has_handshake = True
                yield connection
        except ConnectionRejected as rejected:
            raise self._refusal(rejected) from None
        except h11.LocalProtocolError:  # trio-websocket's own failure, at a reply that is not HTTP
            transport.check_handshake()
            raise
        finally:
            drop(stream)
