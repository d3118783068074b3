"""Where no guest of this node may connect, whatever its own policy says."""

import socket
from collections.abc import Iterable
from ipaddress import IPv4Network, collapse_addresses

import psutil
from cachetools.func import ttl_cache

from aenvd.config.schema import EgressConfig

# The "this network" range, loopback, multicast, and the reserved range that our veth links use. Connections
# start in another namespace than the host's, so its loopback is out of their reach.
_NEVER_REACHABLE = ("0.0.0.0/8", "127.0.0.0/8", "224.0.0.0/3")
# Cloud providers' internal services. They answer a guest as if the host itself had asked, often with the
# host's credentials.
_CLOUD_PLATFORMS = (
    "169.254.0.0/16",  # most clouds' metadata
    "168.63.129.16",  # Azure's agent service
    "100.100.100.200",  # Alibaba Cloud's metadata
    "192.0.0.192",  # Oracle Cloud Classic's metadata
    "161.26.0.0/16",  # IBM Cloud's infrastructure services
    "166.8.0.0/14",  # IBM Cloud's private service endpoints
)


def _networks(texts: Iterable[str]) -> list[IPv4Network]:
    return [IPv4Network(text, strict=False) for text in texts]


def is_within(network: IPv4Network, others: Iterable[IPv4Network]) -> bool:
    return any(network.subnet_of(other) for other in others)


def how_to_open(closed: str) -> str:
    """The end of an error message about an address or a range that the node closes."""
    if is_within(IPv4Network(closed, strict=False), _networks(_NEVER_REACHABLE)):
        return "no setting opens it, so for a server on the node's host, use another address of that host"
    return "its operator can add it to network.egress.allowed_cidrs"


@ttl_cache(ttl=10)
def _host_addresses() -> set[str]:
    nics = psutil.net_if_addrs().values()
    return {each.address for addresses in nics for each in addresses if each.family == socket.AF_INET}


class NodePolicy:
    """The operator's allowed and denied ranges, combined with the built-in ones.

    A broad allowed range opens neither a cloud's internal services nor the host. A cloud service opens only
    to an entry that lies within its range, and the host only to an entry that is its exact address.
    """

    def __init__(self, config: EgressConfig) -> None:
        allowed, platforms = _networks(config.allowed_cidrs), _networks(_CLOUD_PLATFORMS)
        # The allowed entries that are single addresses. Only these can open an address of the host.
        self.exact_exceptions = list(
            collapse_addresses(network for network in allowed if network.prefixlen == 32)
        )
        groups = [
            (_networks(_NEVER_REACHABLE), False),
            ([network for network in allowed if is_within(network, platforms)], True),
            (platforms, False),
            (allowed, True),
            (_networks(config.always_denied_cidrs), False),
        ]
        # Pairs of a range and whether it is open. The first matching range decides, and an address that
        # matches none is open.
        self.rules = [
            (network, is_open) for group, is_open in groups for network in collapse_addresses(group)
        ]

    def closes(self, network: IPv4Network) -> bool:
        """Whether every address in `network` is closed."""
        for rule, is_open in self.rules:
            if network.subnet_of(rule):
                return not is_open
            if network.overlaps(rule):
                return all(map(self.closes, network.subnets()))
        return False

    def refuses(self, address: str) -> bool:
        """Whether the firewall would refuse a guest's connection to `address`."""
        network = IPv4Network(address)
        if address in _host_addresses() and not network.is_loopback:
            return not is_within(network, self.exact_exceptions)
        return self.closes(network)
