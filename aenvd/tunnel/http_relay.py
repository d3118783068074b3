"""Passes the HTTP requests on one of a guest's connections to a server, each with the sandbox's ID.

The guest is not trusted. So each request is parsed and written anew, and none of the guest's bytes reach the
server where it could take them for the head of a request.
"""

import re
from collections.abc import Callable
from contextlib import suppress

import h11
import trio

from aenvd.http_peer import CLOSE, UPGRADE, HttpPeer, Refusal, ServerPeer, end_to_end, transport_of
from aenvd.tunnel.dial import Address, drop
from aenvd.tunnel.errors import STREAM_ERRORS, TunnelError, cause_of
from aenvd.tunnel.stream import Tunnel, splice
from aenvd.tunnel.tasks import background

ID_HEADER = b"Aenv-Sandbox-Id"

# CGI and WSGI give Aenv_Sandbox_Id, and in some servers any other punctuation, the same name as the true one.
_LIKE_ID_HEADER = re.compile(rb"aenv[^a-z0-9]sandbox[^a-z0-9]id", re.IGNORECASE)
_IDLE_SECONDS = 120  # longer than clients keep an idle connection, so that the guest closes first


def _check(request: h11.Request) -> None:
    if not request.http_version.startswith(b"1."):
        raise Refusal(505, "a service takes only HTTP/1; expose it with a tcp:// URL for anything else")
    if request.method == b"CONNECT" or not request.target.startswith(b"/"):
        raise Refusal(400, "a service is not a proxy, so a request's target must be a path")


def _for_server(request: h11.Request, host: bytes, sandbox_id: bytes) -> h11.Request:
    named = dict(request.headers)
    headers = [(b"Host", host), (ID_HEADER, sandbox_id)]
    headers += [pair for pair in end_to_end(request, [b"host"]) if not _LIKE_ID_HEADER.fullmatch(pair[0])]
    if b"transfer-encoding" in named or int(named.get(b"content-length", 0)):
        # A simple server that leaves a body unread would take it for the next request, with any ID in it.
        headers += CLOSE
    elif named.get(b"upgrade", b"").lower() == b"websocket":  # any other protocol could carry requests
        headers += UPGRADE
    return h11.Request(method=request.method, target=request.target, headers=headers)


class HttpRelay:
    def __init__(self, tunnel: Tunnel, server: Address, sandbox_id: str, warn: Callable[[str], None]) -> None:
        """`warn` is told when the server fails."""
        self._tunnel, self._guest = tunnel, HttpPeer(tunnel, h11.SERVER)
        self._server, self._sandbox_id, self._warn = server, sandbox_id.encode(), warn
        self._upstream: ServerPeer | None = None
        self._method = b""

    async def run(self) -> None:
        """Serve until the guest has no more requests. Raises BrokenResourceError if a reply is cut short."""
        try:
            while (request := await self._next_request()) and await self._pass(request):
                pass
        except Refusal as refusal:
            await self._guest.refuse(refusal, self._method)
        finally:
            self._drop_upstream()

    def _drop_upstream(self) -> None:
        if self._upstream:
            drop(self._upstream.stream)
        self._upstream = None

    async def _next_request(self) -> h11.Request | None:
        self._method = b""
        try:
            with trio.fail_after(_IDLE_SECONDS):
                event = await self._guest.next_event()
        except trio.TooSlowError:
            # After an ordinary close, a client's pool could keep its end open, and the sandbox in use.
            raise trio.BrokenResourceError from None
        except h11.RemoteProtocolError as error:
            raise Refusal(error.error_status_hint, f"the request is not valid HTTP: {error}") from None
        if not isinstance(event, h11.Request):
            return None
        self._method = event.method
        _check(event)
        return event

    async def _connect(self) -> ServerPeer:
        if not (self._upstream and self._upstream.is_reusable):
            self._drop_upstream()
            try:
                self._upstream = ServerPeer(await self._server.connect(), h11.CLIENT)
            except TunnelError as error:
                self._warn(str(error))
                raise Refusal(502, f"the service is on offer, but its caller {error}") from None
        return self._upstream

    async def _pass(self, request: h11.Request) -> bool:
        """Pass one request and its reply. Returns whether another may follow."""
        guest, upstream = self._guest, await self._connect()
        head = upstream.http.send(_for_server(request, self._server.url.netloc, self._sandbox_id))
        async with background() as tasks:
            tasks.start_soon(self._send_request, upstream, head, tasks.cancel_scope)
            await self._pass_reply(upstream)
        if guest.http.their_state is h11.ERROR:
            raise Refusal(400, "the request's body is not valid HTTP")
        if guest.http.our_state is h11.SWITCHED_PROTOCOL:
            await upstream.stream.send_all(guest.http.trailing_data[0])
            await self._tunnel.send_all(upstream.http.trailing_data[0])
            await splice(self._tunnel, upstream.stream)
            return False
        upstream.idle_since = trio.current_time()
        if not upstream.start_next_cycle():
            self._drop_upstream()
        return guest.start_next_cycle()

    async def _send_request(self, upstream: ServerPeer, head: bytes, exchange: trio.CancelScope) -> None:
        """Send the request, and then tell the server if the guest hangs up, so that it can stop its work."""
        guest = self._guest
        try:
            # A server may answer and close before it has read the whole request. If it was the tunnel that
            # broke, the code below meets the error again.
            with suppress(*STREAM_ERRORS):
                await guest.pass_body(upstream, head)
        except h11.RemoteProtocolError:
            exchange.cancel()
            return
        if not guest.http.trailing_data[0]:
            await guest.receive()
        if guest.http.trailing_data == (b"", True):
            with suppress(*STREAM_ERRORS):
                await transport_of(upstream.stream).send_eof()
            await self._tunnel.raise_when_cut()

    async def _next_reply(self, upstream: ServerPeer) -> h11.Response | h11.InformationalResponse:
        try:
            reply = await upstream.next_event()
        except (h11.RemoteProtocolError, *STREAM_ERRORS) as error:
            if not self._tunnel.has_ended:  # a server need not answer a guest that has hung up
                cause = "it hung up" if upstream.http.trailing_data[1] else cause_of(error)
                self._warn(f"{self._server} gave no valid HTTP reply ({cause})")
            raise Refusal(502, "the service's server gave no valid HTTP reply") from None
        assert isinstance(reply, h11.Response | h11.InformationalResponse)
        return reply

    async def _pass_reply(self, upstream: ServerPeer) -> None:
        http = self._guest.http
        while isinstance(reply := await self._next_reply(upstream), h11.InformationalResponse):
            status, headers = reply.status_code, reply.headers.raw_items()
            interim = h11.InformationalResponse(status_code=status, headers=headers, reason=reply.reason)
            if status == 101 or http.their_http_version != b"1.0":
                await self._tunnel.send_all(http.send(interim))
            if status == 101:
                return
        headers = end_to_end(reply) + (CLOSE if http.their_state is h11.SEND_BODY else [])
        head = http.send(h11.Response(status_code=reply.status_code, headers=headers, reason=reply.reason))
        try:
            await upstream.pass_body(self._guest, head)
        except h11.RemoteProtocolError:
            raise trio.BrokenResourceError from None
