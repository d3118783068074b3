"""Hypercorn's connections under an accept loop of our own, so that one bad request ends only its own."""

import socket
from contextlib import suppress
from types import ModuleType
from typing import Any

import trio
from hypercorn import protocol
from hypercorn.app_wrappers import ASGIWrapper
from hypercorn.config import Config
from hypercorn.protocol import h2, h11
from hypercorn.trio.tcp_server import TCPServer
from hypercorn.trio.worker_context import WorkerContext
from hypercorn.typing import ASGIFramework, LifespanState

from aenvd.log import log
from aenvd.proxy.http2 import Http2, Outbox
from aenvd.proxy.streams import Stream, Tunnel
from aenvd.proxy.tls import Certificate
from aenvd.tasks import background


def _replace_classes() -> None:
    """Hypercorn has no other way to be given them."""
    replacements: dict[ModuleType, dict[str, type]] = {
        protocol: {"H2Protocol": Http2},
        h11: {"HTTPStream": Stream, "WSStream": Tunnel},
        h2: {"HTTPStream": Stream, "WSStream": Stream, "StreamBuffer": Outbox},
    }
    for module, classes in replacements.items():
        vars(module).update(classes)


class _Connection(TCPServer):
    async def _read_data(self) -> None:
        await super()._read_data()
        await self.context.terminated.set()  # or its idle timer would keep the socket for minutes


def _settings() -> Config:
    settings = Config()
    settings.keep_alive_timeout = 620  # longer than clients pool a connection, so they close it first
    settings.keep_alive_max_requests = 1 << 62
    settings.max_app_queue_size = 2
    settings.h11_max_incomplete_size = 64 << 10
    settings.include_server_header = False
    return settings


async def _close_when_cancelled(stream: trio.SocketStream) -> None:
    # Hypercorn shields its writes, so a stalled client could otherwise hold up a shutdown.
    try:
        await trio.sleep_forever()
    finally:
        stream.socket.close()


async def serve_http(
    app: ASGIFramework, listener: socket.socket, certificate: Certificate | None = None
) -> None:
    """Until cancelled, which drops every connection."""
    _replace_classes()
    wrapper, settings = ASGIWrapper(app), _settings()

    async def attend(stream: trio.SocketStream) -> None:
        try:
            with suppress(OSError):  # a peer that vanishes must not leave its streams attached for ever
                stream.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            async with background() as tasks:
                tasks.start_soon(_close_when_cancelled, stream)
                carrier: Any = stream  # Hypercorn's annotation forgets plain streams
                if certificate:
                    carrier = trio.SSLStream(
                        stream, certificate.context(), server_side=True, https_compatible=True
                    )
                await _Connection(wrapper, settings, WorkerContext(None), LifespanState({}), carrier).run()
        except Exception as error:
            log.warning("dropped a connection", error=repr(error))

    await trio.serve_listeners(attend, [trio.SocketListener(trio.socket.from_stdlib_socket(listener))])
