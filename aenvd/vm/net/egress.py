"""Enforces one guest's egress policy.

nftables enforces the rules about addresses. For rules about domains, it redirects the guest's TCP connections
to this module's filter, which finds each connection's host name and relays the allowed connections. The
filter also gets the connections that a header rule or an egress proxy may apply to.
"""

import socket
import struct
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial

import trio
from cachetools import LRUCache

from aenvd._util.sockets import reset_on_close
from aenvd._util.tasks import in_thread, logging_failure, task_group
from aenvd.errors import AenvError
from aenvd.http_peer import Stream, transport_of
from aenvd.vm.net import firewall
from aenvd.vm.net.addresses import FILTER_PORT, PUBLIC_NIC
from aenvd.vm.net.decisions import BY_POLICY, Decisions
from aenvd.vm.net.dialer import Destination, Dialer, DialError
from aenvd.vm.net.header_rules import Credentials, HeaderRule, port_of, rule_for
from aenvd.vm.net.interception import Interception
from aenvd.vm.net.namespaces import Namespace
from aenvd.vm.net.policy import Policy, normalized
from aenvd.vm.net.sniffing import TLS_HANDSHAKE, Incomplete, host_name

_SO_ORIGINAL_DST = 80  # the socket option that gives a connection's destination before DNAT
_SOCKADDR_IN = struct.Struct(">2xH4s8x")  # a port and an IPv4 address
_WEB_PORTS = (80, 443)
_FIRST_BYTES_LIMIT = 32 << 10
# Timeouts in seconds. In many protocols the server speaks first, so the filter waits only briefly for a
# guest's first byte. On the web's ports the client always speaks first, so the longer timeout applies.
_FIRST_BYTE_SECONDS, _HOST_NAME_SECONDS = 1, 30
_CONNECTION_LIMIT = 512
_MAX_RESOLVED_ADDRESSES = 4096
_MAX_NAMES_PER_ADDRESS = 16


async def _copy(source: Stream, sink: Stream) -> None:
    async for data in source:
        await sink.send_all(data)
    await transport_of(sink).send_eof()


async def _first_bytes(guest: trio.SocketStream, *, is_web: bool) -> tuple[bytes, str | None]:
    """Read until it is clear which host, if any, the guest names. Returns the bytes and that name."""
    received = b""
    with trio.move_on_after(_HOST_NAME_SECONDS if is_web else _FIRST_BYTE_SECONDS) as waiting:
        while len(received) < _FIRST_BYTES_LIMIT and (data := await guest.receive_some()):
            received += data
            waiting.deadline = min(
                waiting.deadline + _FIRST_BYTE_SECONDS, trio.current_time() + _HOST_NAME_SECONDS
            )
            with suppress(Incomplete):
                return received, host_name(received)
    return received, None


