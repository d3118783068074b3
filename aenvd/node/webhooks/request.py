"""Makes one request to a webhook.

The connection starts in the router's namespace, as a guest's does, so the kernel applies the node's egress
rules to whatever address the name has. Redirects are not followed, and no proxy is used. httpx would not do,
since it cannot be given a socket.
"""

from collections.abc import Mapping

import h11
import httpx
import trio
from attrs import frozen

from aenvd._util.tasks import in_thread
from aenvd._util.validation import shown
from aenvd.vm.net.dialer import verifying_context
from aenvd.vm.net.network import NodeNetwork
from aenvd.vm.net.node_policy import how_to_open
from aenvd.vm.net.policy import ipv4_network

TIMEOUT_SECONDS = 15
_MAX_URL_LENGTH, _MAX_HEAD_BYTES, _KEPT_BODY_BYTES = 2048, 16 << 10, 1024
_MAX_ADDRESSES = 4


@frozen
class Outcome:
    """`error_class` has one of E2B's values, and is None for a success."""

    error_class: str | None
    message: str | None = None
    status: int | None = None
    headers: Mapping[str, str] | None = None
    body: str | None = None


def check_url(text: str) -> None:
    try:
        url = httpx.URL(text)
        is_valid = url.scheme in ("http", "https") and bool(url.host) and 0 < (url.port or 1) < 1 << 16
    except (httpx.InvalidURL, ValueError):
        is_valid = False
    if not is_valid or len(text) > _MAX_URL_LENGTH:
        raise ValueError(f"must be an http or https URL of at most {_MAX_URL_LENGTH} characters")
    if url.userinfo:
        raise ValueError("must hold no user name or password; check the signature instead")
    if ":" in url.host:
        raise ValueError(f"must have a host name or an IPv4 address, not {shown(url.host)}")


def closed_message(address: str) -> str:
    return f"the node's egress rules close {address}; {how_to_open(address)}"


async def _exchange(
    stream: trio.abc.Stream, url: httpx.URL, headers: Mapping[str, str], body: bytes
) -> Outcome:
    http = h11.Connection(h11.CLIENT, _MAX_HEAD_BYTES)
    framing = [("host", url.netloc.decode()), ("content-length", str(len(body))), ("connection", "close")]
    request = h11.Request(method="POST", target=url.raw_path, headers=[*framing, *headers.items()])
    await stream.send_all(
        b"".join(http.send(each) or b"" for each in (request, h11.Data(body), h11.EndOfMessage()))
    )
    response, content = None, b""
    while len(content) < _KEPT_BODY_BYTES and not isinstance(event := http.next_event(), h11.EndOfMessage):
        if event is h11.NEED_DATA:
            http.receive_data(bytes(await stream.receive_some(_MAX_HEAD_BYTES)))
        elif isinstance(event, h11.Response):
            response = event
        elif isinstance(event, h11.Data):
            content += event.data
        elif not isinstance(event, h11.InformationalResponse):
            break
    if not response:
        return Outcome("transport_error", "the server hung up without a response")
    return Outcome(
        None if 200 <= response.status_code < 300 else "http_error",
        None,
        response.status_code,
        {name.decode()[:100]: value.decode("latin-1")[:200] for name, value in list(response.headers)[:20]},
        content[:_KEPT_BODY_BYTES].decode(errors="replace"),
    )


async def _post(network: NodeNetwork, url: httpx.URL, headers: Mapping[str, str], body: bytes) -> Outcome:
    host, is_secure = url.raw_host.decode(), url.scheme == "https"
    outcome = Outcome(
        "dns_error",
        f"found no IPv4 address for {host} at the guests' DNS servers "
        "(network.dns_servers); /etc/hosts is not read",
    )
    for address in [host] if ipv4_network(host) else (await network.dialer.resolve(host))[:_MAX_ADDRESSES]:
        if network.policy.refuses(address):
            outcome = Outcome("request_error", closed_message(address))
            continue
        with trio.socket.from_stdlib_socket(network.router.socket()) as connection:
            try:
                await connection.connect((address, url.port or (443 if is_secure else 80)))
            except OSError as error:
                outcome = Outcome("transport_error", f"could not connect to {address}: {error.strerror}")
                continue
            stream: trio.abc.Stream = trio.SocketStream(connection)
            if is_secure:
                tls = await in_thread(verifying_context, "")
                stream = trio.SSLStream(stream, tls, server_hostname=host, https_compatible=True)
            return await _exchange(stream, url, headers, body)
    return outcome


async def post(network: NodeNetwork, url: str, headers: Mapping[str, str], body: bytes) -> Outcome:
    """`url` must have passed `check_url`. Nothing that the server does makes this raise."""
    try:
        with trio.fail_after(TIMEOUT_SECONDS):
            return await _post(network, httpx.URL(url), headers, body)
    except trio.TooSlowError:
        return Outcome("timeout", f"there was no whole response within {TIMEOUT_SECONDS} s")
    except (OSError, ValueError, trio.BrokenResourceError, h11.ProtocolError) as error:
        return Outcome("transport_error", str(error.__cause__ or error)[:300] or "the connection broke")
