"""Relays a guest's HTTPS connection to a server that has a header rule, and adds the rule's headers.

The node poses as the server to the guest, and has a verified connection of its own to the real one. Each
request is parsed and written anew, so the guest cannot make the server see other requests than the node saw.
"""

from collections.abc import Awaitable, Callable
from contextlib import ExitStack, suppress

import h11
import trio

from aenvd._util.sockets import STREAM_ERRORS
from aenvd._util.tasks import background
from aenvd.errors import AenvError, InvalidRequest, NotFound
from aenvd.http_peer import CLOSE, UPGRADE, ByteStream, HttpPeer, Refusal, ServerPeer, Stream, end_to_end
from aenvd.vm.net.dialer import Destination, DialError
from aenvd.vm.net.header_rules import HTTPS_PORT, REFRESH_SECONDS, Credentials, HeaderRule

# Opens a verified connection to the server, which the stack closes.
Connect = Callable[[ExitStack], Awaitable[Stream]]

_HANDSHAKE_SECONDS, _LINGER_SECONDS = 30, 2
_IDLE_SECONDS = 120  # longer than clients keep an idle connection, so that the guest closes first


class _Replayed(trio.abc.Stream):
    """A guest's connection, with the bytes that the egress filter has already read put back."""

    def __init__(self, stream: trio.SocketStream, received: bytes) -> None:
        self._stream, self._received = stream, received

    async def receive_some(self, max_bytes: int | None = None) -> bytes:
        if not self._received:
            return await self._stream.receive_some(max_bytes)
        data = self._received[:max_bytes]
        self._received = self._received[len(data) :]
        return data

    async def send_all(self, data: bytes | bytearray | memoryview) -> None:
        await self._stream.send_all(data)

    async def wait_send_all_might_not_block(self) -> None:
        await self._stream.wait_send_all_might_not_block()

    async def aclose(self) -> None:
        """Wait a little for the guest to close. A close with unread bytes would destroy our last reply."""
        with trio.move_on_after(_LINGER_SECONDS), suppress(*STREAM_ERRORS):
            await self._stream.send_eof()
            async for _ in self._stream:
                pass


async def _copy(source: HttpPeer, sink: ByteStream, both: trio.CancelScope) -> None:
    if early := source.http.trailing_data[0]:
        await sink.send_all(early)
    while data := await source.stream.receive_some():
        await sink.send_all(bytes(data))
    both.cancel()


