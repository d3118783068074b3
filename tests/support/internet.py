"""A namespace that plays the internet, and a resolver on loopback."""

import socket
import socketserver
import struct
import subprocess
import sys
import threading
from contextlib import contextmanager

PUBLIC, PRIVATE, MIRROR, LINK_LOCAL = "203.0.113.2", "10.9.0.2", "10.9.1.2", "169.254.77.1"
HOST = "203.0.113.1"
PORT = 8080

# Tells each client its address, as it appears here.
_SERVER = f"""
import socket
server = socket.create_server(("", {PORT}))
print(flush=True)
while True:
    client, (address, _) = server.accept()
    client.sendall(address.encode())
    client.close()
"""


def _ip(commands, *prefix):
    subprocess.run([*prefix, "ip", "-batch", "-"], input="\n".join(commands), text=True, check=True)


@contextmanager
def internet():
    addresses = (PUBLIC, PRIVATE, MIRROR, LINK_LOCAL)
    with subprocess.Popen(
        ["unshare", "--net", sys.executable, "-c", _SERVER], stdout=subprocess.PIPE
    ) as server:
        try:
            server.stdout.readline()
            _ip(
                [
                    f"link add outside up type veth peer inside netns {server.pid}",
                    f"addr add {HOST} dev outside",
                ]
            )
            far_side = [f"addr add {address} dev inside" for address in addresses]
            far_side += ["link set inside up", f"route add {HOST} dev inside"]
            _ip(far_side, "nsenter", f"--target={server.pid}", "--net")
            _ip(f"route add {address} dev outside" for address in addresses)
            yield
        finally:
            subprocess.run(["ip", "link", "delete", "outside"], check=False)
            server.kill()


def _answer(query):
    """Every name is at PUBLIC, and has no other record."""
    question = query[12 : query.index(b"\0", 12) + 5]
    wants_address = question.endswith(b"\0\1\0\1")
    record = struct.pack(">HHHIH", 0xC00C, 1, 1, 60, 4) + socket.inet_aton(PUBLIC)
    return query[:2] + struct.pack(">5H", 0x8180, 1, wants_address, 0, 0) + question + record * wants_address


class _Datagrams(socketserver.DatagramRequestHandler):
    def handle(self):
        self.wfile.write(_answer(self.packet))


class _Streams(socketserver.StreamRequestHandler):
    def handle(self):
        while length := self.rfile.read(2):
            answer = _answer(self.rfile.read(int.from_bytes(length)))
            self.wfile.write(len(answer).to_bytes(2) + answer)


@contextmanager
def resolver():
    """Yields its address."""
    with (
        socketserver.ThreadingTCPServer(("127.0.0.1", 0), _Streams) as streams,
        socketserver.UDPServer(streams.server_address, _Datagrams) as datagrams,
    ):
        for server in (streams, datagrams):
            threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield "{}:{}".format(*streams.server_address)
        finally:
            streams.shutdown()
            datagrams.shutdown()
