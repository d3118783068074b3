"""The HTTP client with which one role of a cluster calls another, or relays a client's request to it.

A request has no timeout, since a stream may last for hours. Instead, when a request is slow, the server is
probed. If the probe gets no answer, of any status, all requests to the server are cancelled.

This uses the proxy's forwarding code, not httpx, because all of a gateway's traffic passes through it,
WebSockets included, and httpx takes several times the CPU for each request.
"""

import socket
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager, suppress
from functools import partial
from typing import Any
from urllib.parse import urlsplit

import trio

from aenvd._util.sockets import RawSocketStream
from aenvd._util.tasks import background, keep_running
from aenvd.cluster.rpc.auth import ClusterCredentials
from aenvd.cluster.rpc.buffered_request import BufferedRequest
from aenvd.cluster.rpc.messages import MAX_MISSED_REPORTS, Member
from aenvd.cluster.rpc.paths import is_repeatable
from aenvd.cluster_trust import CLUSTER_HEADERS, SEAL_HEADER, SECRET_HEADER, client_context
from aenvd.config.schema import Config
from aenvd.errors import OutcomeUnknown, Unavailable
from aenvd.proxy.exchange import Exchange
from aenvd.proxy.forward import Forwarder, begin_request, forwarded_headers
from aenvd.proxy.routing import LIVENESS_PATH
from aenvd.proxy.upstream import UpstreamPool

_CONNECT_TIMEOUT, MIN_SILENCE_TIMEOUT = 3, 8
_KEEP_ALIVE_SECONDS, _MAX_IDLE_CONNECTIONS = 30, 256


class NoAnswer(Unavailable):
    """The server gave no complete response, so the request may or may not have taken effect."""


class Unreachable(NoAnswer):
    """No connection could be made.

    None of the request's body was consumed and nothing was sent, so the request can go to another server.
    """


@contextmanager
def _naming_node(node: Member) -> Iterator[None]:
    """Put the node's ID in the text of a NoAnswer that the block raises."""
    try:
        yield
    except NoAnswer as error:
        raise type(error)(f"node {node.id} is unreachable: {error}", reason="node_unreachable") from None


def outcome_unknown(error: NoAnswer) -> OutcomeUnknown:
    return OutcomeUnknown(
        f"{error}. The request may have taken effect, so check before you repeat it", reason="outcome_unknown"
    )


