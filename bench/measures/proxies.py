"""aenvd's proxy against nginx.

Both reach the same server over loopback, which for aenvd poses as the guest.
"""

import socket
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

from aenvd._util.files import MIB, opened
from aenvd.vm.net.addresses import AGENT_PORT, LINK_NIC
from aenvd.vm.net.namespaces import inside
from bench.harness.client import milliseconds
from bench.harness.environment import Bench
from bench.harness.rows import Row
from tests.support.daemon import eventually, free_port

_NGINX = """
daemon off; master_process off; pid {folder}/pid; events {{}}
http {{
    access_log off; keepalive_requests 1000000;
    client_body_temp_path {folder}; proxy_temp_path {folder}; fastcgi_temp_path {folder};
    scgi_temp_path {folder}; uwsgi_temp_path {folder};
    upstream origin {{ server 127.0.0.1:{origin}; keepalive 16; keepalive_requests 1000000; }}
    server {{
        listen 127.0.0.1:{port};
        location / {{
            proxy_pass http://origin; proxy_http_version 1.1; proxy_set_header Connection "";
            proxy_buffering off; proxy_buffer_size 256k; proxy_buffers 4 256k;
        }}
    }}
}}
"""


class _Fetcher:
    def __init__(self, port: int, sandbox: str) -> None:
        self._socket = socket.create_connection(("127.0.0.1", port))
        self._headers = (
            f"Host: localhost\r\nE2b-Sandbox-Id: {sandbox}\r\nE2b-Sandbox-Port: 80\r\n\r\n".encode()
        )
        self._buffer = bytearray(MIB)

    def get(self, size: int) -> None:
        self._socket.sendall(b"GET /%d HTTP/1.1\r\n%s" % (size, self._headers))
        head, _, body = self._socket.recv(8192).partition(b"\r\n\r\n")
        if not head.startswith(b"HTTP/1.1 200"):
            raise RuntimeError(f"the proxy answered {head!r} {body!r}")
        left = size - len(body)
        while left:
            if not (count := self._socket.recv_into(self._buffer)):
                raise RuntimeError("the proxy hung up")
            left -= count


def _listen_in_place_of_guest(vmm_pid: int) -> socket.socket:
    with opened(Path(f"/proc/{vmm_pid}/ns/net")) as slot, inside(slot):
        script = f"ip link set lo up && ip address add {LINK_NIC.guest}/32 dev lo && nft flush ruleset"
        subprocess.run(script, shell=True, check=True)
        return socket.create_server((LINK_NIC.guest, AGENT_PORT))


def _run(undo: ExitStack, command: list[str], *fds: int) -> None:
    undo.callback(undo.enter_context(subprocess.Popen(command, pass_fds=fds)).kill)


def proxies(bench: Bench) -> Iterator[Row]:
    with bench.node() as client, bench.scratch() as folder, ExitStack() as undo:
        box, port = client.create(), free_port()
        for_us = undo.enter_context(_listen_in_place_of_guest(*client.daemon.vmm_pids()))
        for_nginx = undo.enter_context(socket.create_server(("127.0.0.1", 0)))
        fds = (for_us.fileno(), for_nginx.fileno())
        _run(undo, [sys.executable, "-m", "bench.harness.origin", *map(str, fds)], *fds)
        (folder / "nginx.conf").write_text(
            _NGINX.format(folder=folder, origin=for_nginx.getsockname()[1], port=port)
        )
        _run(undo, ["nginx", "-e", "stderr", "-c", str(folder / "nginx.conf")])
        eventually((folder / "pid").exists)
        _Fetcher(port, box.id).get(1)  # returns once the origin server is up

        ours = _Fetcher(client.daemon.port, box.id)
        # The daemon still has idle connections to the real guest, which fail. Retry until those are used up.
        for _ in range(5):
            try:
                ours.get(1)
                break
            except RuntimeError:
                ours = _Fetcher(client.daemon.port, box.id)
        fetchers = (ours, _Fetcher(port, box.id))
        small = [[milliseconds(each.get, 100) for each in fetchers] for _ in range(bench.scaled(3000, 10))]
        mib = bench.scaled(1024, 8)
        bulk = [
            [1000 * mib / milliseconds(each.get, mib * MIB) for each in fetchers]
            for _ in range(bench.scaled(7))
        ]
        yield Row("Proxy, bulk transfer", "MiB/s", *zip(*bulk, strict=True), "at least", 0.7)
        yield Row("Proxy, small request", "ms", *zip(*small, strict=True), "more", 0.5)
