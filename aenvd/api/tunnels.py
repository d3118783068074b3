"""A sandbox's /tunnel: one TCP connection to a port in the guest, in a WebSocket so that proxies pass it.

Binary messages carry the bytes. A text message says that its sender has no more, like a half-close.
"""

from contextlib import suppress

import trio
from wsproto import events
from wsproto.connection import SERVER, Connection, ConnectionState
from wsproto.utilities import generate_accept_token

from aenvd.errors import InvalidRequest
from aenvd.proxy.exchange import Exchange, whole_number
from aenvd.sandbox.guest import Guest
from aenvd.sockets import Wire
from aenvd.tasks import background
from aenvd.vm.ports import connected

_BROKEN = (trio.BrokenResourceError, trio.ClosedResourceError)


class _Tunnel:
    def __init__(self, exchange: Exchange, wire: Wire) -> None:
        self._exchange, self._wire = exchange, wire
        self._socket, self._sending = Connection(SERVER), trio.StrictFIFOLock()

    async def _send(self, event: events.Event) -> None:
        async with self._sending:
            if self._socket.state is ConnectionState.OPEN or isinstance(event, events.CloseConnection):
                await self._exchange.write(self._socket.send(event))

    async def outward(self) -> None:
        with suppress(*_BROKEN):
            while data := await self._wire.receive_some(1 << 18):
                await self._send(events.BytesMessage(data))
        await self._send(events.TextMessage("end"))

    async def inward(self) -> None:
        """Returns when the client closes, or the guest takes no more."""
        while data := await self._exchange.receive_some():
            self._socket.receive_data(bytes(data))
            for event in self._socket.events():
                try:
                    match event:
                        case events.BytesMessage():
                            await self._wire.send_all(event.data)
                        case events.TextMessage():
                            await self._wire.send_eof()
                        case events.Ping():
                            await self._send(event.response())
                        case events.CloseConnection():
                            return await self._send(event.response())
                except _BROKEN:
                    return await self._send(events.CloseConnection(1011, "the guest closed the connection"))


async def serve(exchange: Exchange, guest: Guest) -> None:
    port, key = (
        whole_number(exchange.query.get("port", ""), "port"),
        exchange.headers.get("sec-websocket-key"),
    )
    if not 0 < port < 65536:
        raise InvalidRequest(f"port must be between 1 and 65535, not {port}")
    if not exchange.is_tunnel or not key:
        raise InvalidRequest("/tunnel takes a WebSocket, over HTTP/1.1")
    # Whoever has the token can run commands there, so the guest's loopback is not kept from them.
    async with connected(guest.link, port, 0, loopback=True) as wire, background() as tasks:
        accept = generate_accept_token(key.encode("latin-1")).decode()
        await exchange.start(
            101, {"Connection": "upgrade", "Upgrade": "websocket", "Sec-WebSocket-Accept": accept}
        )
        tunnel = _Tunnel(exchange, wire)
        tasks.start_soon(tunnel.outward)
        await tunnel.inward()