class Egress:
    """The policy in force in one slot, with the filter that its domain rules need."""

    _credentials: Credentials  # set by `open`

    def __init__(self, slot: Namespace, dialer: Dialer, tasks: trio.Nursery) -> None:
        self.policy = Policy()
        self.decisions = Decisions(lambda address: dialer.node_policy.refuses(address))
        self._slot, self._dialer, self._tasks = slot, dialer, tasks
        self._filtering = False
        # For each address, the names that the guest's own DNS queries resolved to it.
        self._resolved: LRUCache[str, set[str]] = LRUCache(_MAX_RESOLVED_ADDRESSES)
        # Each filtered connection, with a check of whether the current policy still allows it.
        self._open: dict[trio.CancelScope, Callable[[], bool]] = {}

    async def open(self, policy: Policy, credentials: Credentials, note: Callable[..., None]) -> None:
        """Apply the first policy, and only then let the guest's packets through.

        `note` adds an event to the sandbox's log: a message, then fields as keywords.
        """
        self._credentials, self.decisions.report = credentials, note
        await self.enforce(policy)
        await in_thread(self._slot.enable_forwarding)

    async def enforce(self, policy: Policy) -> None:
        """Replace the policy, and cut the open connections that the new one forbids."""
        # The caller may just have changed a secret, whose earlier value was read for another sandbox.
        self._credentials.expire_values()
        if policy == self.policy:
            return
        if (policy.filters_by_name or policy.rules or policy.proxy) and not self._filtering:
            await self._tasks.start(self._filter)
            self._filtering = True
        await in_thread(self._slot.apply_rules, firewall.slot_rules(policy))
        self.policy = policy
        for scope, still_allowed in self._open.items():
            if not still_allowed():
                scope.cancel()

    def record_dns_answer(self, name: str, addresses: list[str]) -> None:
        """Remember a DNS answer, so that a later connection to its addresses can be tied to the name."""
        for address in addresses:
            others = list(self._resolved.get(address, ()))[: _MAX_NAMES_PER_ADDRESS - 1]
            self._resolved[address] = {name, *others}

    async def _filter(self, task_status: trio.TaskStatus[None]) -> None:
        with trio.socket.from_stdlib_socket(self._slot.socket()) as listener:
            await listener.bind((PUBLIC_NIC.host, FILTER_PORT))
            listener.listen(_CONNECTION_LIMIT)
            task_status.started()
            capacity = trio.Semaphore(_CONNECTION_LIMIT)
            while True:
                await capacity.acquire()
                try:
                    connection, _ = await listener.accept()
                    self._tasks.start_soon(logging_failure, self._handle_connection, connection, capacity)
                except OSError:
                    capacity.release()
                    await trio.sleep(0.1)

    def _permits(self, address: str, name: str | None, proven: set[str]) -> bool:
        """Whether the policy allows a connection to `address`.

        Denied domains are checked against `name`, the host name that the guest claims. Allowed domains are
        checked only against `proven`, the names that are known to resolve to the address.
        """
        allowed, denied = self.policy.allowed, self.policy.denied
        if allowed.has_address(address) or any(map(allowed.has_name, proven)):
            return True
        return not denied.has_address(address) and not (name and denied.has_name(name))

    def _rule_for(self, received: bytes, name: str | None, port: int) -> HeaderRule | None:
        """Only TLS has rules, so that a secret never travels as plain text."""
        if name and received.startswith(TLS_HANDSHAKE):
            return rule_for(self.policy.rules, normalized(name), port)
        return None

    async def _choose_destination(
        self, address: str, port: int, name: str | None, *, has_rule: bool
    ) -> tuple[str, set[str]]:
        """Return the address to connect to, and the host names that are known to resolve to it."""
        known = self._resolved.get(address, set())
        if name is None:
            # Sites share addresses, so on the web's ports a connection that names no host proves nothing.
            return address, set() if port in _WEB_PORTS else set(known)
        # A look-up can leak data, so a rule gets none that the guest could not have made itself.
        if not (self.policy.may_resolve(name) if has_rule else self.policy.allowed.has_name(name)):
            return address, set()
        # A guest could send an allowed name to a server of its own. So connect to an address that the name
        # really has, even if the guest dialled another.
        addresses = [address] if name.lower() in known and not has_rule else await self._dialer.resolve(name)
        if not addresses:
            return address, set()
        return address if address in addresses else addresses[0], {name}

    async def _handle_connection(self, connection: trio.socket.SocketType, capacity: trio.Semaphore) -> None:
        with (
            connection,
            trio.CancelScope() as scope,
            suppress(OSError, trio.BrokenResourceError, trio.TooSlowError),
        ):
            try:
                # Close with a reset unless the relay finishes cleanly. The guest then sees the failure, and
                # no socket lingers in its namespace.
                reset_on_close(connection)
                destination = connection.getsockopt(socket.SOL_IP, _SO_ORIGINAL_DST, _SOCKADDR_IN.size)
                port, packed = _SOCKADDR_IN.unpack(destination)
                if await self._serve(trio.SocketStream(connection), socket.inet_ntoa(packed), port, scope):
                    reset_on_close(connection, wanted=False)
            finally:
                self._open.pop(scope, None)
                capacity.release()

    async def _serve(
        self, guest: trio.SocketStream, dialled: str, port: int, scope: trio.CancelScope
    ) -> bool:
        """Returns whether the connection was relayed to its end. A new policy may cancel `scope`."""
        is_web = port in _WEB_PORTS or port in map(port_of, self.policy.rules)
        received, name = await _first_bytes(guest, is_web=is_web)
        rule, proxy = self._rule_for(received, name, port), self.policy.proxy
        address, proven = await self._choose_destination(dialled, port, name, has_rule=bool(rule))
        destination = Destination(address, port, normalized(name) if name and name in proven else "")

        def is_still_allowed() -> bool:
            is_unchanged = (rule, proxy) == (self._rule_for(received, name, port), self.policy.proxy)
            return is_unchanged and self._permits(address, name, proven)

        self._open[scope] = is_still_allowed
        report = partial(self.decisions.note_failure, destination.name or destination.address)
        denied_by = "" if is_still_allowed() else BY_POLICY
        self.decisions.note("tcp", denied_by=denied_by, host=name, address=address, port=port)
        if denied_by:
            return False
        try:
            if not rule:
                await self._relay(guest, received, destination)
            elif destination.name:
                connect = partial(self._dialer.connect_with_tls, self.policy, self._credentials, destination)
                await Interception(destination, rule, self._credentials, connect, report).run(guest, received)
            else:
                raise DialError(f"{name} has a rule, but is denied or has no IPv4 address")
        except AenvError as error:
            if rule or proxy:  # otherwise the guest's own error says as much
                report(str(error))
            return False
        return True

    async def _relay(self, guest: trio.SocketStream, received: bytes, destination: Destination) -> None:
        with ExitStack() as undo:
            server = await self._dialer.connect(self.policy, self._credentials, destination, undo)
            if received:
                await server.send_all(received)
            async with task_group() as directions:
                directions.start_soon(_copy, guest, server)
                directions.start_soon(_copy, server, guest)
