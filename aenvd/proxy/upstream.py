"""Connections to guests' servers. One that is kept belongs to its link, so it never outlives a restore."""

import ssl
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from functools import cache
from typing import NamedTuple

import trio
from attrs import define

from aenvd.sockets import Wire
from aenvd.vm.link import Link
from aenvd.vm.ports import connected

# Shorter than any common server keeps an idle connection, so that no request races with its closing.
_KEPT_SECONDS = 1
_MOST_KEPT = 16


@cache
def _any_certificate() -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    return context


class Destination(NamedTuple):
    link: Link
    port: int
    loopback: bool
    secure: bool


@define
class Upstream:
    stream: trio.abc.Stream
    undo: AsyncExitStack
    idle_since: float | None = None  # None until it has been kept once
    reusable: bool = False  # for its user to set


class Upstreams:
    def __init__(self) -> None:
        self._kept: dict[Destination, list[Upstream]] = {}
        self._has_some = trio.Event()

    async def _take(self, destination: Destination) -> Upstream | None:
        while kept := self._kept.get(destination):
            upstream = kept.pop()
            if isinstance(upstream.stream, Wire) and upstream.stream.is_quiet:
                return upstream
            await upstream.undo.aclose()
        return None

    async def _dial(self, destination: Destination, wait: float) -> Upstream:
        link, port, loopback, secure = destination
        undo = AsyncExitStack()
        plain = await undo.enter_async_context(connected(link, port, wait, loopback=loopback))
        return Upstream(
            trio.SSLStream(plain, _any_certificate(), https_compatible=True) if secure else plain, undo
        )

    @asynccontextmanager
    async def connection(
        self, destination: Destination, wait: float, *, fresh: bool
    ) -> AsyncIterator[Upstream]:
        upstream = (not fresh and await self._take(destination)) or await self._dial(destination, wait)
        upstream.reusable = False
        try:
            yield upstream
        finally:
            kept = self._kept.setdefault(destination, [])
            self._has_some.set()
            if upstream.reusable and not destination.secure and len(kept) < _MOST_KEPT:
                upstream.idle_since = trio.current_time()
                kept.append(upstream)
            else:
                await upstream.undo.aclose()

    async def keep_closing_idle(self) -> None:
        while True:
            if not self._kept:
                self._has_some = trio.Event()
                await self._has_some.wait()
            await trio.sleep(_KEPT_SECONDS / 2)
            stale = trio.current_time() - _KEPT_SECONDS / 2
            for destination, kept in list(self._kept.items()):
                while kept and (kept[0].idle_since or 0) < stale:
                    await kept.pop(0).undo.aclose()
                if not kept:
                    del self._kept[destination]
