"""The node's policy. Clouds' addresses are checked only in the rules' text: nothing is ever sent to one."""

import re
import socket
from ipaddress import IPv4Address, IPv4Network

import pytest
import trio

from aenvd.config.schema import EgressConfig, LimitsConfig
from aenvd.vm.net import firewall
from aenvd.vm.net.network import open_network
from aenvd.vm.net.node_policy import NodePolicy, how_to_open
from tests.support.servers.internet import BULK_BYTES, BULK_PORT, PUBLIC, internet

_UNUSED_NODE = 200
PLATFORMS = ["169.254.169.254", "168.63.129.16", "100.100.100.200", "192.0.0.192", "161.26.0.10"]


def _open_among(addresses, **settings):
    policy = NodePolicy(EgressConfig(**settings))
    forward = firewall.host_rules("aenv0", "240.0.0.1", policy).partition("chain forward")[2]
    rules = [(IPv4Network(text), verb) for text, verb in re.findall(r"ip daddr (\S+) (\w+)", forward)]
    found = [
        address
        for address in addresses
        if next((verb for network, verb in rules if IPv4Address(address) in network), "accept") == "accept"
    ]
    assert found == [address for address in addresses if not policy.closes(IPv4Network(address))]
    return found


@pytest.mark.parametrize(
    "settings",
    [{}, {"always_denied_cidrs": ()}, {"allowed_cidrs": ("0.0.0.0/0", "100.64.0.0/10")}],
)
def test_clouds_platform_addresses_are_closed(settings):
    assert _open_among([*PLATFORMS, "203.0.113.2"], **settings) == ["203.0.113.2"]


def test_an_operator_can_open_a_platform_address_by_naming_it():
    assert _open_among(PLATFORMS, allowed_cidrs=("168.63.129.16",)) == ["168.63.129.16"]


def test_a_range_is_closed_only_if_all_of_it_is():
    policy = NodePolicy(EgressConfig(allowed_cidrs=("10.9.1.2",)))
    ranges = ["10.0.0.0/8", "10.8.0.0/16", "10.0.0.0/7", "224.0.0.0/3", "0.0.0.0/0"]
    assert [cidr for cidr in ranges if policy.closes(IPv4Network(cidr))] == [
        "10.8.0.0/16",
        "224.0.0.0/3",
    ]


@pytest.mark.parametrize("mtu", [1280, 1500])
async def test_tcp_segments_fit_the_uplink_both_ways(mtu):
    """Only the host's end of the uplink has the small MTU, so neither client nor server can know of it."""
    with internet():
        await trio.run_process(["ip", "link", "set", "outside", "mtu", str(mtu)])
        async with (
            open_network(_UNUSED_NODE, NodePolicy(EgressConfig()), [], LimitsConfig()) as network,
            network.slot() as slot,
        ):
            with slot.socket() as client:
                client.settimeout(10)
                client.connect((PUBLIC, 7))
                assert mtu - 60 < client.getsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG) <= mtu - 40
            with slot.socket() as client:
                client.settimeout(10)
                client.connect((PUBLIC, BULK_PORT))
                assert len(client.makefile("rb").read()) == BULK_BYTES


def test_no_entry_opens_loopback_and_no_message_says_that_one_would():
    policy = NodePolicy(EgressConfig(allowed_cidrs=("127.0.0.1", "127.0.0.0/8")))
    assert policy.refuses("127.0.0.1") and policy.refuses("127.0.0.2")
    assert ["allowed_cidrs" in how_to_open(each) for each in ("127.0.0.1", "10.0.0.0/8")] == [False, True]
