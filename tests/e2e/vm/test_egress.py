"""A sandbox's own network policy. Every address here belongs to a namespace that the tests made."""

import pytest
from e2b import Sandbox

from tests.e2e.conftest import check_for_leaks, own_daemon
from tests.support.daemon import eventually
from tests.support.guest.actions import sh
from tests.support.guest.runs import grade
from tests.support.servers.internet import HOST, OTHER, PORT, PRIVATE, PUBLIC, QUERIES, internet, resolver
from tests.support.servers.model import Model, exposed, grant

EVERYTHING = ["0.0.0.0/0"]


@pytest.fixture(scope="module")
def online(shared_daemon, tmp_path_factory):
    with (
        internet(),
        resolver() as address,
        own_daemon(shared_daemon, tmp_path_factory, {"network.dns_servers": [address]}) as daemon,
    ):
        yield daemon


@pytest.fixture
def daemon(online, monkeypatch):
    online.use_in_sdk(monkeypatch)
    QUERIES.clear()
    yield online
    check_for_leaks(online)


def _reached(sandbox, *hosts):
    """Return the hosts that the sandbox can reach, on a port where the server speaks first."""
    tries = (
        f'[ -n "$(timeout 9 cat 2>/dev/null < /dev/tcp/{host}/{PORT})" ] && echo {host}' for host in hosts
    )
    return sh(sandbox, f"{'; '.join(tries)}; true").split()


def _served_by(sandbox, url, options=""):
    """Return the address of the server that answered `url`, or "" if none did."""
    return sh(sandbox, f"curl -sk --max-time 20 {options} {url}; true")


def test_with_the_internet_off_not_even_dns_gets_out(daemon):
    box = Sandbox.create(allow_internet_access=False)
    [child] = box.fork()
    box.pause()
    for sandbox in (child, box.connect()):
        assert _reached(sandbox, PUBLIC, "secret.example.test") == []
    assert sh(box, "RES_OPTIONS=use-vc getent hosts secret-over-tcp.example.test; true") == ""
    assert QUERIES == []
    assert box.get_info().allow_internet_access is False
    box.update_network({})
    assert _reached(box, PUBLIC, "now.example.test") == [PUBLIC, "now.example.test"]
    assert "now.example.test" in QUERIES


def test_a_grade_reaches_neither_the_internet_nor_a_service(daemon):
    script = f"curl -s -m 9 http://{PUBLIC}; curl -s -m 9 localhost:8000; getent hosts graded.example.test"
    with exposed(Model(), daemon) as model:
        box = Sandbox.create(timeout=3600)
        grant(daemon, box, model=8000).raise_for_status()
        trusted = daemon.api.post(f"/sandboxes/{box.sandbox_id}/checkpoints").json()["checkpointID"]
        graded = grade(daemon, box, script, paths=["/home/user"], **{"from": trusted})
        assert (graded["ended"], graded["stdout"], model.requests, QUERIES) == ("exited", "", [], [])
        assert sh(box, script).split() == [f"{PUBLIC}{box.sandbox_id}{PUBLIC}", "graded.example.test"]


def test_a_snapshots_disk_boots_under_the_new_sandboxs_policy(daemon):
    box = Sandbox.create(allow_internet_access=False)
    box.files.write("/etc/profile.d/ask.sh", "getent hosts at-login.example.test >/dev/null", user="root")
    saved = daemon.api.post(f"/sandboxes/{box.sandbox_id}/snapshots", json={"memory": False}).json()
    restored = Sandbox.create(saved["snapshotID"], allow_internet_access=False)
    assert sh(restored, "ls /etc/profile.d/ask.sh") == "/etc/profile.d/ask.sh"
    assert QUERIES == []


def test_addresses_and_ranges_change_live_and_never_beat_the_nodes_list(daemon):
    denied, allowed = ["203.0.113.0/24", "8.0.0.0/5", "::/0"], [OTHER, "10.0.0.0/7"]
    box = Sandbox.create(network={"deny_out": denied, "allow_out": allowed})
    assert _reached(box, PUBLIC, OTHER, PRIVATE) == [OTHER]
    echoing = f"exec 3<>/dev/tcp/{OTHER}/7; while echo x >&3 && read -t 9 -u 3; do touch on; sleep 0.1; done"
    process = box.commands.run(f"({echoing}); touch cut", background=True)
    eventually(lambda: box.files.exists("on"))
    box.update_network({"deny_out": [OTHER]})
    process.wait()
    assert _reached(box, PUBLIC, OTHER) == [PUBLIC]
    box.pause()
    box.update_network({"deny_out": [PUBLIC]})
    assert _reached(box.connect(), PUBLIC, OTHER) == [OTHER]
    assert box.get_info().network["deny_out"] == [PUBLIC]