class RpcClient:
    def __init__(self, config: Config, credentials: ClusterCredentials) -> None:
        self.silence_timeout = max(MAX_MISSED_REPORTS * config.report_interval, MIN_SILENCE_TIMEOUT)
        self._config, self._credentials, self._tls = config, credentials, client_context(config)
        self._upstreams = UpstreamPool(_KEEP_ALIVE_SECONDS, _MAX_IDLE_CONNECTIONS)
        self._in_flight: dict[str, set[trio.CancelScope]] = {}
        self._failed_at: dict[str, float] = {}

    def failed_recently(self, url: str) -> bool:
        """Whether the last request to `url` went unanswered, less than `silence_timeout` seconds ago."""
        return url in self._failed_at and trio.current_time() - self._failed_at[url] < self.silence_timeout

    async def _dial(self, url: str, undo: AsyncExitStack) -> trio.abc.Stream:
        parts = urlsplit(url)
        host, secure = parts.hostname or "", parts.scheme == "https"
        try:
            with trio.fail_after(_CONNECT_TIMEOUT):
                plain = await trio.open_tcp_stream(host, parts.port or (443 if secure else 80))
                undo.callback(plain.socket.close)
                plain.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
                if not secure:
                    return RawSocketStream(plain.socket)
                name = self._config.cluster.tls_name or host
                stream = trio.SSLStream(
                    RawSocketStream(plain.socket), self._tls, server_hostname=name, https_compatible=True
                )
                await stream.do_handshake()
                return stream
        except (OSError, trio.BrokenResourceError, trio.TooSlowError) as error:
            cause = error.__cause__ or error
            while isinstance(cause, BaseExceptionGroup):
                cause = cause.exceptions[0]
            why = "no answer" if isinstance(error, trio.TooSlowError) else str(cause) or "it hung up"
            raise Unreachable(f"cannot connect to {url} ({why})") from None

    @contextmanager
    def _watched(self, url: str) -> Iterator[None]:
        """Let `_probe` cancel the block if `url` stops answering. Record whether an answer came."""
        scopes = self._in_flight.setdefault(url, set())
        try:
            with trio.CancelScope() as scope:
                scopes.add(scope)
                yield
            if scope.cancelled_caught:
                raise NoAnswer(f"{url} has stopped answering")
        except NoAnswer:
            self._failed_at[url] = trio.current_time()
            raise
        else:
            self._failed_at.pop(url, None)
        finally:
            scopes.discard(scope)
            if not scopes:
                del self._in_flight[url]

    async def _send(
        self, exchange: Exchange, url: str, own_headers: Mapping[str, str], *, fresh: bool = False
    ) -> None:
        headers = forwarded_headers(exchange, dict(own_headers), CLUSTER_HEADERS)
        fresh = fresh or url in self._failed_at  # after a failure, idle connections may be dead too
        async with self._upstreams.connection(url, partial(self._dial, url), fresh=fresh) as upstream:
            request = await begin_request(exchange, exchange.scope["raw_path"], headers)
            if not await Forwarder(exchange, upstream).run(request):
                raise NoAnswer(f"{url} broke off its answer")

    async def relay(self, exchange: Exchange, node: Member, *, fresh: bool = False) -> None:
        """Pass a client's request to `node`, and stream the response back.

        `fresh` forces a new connection. A node that is cut off then raises Unreachable, whereas on an idle
        connection the request would be sent and its outcome left unknown.
        """
        seal = {SEAL_HEADER: self._credentials.seal(node.id)}
        try:
            with _naming_node(node), self._watched(node.url):
                await self._send(exchange, node.url, seal, fresh=fresh)
        except NoAnswer as error:
            if isinstance(error, Unreachable) or is_repeatable(exchange):
                raise
            # NoAnswer would become a 503, which clients retry. That is unsafe for this request.
            raise outcome_unknown(error) from None

    async def call(self, url: str, request: str, message: object = None, *, node: str | None = None) -> Any:
        """Make this role's own request, with the cluster secret, to a scheduler or a node.

        If `url` is a node's, `node` is that node's ID. Returns the response's JSON, or raises the error that
        the response describes.
        """
        buffered = BufferedRequest.from_message(request, message)
        seal = {SEAL_HEADER: self._credentials.seal(node)} if node else {}
        with self._watched(url):
            await self._send(buffered, url, {SECRET_HEADER: self._credentials.secret, **seal})
        return buffered.result()

    async def call_node(self, node: Member, request: str, message: object = None) -> Any:
        with _naming_node(node):
            return await self.call(node.url, request, message, node=node.id)

    async def _probe(self, url: str, probing: set[str]) -> None:
        """Cancel every request to `url`, unless the server answers a probe within `silence_timeout`."""
        give_up = trio.current_time() + self.silence_timeout
        with trio.move_on_at(give_up) as waiting:
            while True:
                with suppress(NoAnswer):
                    await self._send(
                        BufferedRequest.from_message(f"GET {LIVENESS_PATH}"), url, {}, fresh=True
                    )
                    break
                await trio.sleep(1)
        if waiting.cancelled_caught:
            for scope in self._in_flight.get(url, ()):
                scope.cancel()
        probing.discard(url)

    async def keep_probing(self) -> None:
        """Probe each server that has had a request in flight for `config.report_interval` or longer."""
        probing: set[str] = set()
        async with background() as tasks:
            tasks.start_soon(self._upstreams.keep_closing_idle)
            while True:
                before = {url: set(scopes) for url, scopes in self._in_flight.items()}
                await trio.sleep(self._config.report_interval)
                for url, scopes in before.items():
                    if url not in probing and not scopes.isdisjoint(self._in_flight.get(url, ())):
                        probing.add(url)
                        tasks.start_soon(keep_running, self._probe, url, probing)


@asynccontextmanager
async def open_rpc_client(config: Config, credentials: ClusterCredentials) -> AsyncIterator[RpcClient]:
    rpc = RpcClient(config, credentials)
    async with background() as tasks:
        tasks.start_soon(keep_running, rpc.keep_probing)
        yield rpc
