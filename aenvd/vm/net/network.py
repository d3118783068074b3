"""A network namespace for each instance, behind one router namespace for each runner.

    guest ── tap0 ── slot ── veth ── router ── veth ── host

The host sees one interface for a runner, however many sandboxes it has. Namespaces are held by descriptor
alone, so they and their links go when the runner does, however it ends.
"""

import ipaddress
import socket
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import ExitStack, asynccontextmanager, contextmanager, suppress

from attrs import frozen

from aenvd._util.tasks import background, despite_cancellation, in_thread, keep_running
from aenvd.config.schema import LimitsConfig
from aenvd.errors import Unavailable, VmError
from aenvd.log import log
from aenvd.vm.net import firewall, links
from aenvd.vm.net.addresses import DNS_ADDRESS, LINK_NIC, PUBLIC_NIC, Nic, mac_for
from aenvd.vm.net.decisions import NETLINK_NETFILTER, subscribe
from aenvd.vm.net.dialer import Dialer
from aenvd.vm.net.dns import DnsForwarder, Resolver
from aenvd.vm.net.egress import Egress
from aenvd.vm.net.firewall import UPLINK
from aenvd.vm.net.namespaces import FORWARDING, Namespace, inside, new_namespace
from aenvd.vm.net.node_policy import NodePolicy
from aenvd.vm.net.policy import Policy

SLOTS = 1 << 14

# The veth links' addresses are in a reserved range, so that they clash with nothing on the host's networks.
_SLOT_LINKS = ipaddress.IPv4Address("240.1.0.0")
_NODE_LINKS = ipaddress.IPv4Address("240.0.0.0")
# Each slot has its own UID, above the ranges that distributions give to people, services and containers.
_FIRST_UID = 0x7000_0000
_LOOPBACK_INDEX = 1


@contextmanager
def _network_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise VmError(f"could not set up the network: {error}") from error


def _add_uplink(child: int, name: str, first_address: ipaddress.IPv4Address) -> None:
    """Give namespace `child` its default route, through a veth called `name` in the current one."""
    ours, theirs = str(first_address), str(first_address + 1)
    links.send(links.new_veth(name, mac_for(ours), UPLINK, mac_for(theirs), child))
    index = socket.if_nametoindex(name)
    links.send(links.new_address(index, ours, 31), links.new_neighbour(index, theirs))
    with inside(child):
        index = socket.if_nametoindex(UPLINK)
        links.send(
            links.link_up(index),
            links.new_address(index, theirs, 31),
            links.new_neighbour(index, ours),
            links.new_default_route(ours),
        )


def _add_tap(nic: Nic, owner: int) -> None:
    links.add_tap(nic.tap, owner)
    index = socket.if_nametoindex(nic.tap)
    links.send(
        links.link_up(index, mac_for(nic.host)),
        links.new_address(index, nic.host, 30),
        links.new_neighbour(index, nic.guest),
    )


def _delete_link(name: str) -> None:
    with suppress(OSError):
        links.send(links.delete_link(socket.if_nametoindex(name)))


@frozen
class Slot(Namespace):
    """The network namespace of one guest, with the tap devices that its VMM opens."""

    uid: int  # the only user who may open the taps; no other slot on the host has this UID
    address: str  # the slot's IP address on its link to the router
    packet_log: socket.socket  # gets the packets that the slot's firewall logs


def _host_interface(number: int) -> str:
    return f"{firewall.HOST_INTERFACE_PREFIX}{number}"


def _apply_node_policy(number: int, policy: NodePolicy) -> None:
    router = str(_NODE_LINKS + 2 * number + 1)
    firewall.apply_rules(firewall.host_rules(_host_interface(number), router, policy))


