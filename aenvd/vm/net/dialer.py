"""Opens the egress filter's connections: straight to a server, or through a sandbox's SOCKS5 proxy."""

import ssl
from collections.abc import Awaitable, Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import lru_cache
from typing import NamedTuple

import trio
from attrs import define
from socksio import ProtocolError, socks5

from aenvd._util.addresses import split_address
from aenvd._util.sockets import STREAM_ERRORS
from aenvd._util.tasks import deadline, in_thread
from aenvd.errors import AenvError
from aenvd.http_peer import Stream
from aenvd.vm.net.header_rules import Credentials
from aenvd.vm.net.namespaces import Namespace
from aenvd.vm.net.node_policy import NodePolicy, how_to_open
from aenvd.vm.net.policy import EgressProxy, Policy, ipv4_network, normalized

# Looks up a host name's current IPv4 addresses.
Resolve = Callable[[str], Awaitable[list[str]]]

_CONNECT_SECONDS = 30
_BOUND_ADDRESS_BYTES = {1: 4, 4: 16}  # by SOCKS5's type of address; a domain gives its own length


class DialError(AenvError):
    """A server or a proxy could not be reached, or could not be trusted. The guest may see the text."""


class Destination(NamedTuple):
    address: str
    port: int
    name: str = ""  # a host name that is known to have the address


@lru_cache(64)
def verifying_context(authorities: str) -> ssl.SSLContext:
    """A client's context that trusts these PEM certificates, or the host's if there are none. Blocks."""
    context = ssl.create_default_context(cadata=authorities or None)
    context.minimum_version = ssl.TLSVersion.TLSv1_2
    return context


@contextmanager
def _dial_errors(subject: str) -> Iterator[None]:
    try:
        with deadline(_CONNECT_SECONDS, DialError(f"{subject} did not answer in {_CONNECT_SECONDS} s")):
            yield
    except OSError as error:
        raise DialError(f"{subject} cannot be reached: {error.strerror}") from None
    except STREAM_ERRORS as error:
        if isinstance(cause := error.__cause__, ssl.SSLCertVerificationError):
            raise DialError(f"the certificate of {subject} is not trusted: {cause.verify_message}") from None
        raise DialError(f"{subject} broke off the handshake") from None


async def _start_tls(stream: Stream, name: str, authorities: str = "") -> Stream:
    context = await in_thread(verifying_context, authorities)
    secured = trio.SSLStream(stream, context, server_hostname=name, https_compatible=True)
    await secured.do_handshake()
    return secured


async def _receive_exactly(stream: Stream, size: int) -> bytes:
    data = b""
    while len(data) < size:
        if not (piece := await stream.receive_some(size - len(data))):
            raise trio.BrokenResourceError
        data += piece
    return data


async def _receive_socks_reply(stream: Stream) -> socks5.SOCKS5Reply:
    """Read no byte past the reply, since the server's own first bytes may follow at once."""
    head = await _receive_exactly(stream, 5)
    rest = _BOUND_ADDRESS_BYTES.get(head[3], 1 + head[4]) + 1
    return socks5.SOCKS5Reply.loads(head + await _receive_exactly(stream, rest))


async def _ask_proxy(stream: Stream, username: str, password: str, host: str, port: int) -> None:
    methods = socks5.SOCKS5AuthMethod
    offered = [methods.NO_AUTH_REQUIRED, *([methods.USERNAME_PASSWORD] if username else [])]
    await stream.send_all(socks5.SOCKS5AuthMethodsRequest(offered).dumps())
    method = socks5.SOCKS5AuthReply.loads(await _receive_exactly(stream, 2)).method
    if method not in offered:
        raise DialError("the egress proxy wants a kind of login that it was not given")
    if method is methods.USERNAME_PASSWORD:
        await stream.send_all(
            socks5.SOCKS5UsernamePasswordRequest(username.encode(), password.encode()).dumps()
        )
        if not socks5.SOCKS5UsernamePasswordReply.loads(await _receive_exactly(stream, 2)).success:
            raise DialError("the egress proxy refused its username and password")
    await stream.send_all(
        socks5.SOCKS5CommandRequest.from_address(socks5.SOCKS5Command.CONNECT, (host, port)).dumps()
    )
    if (code := (await _receive_socks_reply(stream)).reply_code) is not socks5.SOCKS5ReplyCode.SUCCEEDED:
        raise DialError(f"the egress proxy did not connect: {code.name.lower().replace('_', ' ')}")


@define
class Dialer:
    """Connects from the router's namespace, so that the node's policy applies to its connections too."""

    _router: Namespace
    resolve: Resolve
    node_policy: NodePolicy

    async def proxy_address(self, policy: Policy) -> str:
        """The address at which the policy's proxy may be dialled now. Raises DialError if there is none."""
        assert policy.proxy
        host, _ = split_address(policy.proxy.address)
        if not (addresses := [host] if ipv4_network(host) else await self.resolve(host)):
            raise DialError("the egress proxy's host has no IPv4 address")
        if self.node_policy.refuses(addresses[0]):
            raise DialError(
                f"the node closes the egress proxy's address to every sandbox; {how_to_open(addresses[0])}"
            )
        if policy.denies_proxy_at(host, addresses[0]):
            raise DialError("denyOut names the egress proxy")
        return addresses[0]

    def _check_open(self, address: str) -> None:
        if self.node_policy.refuses(address):
            raise DialError(f"the node closes {address} to every sandbox; {how_to_open(address)}") from None

    async def _open(self, address: str, port: int, undo: ExitStack) -> Stream:
        outward = undo.enter_context(trio.socket.from_stdlib_socket(self._router.socket()))
        await outward.connect((address, port))
        return trio.SocketStream(outward)

    async def _open_proxy(self, proxy: EgressProxy, address: str, undo: ExitStack) -> Stream:
        host, port = split_address(proxy.address)
        stream = await self._open(address, port, undo)
        return (
            await _start_tls(stream, normalized(proxy.server_name or host), proxy.authorities)
            if proxy.uses_tls
            else stream
        )

    async def connect(
        self, policy: Policy, credentials: Credentials, destination: Destination, undo: ExitStack
    ) -> Stream:
        """Connect to a destination that `policy` allows, or raise AenvError. `undo` closes the connection."""
        address, port, name = destination
        if not (proxy := policy.proxy):
            with _dial_errors(name or address):
                try:
                    return await self._open(address, port, undo)
                except OSError:
                    self._check_open(address)  # the firewall's own refusal says only "No route to host"
                    raise
        self._check_open(address)  # the node's firewall sees only the proxy's address
        password = await credentials.unseal_password(proxy.sealed_password) if proxy.sealed_password else ""
        with _dial_errors("the egress proxy"):
            stream = await self._open_proxy(proxy, await self.proxy_address(policy), undo)
            try:
                await _ask_proxy(stream, proxy.username, password, name or address, port)
            except ProtocolError:
                raise DialError("the egress proxy does not speak SOCKS5") from None
        return stream

    async def connect_with_tls(
        self, policy: Policy, credentials: Credentials, destination: Destination, undo: ExitStack
    ) -> Stream:
        """Like `connect`, and then verify that the server's certificate is for the destination's name."""
        stream = await self.connect(policy, credentials, destination, undo)
        with _dial_errors(destination.name):
            return await _start_tls(stream, destination.name)