def test_allowed_domains(daemon):
    allowed = ["Exact.Test.", "*.wild.test", "private.test"]
    box = Sandbox.create(network={"deny_out": EVERYTHING, "allow_out": allowed})
    assert _reached(box, PUBLIC, "wild.test", "a.exact.test", "private.test") == []
    assert set(QUERIES) == {"private.test"}
    assert _served_by(box, "https://a.b.wild.test") == _served_by(box, "http://exact.test") == PUBLIC
    assert _reached(box, "exact.test", OTHER) == ["exact.test"]
    for scheme, port in (("https", 443), ("http", 80)):
        # Another site at an allowed address is refused. A connection that claims an allowed name goes to that
        # name's real address.
        assert _served_by(box, f"{scheme}://other.test", f"--resolve other.test:{port}:{PUBLIC}") == ""
        assert _served_by(box, f"{scheme}://exact.test", f"--resolve exact.test:{port}:{OTHER}") == PUBLIC
    assert _served_by(box, f"https://{PUBLIC}") == ""
    box.pause()
    assert _served_by(box.connect(), "https://exact.test", f"--resolve exact.test:443:{PUBLIC}") == PUBLIC

    process = box.commands.run("exec 3<>/dev/tcp/exact.test/7; echo x >&3; cat <&3; true", background=True)
    next(iter(process))
    box.update_network({"deny_out": EVERYTHING})
    process.wait()


def test_denied_domains(daemon):
    box = Sandbox.create(network={"deny_out": ["*.bad.test"], "allow_out": ["fine.bad.test"]})
    assert _reached(box, "a.bad.test", "fine.bad.test", OTHER, PRIVATE) == ["fine.bad.test", OTHER]
    assert _served_by(box, "https://a.bad.test", f"--resolve a.bad.test:443:{PUBLIC}") == ""
    assert _served_by(box, "https://good.test") == PUBLIC
    assert "a.bad.test" not in QUERIES


def test_ipv6_is_no_way_round(daemon):
    box = Sandbox.create(allow_internet_access=False)
    script = f"""
        echo 0 > /proc/sys/net/ipv6/conf/eth0/disable_ipv6
        ip address add 2001:db8::9/64 dev eth0 nodad
        ip neighbour add 2001:db8::2 lladdr $(ip neighbour show dev eth0 | grep -o '02:ae[0-9a-f:]*') dev eth0
        timeout 3 bash -c 'cat < /dev/tcp/2001:db8::2/{PORT}'
        timeout 3 bash -c 'cat < /dev/tcp/::ffff:{PUBLIC}/{PORT}'
        ip -6 -o address show dev eth0 scope global | wc -l
    """
    _reached(box, "anything.test")  # make the guest learn its gateway's MAC, which the script reads
    assert sh(box, script, user="root") == "1"


@pytest.mark.parametrize(
    ("network", "cause"),
    [
        ({"allowOut": ["10.0.0.0/33"]}, "network.allowOut[0] must be an address"),
        ({"denyOut": ["a b; flush ruleset"]}, "network.denyOut[0] must be an address"),
        ({"allowOut": ["::1"]}, "no IPv6 route"),
        ({"denyOut": ["1.1.1.1"] * 1025}, "at most 1024"),
        ({"maskRequestHost": "a\r\nb"}, "network.maskRequestHost must be a host"),
        ({"allowOut": ["example.test"]}, "add '0.0.0.0/0' (ALL_TRAFFIC) to denyOut"),
        ({"allowOut": [HOST], "denyOut": EVERYTHING}, "network.egress.allowed_cidrs"),
        ({"denyOut": ["203.0.113.x"]}, "network.denyOut[0] must be an address"),
        ({"deny_out": EVERYTHING}, "no network setting 'deny_out'"),
    ],
)
def test_a_bad_policy(daemon, network, cause):
    reply = daemon.api.post("/v2/sandboxes", json={"network": network})
    assert (reply.status_code, cause in reply.json()["message"]) == (400, True), reply.text


def test_no_route_ignores_a_network_setting(daemon):
    box = Sandbox.create(allow_internet_access=False)
    route = f"/sandboxes/{box.sandbox_id}"
    before = daemon.api.get(route).json()
    for request, body, cause in [
        ("POST /v2/sandboxes", {"allowInternetAccess": False}, "it takes allow_internet_access, network"),
        ("POST /v2/sandboxes", {"denyOut": EVERYTHING}, "'denyOut'"),
        ("POST /sandboxes-cold", {"image": "a", "network": {"allowOut": [OTHER]}}, "would do nothing"),
        (f"POST {route}/fork", {"network": {"denyOut": EVERYTHING}}, "use PUT /sandboxes/{id}/network"),
        (f"POST {route}/connect", {"allow_internet_access": False}, "use PUT /sandboxes/{id}/network"),
        (f"PUT {route}/network", {"allowOut": ["example.test"]}, "ALL_TRAFFIC"),
        (f"PUT {route}/network", {"network": {"denyOut": EVERYTHING}}, "'network'"),
        (f"PUT {route}/network", {"allowInternetAccess": False}, "'allowInternetAccess'"),
        (f"PUT {route}/network", {"allowPublicTraffic": False}, "'allowPublicTraffic'"),
    ]:
        reply = daemon.api.request(*request.split(), json=body)
        assert (reply.status_code, cause in reply.json()["message"]) == (400, True), reply.text
    assert daemon.api.get(route).json() == before
    assert daemon.api.put(f"{route}/network", json={**before["network"], "denyOut": [OTHER]}).is_success