class Interception:
    """One connection. An error's text goes to the guest, so it must never quote a header."""

    def __init__(
        self,
        destination: Destination,
        rule: HeaderRule,
        credentials: Credentials,
        connect: Connect,
        report: Callable[[str], None],
    ) -> None:
        """`report` is told why a request was not passed on."""
        _, port, name = destination
        self._name, self._rule, self._credentials = name, rule, credentials
        self._connect, self._report = connect, report
        self._host = (name if port == HTTPS_PORT else f"{name}:{port}").encode()
        self._own_hosts = {
            self._host,
            *(f"{name}{dot}:{port}".encode() for dot in ("", ".")),
            self._host + b".",
        }
        self._server: ServerPeer | None = None
        self._server_undo = ExitStack()
        self._method = b""

    async def run(self, stream: trio.SocketStream, received: bytes) -> None:
        """Serve the guest, whose first bytes have been `received`. Raises if a reply is cut short."""
        context = await self._credentials.server_context(self._name)
        secured = trio.SSLStream(_Replayed(stream, received), context, server_side=True)
        with trio.fail_after(_HANDSHAKE_SECONDS):
            await secured.do_handshake()
        guest = HttpPeer(secured, h11.SERVER)
        with self._server_undo:
            try:
                while (request := await self._next_request(guest)) and await self._pass(guest, request):
                    pass
            except Refusal as refusal:
                self._report(str(refusal))
                await guest.refuse(refusal, self._method)
        await secured.aclose()

    async def _next_request(self, guest: HttpPeer) -> h11.Request | None:
        event, self._method = None, b""
        try:
            with trio.move_on_after(_IDLE_SECONDS):
                event = await guest.next_event()
        except h11.RemoteProtocolError as error:
            raise Refusal(error.error_status_hint, "the request is not valid HTTP/1") from None
        if not isinstance(event, h11.Request):
            return None
        self._method = event.method
        self._check(event)
        return event

    def _check(self, request: h11.Request) -> None:
        if not request.http_version.startswith(b"1."):
            raise Refusal(505, "a domain that has a rule takes only HTTP/1")
        if request.method.upper() in (b"CONNECT", b"TRACE", b"TRACK"):  # the last two echo the request
            raise Refusal(405, f"a domain that has a rule does not take {request.method.decode()}")
        # One server often hosts many sites, and chooses among them by the URL's host or the Host header.
        if not request.target.startswith(b"/"):
            raise Refusal(400, "a request's target must be a path")
        if dict(request.headers).get(b"host", self._host).lower() not in self._own_hosts:
            raise Refusal(
                421, f"this connection is to {self._host.decode()}, and the Host header names another"
            )

    async def _for_server(self, request: h11.Request) -> h11.Request:
        named = dict(request.headers)
        headers = await self._rule.apply(end_to_end(request, [b"host"]), self._credentials)
        if b"transfer-encoding" in named or int(named.get(b"content-length", 0)):
            # A server that leaves a body unread takes it for another request. The guest could begin one
            # there whose own body would then be the next request's head, with its secrets.
            headers += CLOSE
        elif named.get(b"upgrade", b"").lower() == b"websocket":  # any other protocol could carry requests
            headers += UPGRADE
        try:
            return h11.Request(
                method=request.method, target=request.target, headers=[(b"Host", self._host), *headers]
            )
        except h11.LocalProtocolError:
            raise Refusal(502, "a rule's header is not valid in HTTP") from None

    def _drop_server(self) -> None:
        self._server_undo.close()
        self._server = None

    async def _pass(self, guest: HttpPeer, request: h11.Request) -> bool:
        """Pass one request and its reply. Returns whether another may follow."""
        try:
            outgoing = await self._for_server(request)
            if not (self._server and self._server.is_reusable):
                self._drop_server()
                self._server = ServerPeer(await self._connect(self._server_undo), h11.CLIENT)
            await self._exchange(guest, self._server, request, self._server.http.send(outgoing))
        except (DialError, NotFound) as error:
            raise Refusal(502, str(error)) from None
        except InvalidRequest as error:
            raise Refusal(400, str(error)) from None
        except AenvError as error:  # its text may describe the repository
            self._report(str(error))
            raise Refusal(503, "the node cannot read its secrets") from None
        self._server.idle_since = trio.current_time()
        if not self._server.start_next_cycle():
            self._drop_server()
        return guest.start_next_cycle()

    async def _exchange(self, guest: HttpPeer, server: ServerPeer, request: h11.Request, head: bytes) -> None:
        async with background() as watching:
            watching.start_soon(
                self._raise_once_deleted, self._rule.references_for(request.headers.raw_items())
            )
            async with background() as tasks:
                tasks.start_soon(self._send_request, guest, server, head)
                await self._pass_reply(server, guest)
            if guest.http.our_state is h11.SWITCHED_PROTOCOL:
                watching.start_soon(_copy, guest, server.stream, watching.cancel_scope)
                await _copy(server, guest.stream, watching.cancel_scope)

    async def _raise_once_deleted(self, references: set[str]) -> None:
        """End a stream or a WebSocket when a secret that its request carried is deleted."""
        while True:
            await trio.sleep(REFRESH_SECONDS)
            for reference in references:
                try:
                    await self._credentials.secret(reference)
                except NotFound:
                    raise
                except AenvError:
                    pass  # an outage of the repository is no deletion

    async def _send_request(self, guest: HttpPeer, server: ServerPeer, head: bytes) -> None:
        """Send the request. Then raise if the guest hangs up, so that the server can stop its work."""
        try:
            # A server may answer and close before it has read the whole request. If it was the guest's
            # connection that broke, the code below meets the error again.
            with suppress(*STREAM_ERRORS):
                await guest.pass_body(server, head)
        except h11.RemoteProtocolError:
            raise InvalidRequest("the request's body is not valid HTTP") from None
        if guest.http.trailing_data == (b"", False):
            await guest.receive()
        if guest.http.trailing_data == (b"", True):
            raise trio.BrokenResourceError

    async def _next_reply(self, server: ServerPeer) -> h11.Response | h11.InformationalResponse:
        with suppress(h11.RemoteProtocolError, *STREAM_ERRORS):
            if isinstance(reply := await server.next_event(), h11.Response | h11.InformationalResponse):
                return reply
        raise DialError(f"{self._name} gave no valid HTTP reply")

    async def _pass_reply(self, server: ServerPeer, guest: HttpPeer) -> None:
        http = guest.http
        while isinstance(reply := await self._next_reply(server), h11.InformationalResponse):
            status, headers = reply.status_code, reply.headers.raw_items()
            interim = h11.InformationalResponse(status_code=status, headers=headers, reason=reply.reason)
            if status == 101 or http.their_http_version != b"1.0":
                await guest.stream.send_all(http.send(interim))
            if status == 101:
                return
        # Alt-Svc would send the guest to HTTP/3 or to another port, where its requests get no headers.
        headers = end_to_end(reply, [b"alt-svc"]) + (CLOSE if http.their_state is h11.SEND_BODY else [])
        head = http.send(h11.Response(status_code=reply.status_code, headers=headers, reason=reply.reason))
        try:
            await server.pass_body(guest, head)
        except h11.RemoteProtocolError:  # its text quotes the server, which may have quoted a secret
            raise DialError(f"{self._name} cut its reply short") from None