class NodeNetwork:
    """One process's router namespace and DNS forwarder, and the source of its slots."""

    def __init__(
        self, router: Namespace, dns: DnsForwarder, number: int, policy: NodePolicy, limits: LimitsConfig
    ) -> None:
        self.dialer, self._limits = Dialer(router, dns.resolve, policy), limits
        self.router, self._dns, self._number = router, dns, number
        self._in_use: set[int] = set()
        self._last = -1

    @property
    def policy(self) -> NodePolicy:
        return self.dialer.node_policy

    async def enforce(self, policy: NodePolicy) -> None:
        """Replace the node's policy, for every guest behind this router."""
        with _network_errors():
            await in_thread(_apply_node_policy, self._number, policy)
        self.dialer.node_policy = policy

    def _free_number(self) -> int:
        # Use the numbers in rotation. The kernel removes a closed namespace's veth link only after a delay,
        # so a number should not be reused at once.
        if len(self._in_use) == SLOTS:
            raise Unavailable(f"all {SLOTS} network slots are in use")
        while (number := (self._last + 1) % SLOTS) in self._in_use:
            self._last = number
        self._last = number
        return number

    def _build_slot(self, number: int, undo: ExitStack) -> Slot:
        uid = _FIRST_UID + self._number * SLOTS + number
        with _network_errors():
            namespace = new_namespace(
                firewall.slot_rules(Policy()) + firewall.limit_rules(self._limits), undo
            )
            with inside(self.router.fd):
                _delete_link(f"slot{number}")
                _add_uplink(namespace, f"slot{number}", _SLOT_LINKS + 2 * number)
            with inside(namespace):
                packet_log = socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, NETLINK_NETFILTER)
                subscribe(undo.enter_context(packet_log))
                packet_log.setblocking(False)
                for nic in (PUBLIC_NIC, LINK_NIC):
                    _add_tap(nic, uid)
        return Slot(namespace, uid, str(_SLOT_LINKS + 2 * number + 1), packet_log)

    @asynccontextmanager
    async def slot(self) -> AsyncIterator[Slot]:
        """Build a slot for the length of the block. Its guest can reach nothing until `Egress.open`.

        A slot is never reused, so it holds no connection of an earlier guest.
        """
        number = self._free_number()
        with ExitStack() as undo:
            self._in_use.add(number)
            undo.callback(self._in_use.remove, number)
            yield await in_thread(self._build_slot, number, undo)

    @asynccontextmanager
    async def egress(self, slot: Slot) -> AsyncIterator[Egress]:
        """Yield the object that enforces a slot's policy, and answer the slot's DNS queries meanwhile."""
        async with background() as tasks:
            egress = self._dns.guests[slot.address] = Egress(slot, self.dialer, tasks)
            tasks.start_soon(keep_running, egress.decisions.follow, slot.packet_log)
            try:
                yield egress
            finally:
                del self._dns.guests[slot.address]


def _build_router(node: int, policy: NodePolicy, undo: ExitStack) -> Namespace:
    interface, address = _host_interface(node), _NODE_LINKS + 2 * node
    with _network_errors():
        router = new_namespace(firewall.router_rules(), undo)
        with inside(router):
            links.send(links.link_up(_LOOPBACK_INDEX), links.new_address(_LOOPBACK_INDEX, DNS_ADDRESS, 32))
        _apply_node_policy(node, policy)
        undo.callback(firewall.apply_rules, firewall.remove_table(interface))
        _delete_link(interface)  # a killed process may have left a link that the kernel has yet to remove
        undo.callback(_delete_link, interface)
        _add_uplink(router, interface, address)
        if FORWARDING.read_text().strip() != "1":
            log.info("turning on IPv4 forwarding")
            FORWARDING.write_text("1")
        namespace = Namespace(router)
        namespace.enable_forwarding()
    return namespace


@asynccontextmanager
async def open_network(
    node: int, policy: NodePolicy, resolvers: Sequence[Resolver], limits: LimitsConfig
) -> AsyncIterator[NodeNetwork]:
    """Set up a process's network. The number `node` must be unique among this host's daemons and runners."""
    undo = ExitStack()
    try:
        router = await in_thread(_build_router, node, policy, undo)
        async with background() as tasks:
            dns = DnsForwarder(router, resolvers)
            await tasks.start(dns.serve)
            yield NodeNetwork(router, dns, node, policy, limits)
    finally:
        await despite_cancellation(in_thread(undo.close))
