"""Requests to the API's handler, made in this process, with back-pressure both ways."""

from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager, suppress
from contextvars import Context
from typing import Any, cast
from urllib.parse import unquote

import trio

from aenvd.log import log
from aenvd.proxy.direct import Handler
from aenvd.proxy.exchange import Exchange

Source = Callable[[], Awaitable[bytes]]  # the next piece, or nothing at the end


class ApiError(Exception):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class CutShort(ApiError):
    def __init__(self) -> None:
        super().__init__(502, "the reply was cut short; the sandbox may have stopped")


class _Request(Exchange):
    def __init__(self, method: str, target: str, headers: Mapping[str, str], body: bytes | Source) -> None:
        path, _, query = target.partition("?")
        length = {"content-length": str(len(body))} if isinstance(body, bytes) else {}
        named = {"host": "localhost", **length, **headers}
        scope = {
            "type": "http",
            "asgi": {"version": "3.0", "spec_version": "2.1"},
            "http_version": "1.1",
            "scheme": "http",
            "method": method,
            "path": unquote(path),
            "raw_path": path.encode(),
            "root_path": "",
            "query_string": query.encode(),
            "headers": [(name.encode(), value.encode()) for name, value in named.items()],
            "client": None,
            "server": None,
            "extensions": {},
        }
        super().__init__(cast(Any, scope))
        self._body = body
        self._outbox, self.messages = trio.open_memory_channel[Any](1)

    async def receive_some(self) -> bytes:
        if isinstance(self._body, bytes):
            piece, self._body = self._body, b""
        elif not (piece := await self._body()):
            self._body = b""
        return piece

    @property
    def is_read(self) -> bool:
        return not self._body

    async def _deliver(self, message: Any) -> None:
        with suppress(trio.BrokenResourceError):
            await self._outbox.send(message)

    async def perform(self, handle: Handler) -> None:
        with self._outbox:
            try:
                await handle(self)
            except Exception:
                log.exception("a request of the console failed", path=self.path)


class Reply:
    """Its methods raise CutShort."""

    status: int
    headers: dict[str, str]

    def __init__(self, messages: trio.MemoryReceiveChannel[Any]) -> None:
        self._messages, self._more_body = messages, True

    async def _next(self) -> Any:
        try:
            return await self._messages.receive()
        except trio.EndOfChannel:
            raise CutShort from None

    async def receive_head(self) -> None:
        head = await self._next()
        self.status = head["status"]
        self.headers = {name.decode().lower(): value.decode("latin-1") for name, value in head["headers"]}

    async def receive_some(self) -> bytes:
        while self._more_body:
            message = await self._next()
            self._more_body = message.get("more_body", False)
            if message.get("body"):
                return bytes(message["body"])
        return b""

    async def read(self, most: int | None = None) -> bytes:
        content = bytearray()
        while (most is None or len(content) < most) and (piece := await self.receive_some()):
            content += piece
        return bytes(content[:most])


class Caller:
    def __init__(self, handle: Handler, tasks: trio.Nursery) -> None:
        self._handle, self._tasks = handle, tasks

    @asynccontextmanager
    async def open(
        self, method: str, target: str, headers: Mapping[str, str], body: bytes | Source
    ) -> AsyncIterator[Reply]:
        """Leaving the block is like hanging up: the API still finishes what must not be left half done."""
        request = _Request(method, target, headers, body)
        # In an empty context, or the API's Quart would find the console's request in it.
        Context().run(self._tasks.start_soon, request.perform, self._handle)
        try:
            reply = Reply(request.messages)
            await reply.receive_head()
            yield reply
        finally:
            request.while_connected.cancel()
            request.messages.close()
