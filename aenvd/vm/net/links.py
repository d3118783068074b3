"""Configures the links, addresses and routes of the calling thread's network namespace. Every call blocks.

pyroute2 encodes the requests, but they are sent from here. Its `IPRoute` runs an event loop for each request,
which takes several times the CPU, and every start of a sandbox needs a namespace.
"""

import fcntl
import os
import socket
import struct
from collections.abc import Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any

from pyroute2.netlink import NLM_F_ACK, NLM_F_CREATE, NLM_F_EXCL, NLM_F_REQUEST, rtnl
from pyroute2.netlink.rtnl.ifaddrmsg import ifaddrmsg
from pyroute2.netlink.rtnl.ifinfmsg import IFF_UP, ifinfmsg, tuntap
from pyroute2.netlink.rtnl.ndmsg import NUD_PERMANENT, ndmsg
from pyroute2.netlink.rtnl.rtmsg import rtmsg

from aenvd._util.files import opened
from aenvd.vm.net.addresses import mac_for

_CREATE = NLM_F_CREATE | NLM_F_EXCL
_UP = {"flags": IFF_UP, "change": IFF_UP}
_ERROR_OFFSET = 16  # an acknowledgement is a header, and then a negated errno or 0
_MAIN_TABLE = 254
_TUN = Path("/dev/net/tun")


def _encode(form: Any, kind: int, mode: int, attributes: Mapping[str, object], **fields: int) -> bytes:
    message = form()
    message.update(fields, attrs=list(attributes.items()))
    message["header"].update(type=kind, flags=NLM_F_REQUEST | NLM_F_ACK | mode)
    message.encode()
    return bytes(message.data)


def errno_of(netlink: socket.socket, request: bytes) -> int:
    """Send a request that asks for an acknowledgement, and return the kernel's errno, or 0."""
    netlink.send(request)
    return -int(struct.unpack_from("=i", netlink.recv(4096), _ERROR_OFFSET)[0])


def send(*requests: bytes) -> None:
    """Have the kernel carry out the requests in turn. Raises OSError at the first that fails."""
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, socket.NETLINK_ROUTE) as netlink:
        for request in requests:
            if code := errno_of(netlink, request):
                raise OSError(code, os.strerror(code))


def add_tap(name: str, owner: int) -> None:
    """Create a tap device that only the user `owner` may open. Netlink has no request for this."""
    with opened(_TUN, os.O_RDWR) as fd:
        fcntl.ioctl(fd, tuntap.TUNSETIFF, struct.pack("16sH22x", name.encode(), tuntap.IFT_TAP))
        fcntl.ioctl(fd, tuntap.TUNSETOWNER, owner)
        fcntl.ioctl(fd, tuntap.TUNSETPERSIST, 1)


def new_veth(name: str, mac: str, peer: str, peer_mac: str, peer_namespace: int) -> bytes:
    """The request for a veth pair. The end called `name` stays in this namespace, and is up."""
    other = [("IFLA_IFNAME", peer), ("IFLA_ADDRESS", peer_mac), ("IFLA_NET_NS_FD", peer_namespace)]
    info = [("IFLA_INFO_KIND", "veth"), ("IFLA_INFO_DATA", {"attrs": [("VETH_INFO_PEER", {"attrs": other})]})]
    attributes = {"IFLA_IFNAME": name, "IFLA_ADDRESS": mac, "IFLA_LINKINFO": {"attrs": info}}
    return _encode(ifinfmsg, rtnl.RTM_NEWLINK, _CREATE, attributes, **_UP)


def delete_link(index: int) -> bytes:
    return _encode(ifinfmsg, rtnl.RTM_DELLINK, 0, {}, index=index)


# The requests below are cached, since most are the same in every slot.
@lru_cache
def link_up(index: int, mac: str | None = None) -> bytes:
    return _encode(ifinfmsg, rtnl.RTM_NEWLINK, 0, {"IFLA_ADDRESS": mac} if mac else {}, index=index, **_UP)


@lru_cache
def new_address(index: int, address: str, prefix: int) -> bytes:
    attributes = {"IFA_LOCAL": address, "IFA_ADDRESS": address}
    fields = {"family": socket.AF_INET, "index": index, "prefixlen": prefix}
    return _encode(ifaddrmsg, rtnl.RTM_NEWADDR, _CREATE, attributes, **fields)


@lru_cache
def new_neighbour(index: int, address: str) -> bytes:
    """A permanent entry needs no ARP after a restore, and does not count against the host's limit."""
    attributes = {"NDA_DST": address, "NDA_LLADDR": mac_for(address)}
    fields = {"family": socket.AF_INET, "ifindex": index, "state": NUD_PERMANENT}
    return _encode(ndmsg, rtnl.RTM_NEWNEIGH, _CREATE, attributes, **fields)


def new_default_route(gateway: str) -> bytes:
    fields = {"table": _MAIN_TABLE, "proto": rtnl.rt_proto["static"], "type": rtnl.rt_type["unicast"]}
    attributes = {"RTA_GATEWAY": gateway}
    return _encode(rtmsg, rtnl.RTM_NEWROUTE, _CREATE, attributes, family=socket.AF_INET, **fields)
