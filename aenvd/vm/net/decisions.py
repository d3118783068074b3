"""Reports where a guest was let through and where it was refused.

The DNS forwarder and the egress filter report their own decisions. Those of nftables arrive as packets on an
NFLOG socket in the guest's slot. pyroute2 has no client for NFLOG.
"""

import os
import socket
import struct
from collections.abc import Callable, Iterator
from contextlib import suppress

import trio
from cachetools import TTLCache

from aenvd.vm.net.addresses import PUBLIC_NIC
from aenvd.vm.net.links import errno_of

# The messages that `report` gets.
EGRESS_ALLOWED, EGRESS_DENIED, EGRESS_FAILED = "Egress allowed", "Egress denied", "Egress failed"
# Why a connection was refused: its sandbox's policy, the node's policy, or a limit on connections.
BY_POLICY, BY_NODE, BY_LIMIT = "policy", "node", "limit"
PASSED = "passed"  # the log prefix of a packet that the slot let through

_REPEAT_SECONDS = 60  # a decision is reported once in this time
_REPORTS_PER_SECOND, _BURST = 2, 100  # for each message
_READ_PAUSE_SECONDS = 0.1
_MAX_HOST_LENGTH = 253

NETLINK_NETFILTER = 12
_LOG_GROUP, _COPIED_BYTES = 1, 64  # the longest IPv4 header, and a pair of ports
_MESSAGE, _ATTRIBUTE = struct.Struct("=IHHII"), struct.Struct("=HH")  # nlmsghdr and nlattr
_FAMILY_SIZE = 4  # nfgenmsg
# From linux/netlink.h and linux/netfilter/nfnetlink_log.h.
_CONFIGURE, _REQUEST_WITH_ACK = 0x401, 5
_COMMAND, _MODE, _BIND, _COPY_PACKET = 1, 2, 1, 2
_PAYLOAD, _PREFIX = 9, 10
_PROTOCOLS: dict[int, str] = {
    socket.IPPROTO_TCP: "tcp",
    socket.IPPROTO_UDP: "udp",
    socket.IPPROTO_ICMP: "icmp",
}


def log_statement(prefix: str) -> str:
    """The end of an nftables rule that sends its packets here. The kernel bounds their rate."""
    log = f'log prefix "{prefix}" group {_LOG_GROUP} queue-threshold 1'
    return f"limit rate 50/second burst 200 packets {log}"


def subscribe(netlink: socket.socket) -> None:
    """Have the packets that the socket's namespace logs sent to the socket. The kernel answers at once."""
    body = struct.pack(">BBH", socket.AF_UNSPEC, 0, _LOG_GROUP)
    body += _ATTRIBUTE.pack(5, _COMMAND) + struct.pack("B3x", _BIND)
    body += _ATTRIBUTE.pack(10, _MODE) + struct.pack(">IB3x", _COPIED_BYTES, _COPY_PACKET)
    header = _MESSAGE.pack(_MESSAGE.size + len(body), _CONFIGURE, _REQUEST_WITH_ACK, 0, 0)
    if code := errno_of(netlink, header + body):
        raise OSError(code, f"cannot log packets with nfnetlink_log: {os.strerror(code)}")


def _aligned(size: int) -> int:
    return (size + 3) & ~3


def _logged_packets(data: bytes) -> Iterator[tuple[str, bytes]]:
    """The prefix and the first bytes of each packet in one read from the socket."""
    while data:
        size = _MESSAGE.unpack_from(data)[0]
        rest, data = data[_MESSAGE.size + _FAMILY_SIZE : size], data[_aligned(size) :]
        attributes = {}
        while rest:
            length, kind = _ATTRIBUTE.unpack_from(rest)
            attributes[kind], rest = rest[_ATTRIBUTE.size : length], rest[_aligned(length) :]
        if len(packet := attributes.get(_PAYLOAD, b"")) >= 20 and packet[0] >> 4 == 4:
            yield attributes.get(_PREFIX, b"").rstrip(b"\0").decode(), packet


class _Allowance:
    """A token bucket that counts what it refuses."""

    def __init__(self) -> None:
        self.refused = 0
        self._tokens, self._at = float(_BURST), trio.current_time()

    def take(self) -> bool:
        earlier, self._at = self._at, trio.current_time()
        self._tokens = min(self._tokens + (self._at - earlier) * _REPORTS_PER_SECOND, _BURST)
        if self._tokens < 1:
            self.refused += 1
            return False
        self._tokens -= 1
        return True


class Decisions:
    """One guest's decisions and failures. Each message has its own rate, so none crowds out another."""

    def __init__(self, is_closed_by_node: Callable[[str], bool]) -> None:
        self.report: Callable[..., None] = lambda *_, **__: None  # gets a message, and fields as keywords
        self._is_closed_by_node = is_closed_by_node
        self._recent = TTLCache[tuple[object, ...], None](3 * _BURST, _REPEAT_SECONDS)
        self._allowances = {each: _Allowance() for each in (EGRESS_ALLOWED, EGRESS_DENIED, EGRESS_FAILED)}

    def note(
        self, protocol: str, *, denied_by: str = "", host: str | None = None, address: str = "", port: int = 0
    ) -> None:
        """`protocol` is "dns" for a lookup of `host`. With no `denied_by`, the guest's policy allows it."""
        host = host and host[:_MAX_HOST_LENGTH]
        if address and not denied_by and self._is_closed_by_node(address):
            denied_by = BY_NODE
        message = EGRESS_DENIED if denied_by else EGRESS_ALLOWED
        self._report(message, protocol=protocol, host=host, address=address, port=port, by=denied_by)

    def note_failure(self, host: str, error: str) -> None:
        """The node could not carry a connection or a request that the policy allows."""
        self._report(EGRESS_FAILED, host=host[:_MAX_HOST_LENGTH], error=error)

    def _report(self, message: str, **fields: object) -> None:
        allowance, key = self._allowances[message], (message, *fields.values())
        if key in self._recent or not allowance.take():
            return
        self._recent[key] = None
        fields["skipped"], allowance.refused = allowance.refused, 0
        self.report(message, **{name: value for name, value in fields.items() if value})

    def _note_packet(self, prefix: str, packet: bytes) -> None:
        protocol, address = _PROTOCOLS.get(packet[9], str(packet[9])), socket.inet_ntoa(packet[16:20])
        start = 4 * (packet[0] & 0xF)
        port = int.from_bytes(packet[start + 2 : start + 4]) if protocol in ("tcp", "udp") else 0
        if address == PUBLIC_NIC.host:  # redirected to the egress filter, so its real destination is gone
            address, port = "", 0
        self.note(protocol, denied_by="" if prefix == PASSED else prefix, address=address, port=port)

    async def follow(self, netlink: socket.socket) -> None:
        """Report the packets of a socket that `subscribe` has been given. The socket must not block."""
        while True:
            await trio.lowlevel.wait_readable(netlink)
            with suppress(OSError):  # the socket is empty, or has overflowed
                for _ in range(_BURST):
                    for prefix, packet in _logged_packets(netlink.recv(1 << 16)):
                        self._note_packet(prefix, packet)
            await trio.sleep(_READ_PAUSE_SECONDS)
