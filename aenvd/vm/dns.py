"""Forwards guests' DNS to the host's resolvers, which are often on addresses that guests cannot reach."""

import socket
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from pathlib import Path

import trio

from aenvd.tasks import task_group
from aenvd.vm.addresses import DNS_ADDRESS
from aenvd.vm.network import Namespace

Resolver = tuple[str, int]

_PORT = 53
_HEADER_SIZE = 12
_QUERY_SECONDS = 3
_CONNECTION_SECONDS = 15
_QUERIES_PER_GUEST = 64
_SERVER_FAILURE = 2


def host_resolvers() -> list[Resolver]:
    with suppress(OSError):
        lines = (line.split() for line in Path("/etc/resolv.conf").read_text(errors="replace").splitlines())
        if found := [(words[1], _PORT) for words in lines if len(words) > 1 and words[0] == "nameserver"]:
            return found
    return [("127.0.0.1", _PORT)]  # as the C library assumes


def _failure_for(query: bytes) -> bytes:
    return query[:2] + bytes([query[2] | 0x80, 0x80 | _SERVER_FAILURE]) + query[4:]


async def _copy(source: trio.SocketStream, sink: trio.SocketStream) -> None:
    async for data in source:
        await sink.send_all(data)
    await sink.send_eof()


class DnsForwarder:
    def __init__(self, router: Namespace, configured: Sequence[Resolver]) -> None:
        self._router, self._configured = router, configured
        self._in_flight: Counter[str] = Counter()

    def _resolvers(self) -> Sequence[Resolver]:
        return self._configured or host_resolvers()

    async def serve(self, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED) -> None:
        with (
            trio.socket.from_stdlib_socket(self._router.socket(socket.SOCK_DGRAM)) as datagrams,
            trio.socket.from_stdlib_socket(self._router.socket()) as listener,
        ):
            await datagrams.bind((DNS_ADDRESS, _PORT))
            await listener.bind((DNS_ADDRESS, _PORT))
            listener.listen()
            async with task_group() as tasks:
                tasks.start_soon(self._accept_connections, listener, tasks)
                task_status.started()
                while True:
                    query, guest = await datagrams.recvfrom(4096)
                    if len(query) >= _HEADER_SIZE and self._admit(guest[0]):
                        tasks.start_soon(self._attend, guest[0], self._answer, datagrams, query, guest)

    def _admit(self, guest: str) -> bool:
        if self._in_flight[guest] >= _QUERIES_PER_GUEST:
            return False
        self._in_flight[guest] += 1
        return True

    async def _attend(self, guest: str, work: Callable[..., Awaitable[None]], *arguments: object) -> None:
        try:
            with suppress(OSError, trio.BrokenResourceError), trio.move_on_after(_CONNECTION_SECONDS):
                await work(*arguments)
        finally:
            self._in_flight -= Counter([guest])

    async def _answer(self, datagrams: trio.socket.SocketType, query: bytes, guest: Resolver) -> None:
        for resolver in self._resolvers():
            family = socket.AF_INET6 if ":" in resolver[0] else socket.AF_INET
            with (
                suppress(OSError),
                trio.move_on_after(_QUERY_SECONDS),
                trio.socket.socket(family, socket.SOCK_DGRAM) as upstream,
            ):
                await upstream.connect(resolver)
                await upstream.send(query)
                await datagrams.sendto(await upstream.recv(65535), guest)
                return
        await datagrams.sendto(_failure_for(query), guest)

    async def _accept_connections(self, listener: trio.socket.SocketType, tasks: trio.Nursery) -> None:
        while True:
            try:
                connection, guest = await listener.accept()
            except OSError:
                await trio.sleep(0.1)
                continue
            if self._admit(guest[0]):
                tasks.start_soon(self._attend, guest[0], self._relay, connection)
            else:
                connection.close()

    async def _relay(self, connection: trio.socket.SocketType) -> None:
        async with trio.SocketStream(connection) as guest:
            for resolver in self._resolvers():
                with suppress(OSError):
                    async with await trio.open_tcp_stream(*resolver) as upstream, task_group() as tasks:
                        tasks.start_soon(_copy, guest, upstream)
                        tasks.start_soon(_copy, upstream, guest)
                    return
