"""Opens TCP and TLS connections, directly or through the HTTP proxy that the environment names."""

import base64
import socket
import ssl
import urllib.request
from contextlib import ExitStack, suppress

import h11
import httpx
import trio

from aenvd.http_peer import Stream, transport_of
from aenvd.tunnel.errors import STREAM_ERRORS, TunnelError, cause_of

_CONNECT_SECONDS, _KEEPALIVE_SECONDS = 10, 30
_LOCAL_HOSTS = ("localhost", "127.0.0.1", "::1")
_DEFAULT_PORTS = {"http": 80, "https": 443}


def drop(stream: Stream) -> None:
    """Close the connection at once, without the farewell that TLS would wait to send."""
    transport_of(stream).socket.close()


def _proxy_for(url: httpx.URL) -> "Address | None":
    proxies = urllib.request.getproxies()
    proxy = proxies.get(url.scheme) or proxies.get("all")
    if not proxy or url.host in _LOCAL_HOSTS or urllib.request.proxy_bypass(url.netloc.decode()):
        return None
    proxy_url = httpx.URL(proxy if "://" in proxy else f"http://{proxy}")
    if proxy_url.scheme not in _DEFAULT_PORTS:
        raise TunnelError(f"a tunnel cannot pass a {proxy_url.scheme} proxy; list {url.host} in NO_PROXY")
    return Address(proxy_url)


def _tls_context() -> ssl.SSLContext:
    try:
        return httpx.create_ssl_context()
    except OSError as error:
        raise TunnelError(f"cannot load the trusted certificates ({error}); check SSL_CERT_FILE") from None


class Address:
    """A server to connect to. For `https`, it must have a certificate that httpx would trust."""

    def __init__(self, url: httpx.URL, *, uses_proxies: bool = False) -> None:
        self.url, self._host = url, url.raw_host.decode()
        self._port = url.port or _DEFAULT_PORTS[url.scheme]
        self._tls = _tls_context() if url.scheme == "https" else None
        self._proxy = _proxy_for(url) if uses_proxies else None

    def __str__(self) -> str:
        return f"{self.url.scheme}://{self.url.netloc.decode()}"

    async def _connect_directly(self) -> Stream:
        stream = await trio.open_tcp_stream(self._host, self._port)
        with suppress(OSError, AttributeError):  # macOS has no TCP_KEEPIDLE
            stream.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            stream.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, _KEEPALIVE_SECONDS)
        return stream

    async def _ask_to_connect(self, proxy: "Address", stream: Stream) -> None:
        target = f"[{self._host}]:{self._port}" if ":" in self._host else f"{self._host}:{self._port}"
        http, headers = h11.Connection(h11.CLIENT), [("Host", target)]
        if proxy.url.userinfo:
            login = base64.b64encode(f"{proxy.url.username}:{proxy.url.password}".encode()).decode()
            headers.append(("Proxy-Authorization", f"Basic {login}"))
        await stream.send_all(http.send(h11.Request(method="CONNECT", target=target, headers=headers)))
        while not isinstance(reply := http.next_event(), h11.Response):
            if reply is h11.NEED_DATA:
                http.receive_data(bytes(await stream.receive_some()))
        if reply.status_code >= 300:
            raise OSError(f"the proxy {proxy} answered {reply.status_code}")

    async def _connect(self) -> Stream:
        with ExitStack() as undo:
            stream = await (self._proxy.connect() if self._proxy else self._connect_directly())
            undo.callback(drop, stream)
            if self._proxy:
                await self._ask_to_connect(self._proxy, stream)
            if self._tls:
                stream = trio.SSLStream(stream, self._tls, server_hostname=self._host, https_compatible=True)
                await stream.do_handshake()
            undo.pop_all()
        return stream

    async def connect(self) -> Stream:
        """Raises TunnelError. The caller must `drop` the stream."""
        with trio.move_on_after(_CONNECT_SECONDS):
            try:
                return await self._connect()
            except (OSError, h11.RemoteProtocolError, *STREAM_ERRORS) as error:
                raise TunnelError(f"cannot reach {self} ({cause_of(error)})") from None
        raise TunnelError(f"cannot reach {self} (no answer in {_CONNECT_SECONDS} s)")
