import ssl
from contextlib import suppress

import pytest

from aenvd.vm.policy import Policy
from aenvd.vm.sniffing import Incomplete, host_name


@pytest.mark.parametrize(
    ("policy", "resolved"),
    [
        (Policy(), "a.test b.a.test xa.test"),
        (Policy(deny=("10.0.0.0/8", "*.a.test")), "a.test xa.test"),
        (Policy(deny=("0.0.0.0/1", "128.0.0.0/1"), allow=("1.1.1.1",)), ""),
        (Policy(internet=False, allow=("A.test.",)), "a.test"),
        (Policy(internet=False, allow=("*.a.test",), deny=("b.a.test",)), "b.a.test"),
    ],
)
def test_what_resolves(policy, resolved):
    assert list(filter(policy.may_resolve, ["a.test", "b.a.test", "xa.test"])) == resolved.split()


def _client_hello(name):
    context, outgoing = ssl.create_default_context(), ssl.MemoryBIO()
    with suppress(ssl.SSLWantReadError):
        context.wrap_bio(ssl.MemoryBIO(), outgoing, server_hostname=name).do_handshake()
    return outgoing.read()


@pytest.mark.parametrize(
    "first", [_client_hello("a.test"), b"GET / HTTP/1.1\r\nhOsT: a.test:80\r\n\r\n"], ids=["tls", "http"]
)
def test_a_name_is_found_however_its_bytes_are_split(first):
    for end in range(1, len(first), 7):
        with pytest.raises(Incomplete):
            host_name(first[:end])
    assert host_name(first) == "a.test"


@pytest.mark.parametrize(
    "first",
    [
        _client_hello("203.0.113.2"),
        b"\x16 not a handshake",
        b"SSH-2.0-OpenSSH\r\n",
        b"GET http://other.test/ HTTP/1.1\r\nHost: a.test\r\n\r\n",
        b"GET / HTTP/1.1\r\nHost: a.test\r\nHost: other.test\r\n\r\n",
        b"GET / HTTP/1.1\r\nHost: other\\.a.test\r\n\r\n",
    ],
    ids=range(6),
)
def test_what_names_no_host_or_two(first):
    assert host_name(first) is None
