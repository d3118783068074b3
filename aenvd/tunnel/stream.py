"""A tunnel: one TCP connection of a guest's, carried in a WebSocket. api/envd/tunnels.py is the other end.

Binary messages carry the bytes, and a text message is a half-close. A WebSocket that ends before that message
stands for a reset. Each connection has a WebSocket of its own, so TCP's flow control holds from end to end.
"""

import socket
import struct
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import NoReturn

import trio
from trio_websocket import ConnectionClosed, WebSocketConnection

from aenvd.http_peer import Stream, transport_of
from aenvd.tunnel.errors import STREAM_ERRORS
from aenvd.tunnel.tasks import background
from aenvd.tunnel.websocket import Server

PIECE_BYTES = 128 << 10
_HEARTBEAT_SECONDS = 20


class Tunnel:
    """Its methods raise BrokenResourceError once the connection has been cut."""

    def __init__(self, websocket: WebSocketConnection) -> None:
        self.has_ended = False  # whether the guest has sent all that it will
        self._websocket, self._has_sent_eof = websocket, False

    async def _send(self, message: str | bytes) -> None:
        try:
            await self._websocket.send_message(message)
        except ConnectionClosed:
            raise trio.BrokenResourceError from None

    async def _receive(self) -> str | bytes:
        try:
            return await self._websocket.get_message()
        except ConnectionClosed:
            raise trio.BrokenResourceError from None

    async def send_all(self, data: bytes | bytearray) -> None:
        await self._send(bytes(data))

    async def send_eof(self) -> None:
        if not self._has_sent_eof:
            self._has_sent_eof = True
            await self._send("end")

    async def receive_some(self) -> bytes:
        """Returns b"" at the end. Safe to cancel."""
        while not self.has_ended:
            if isinstance(message := await self._receive(), str):
                self.has_ended = True
            elif message:
                return message
        return b""

    async def raise_when_cut(self) -> NoReturn:
        """Call this after the guest's half-close, since nothing else would notice a cut."""
        while True:
            await self._receive()


async def _send_heartbeats(websocket: WebSocketConnection) -> None:
    # These keep a load balancer from closing a quiet tunnel. A ping would need an answer, which could wait
    # for ever behind data that its receiver is not reading.
    with suppress(ConnectionClosed):
        while True:
            await trio.sleep(_HEARTBEAT_SECONDS)
            await websocket.pong()


@asynccontextmanager
async def open_tunnel(server: Server, target: str) -> AsyncIterator[Tunnel]:
    """Raises TunnelError if it cannot be opened. A stream's error in the block is caught, and resets it.

    Otherwise leaving the block waits until the guest has closed its end, so that nothing sent to it is lost.
    """
    async with server.websocket(target) as websocket, background() as tasks:
        tasks.start_soon(_send_heartbeats, websocket)
        with suppress(*STREAM_ERRORS):
            yield (tunnel := Tunnel(websocket))
            await tunnel.send_eof()
            while await tunnel.receive_some():
                pass
            await websocket.aclose()


async def splice(tunnel: Tunnel, local: Stream) -> None:
    """Copy bytes both ways until both have ended. If the tunnel is cut, closing `local` will reset it."""
    transport, received_all = transport_of(local), trio.Event()

    async def copy_from_guest() -> None:
        while data := await tunnel.receive_some():
            await local.send_all(data)
        await transport.send_eof()
        received_all.set()
        await tunnel.raise_when_cut()

    try:
        async with background() as tasks:
            tasks.start_soon(copy_from_guest)
            while data := await local.receive_some(PIECE_BYTES):
                await tunnel.send_all(data)
            await tunnel.send_eof()
            await received_all.wait()
    finally:
        if not received_all.is_set():  # an ordinary close would make a part look like the whole
            with suppress(OSError):
                transport.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
