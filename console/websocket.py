"""The server's end of a WebSocket, over an exchange that is a raw tunnel."""

import trio
from wsproto.connection import Connection, ConnectionState, ConnectionType
from wsproto.events import BytesMessage, CloseConnection, Event, Message, Ping, TextMessage
from wsproto.utilities import generate_accept_token

from aenvd.errors import InvalidRequest, TooLarge
from aenvd.proxy.exchange import Exchange

MESSAGE_LIMIT = 64 << 10


def offered_protocols(exchange: Exchange) -> list[str]:
    return [each.strip() for each in exchange.headers.get("sec-websocket-protocol", "").split(",")]


class WebSocket:
    def __init__(self, exchange: Exchange) -> None:
        self._exchange, self._connection = exchange, Connection(ConnectionType.SERVER)
        self._sending = trio.Lock()

    async def accept(self, protocol: str) -> None:
        headers = self._exchange.headers
        if not (self._exchange.is_tunnel and headers.get("sec-websocket-version") == "13"):
            raise InvalidRequest("this address takes only WebSockets, of version 13")
        proof = generate_accept_token(headers.get("sec-websocket-key", "").encode()).decode()
        upgrade = {"Connection": "Upgrade", "Upgrade": "websocket"}
        await self._exchange.start(
            101, {**upgrade, "Sec-WebSocket-Accept": proof, "Sec-WebSocket-Protocol": protocol}
        )

    async def _send(self, event: Event) -> None:
        async with self._sending:
            state = self._connection.state
            may_close = state is ConnectionState.REMOTE_CLOSING and isinstance(event, CloseConnection)
            if state is ConnectionState.OPEN or may_close:
                await self._exchange.write(self._connection.send(event))

    async def send(self, message: str | bytes) -> None:
        await self._send(TextMessage(message) if isinstance(message, str) else BytesMessage(message))

    async def ping(self) -> None:
        await self._send(Ping())

    async def close(self) -> None:
        await self._send(CloseConnection(1000))

    async def receive(self) -> str | bytes | None:
        """None once the client has closed, or broken the protocol."""
        message = bytearray()
        while True:
            for event in self._connection.events():
                if isinstance(event, CloseConnection):
                    return None
                if isinstance(event, Ping):
                    await self._send(event.response())
                elif isinstance(event, Message):
                    message += event.data.encode() if isinstance(event, TextMessage) else event.data
                    if len(message) > MESSAGE_LIMIT:
                        raise TooLarge(f"a message is past the limit of {MESSAGE_LIMIT} bytes")
                    if event.message_finished:
                        return message.decode() if isinstance(event, TextMessage) else bytes(message)
            if not (data := await self._exchange.receive_some()):
                return None
            self._connection.receive_data(data)
