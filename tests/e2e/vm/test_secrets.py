"""Secrets, header rules and egress proxies. Every address here belongs to a namespace that the tests made."""

import os
import secrets
import shlex
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
from e2b import Sandbox, Secret

from tests.e2e.conftest import check_for_leaks, own_daemon
from tests.support.daemon import eventually
from tests.support.guest.actions import sh
from tests.support.images import SMALL, busybox, saved_image
from tests.support.prepare import CLIENTS
from tests.support.servers.internet import HOST, OTHER, PRIVATE, PUBLIC, QUERIES, empty_internet, resolver
from tests.support.servers.sites import Site, SocksProxy

EVERYTHING = ["0.0.0.0/0"]
BEARER = "Bearer ${e2b.secrets.token}"
LOGIN = ("someone", "password-" + secrets.token_hex(8))


def _adding(**headers):
    return [{"transform": {"headers": headers}}]


RULES = {"site.test": _adding(Authorization=BEARER)}


@pytest.fixture(scope="module")
def online(shared_daemon, tmp_path_factory):
    site = Site(tmp_path_factory.mktemp("site"))
    with ExitStack() as undo:
        new_socket = undo.enter_context(empty_internet())
        for port in (80, 443, 8443):
            undo.enter_context(site.serving(new_socket(), ("", port), tls=port != 80))
        site.proxy = SocksProxy(new_socket, PUBLIC, LOGIN)
        undo.enter_context(site.proxy.serving(("", 1080)))
        undo.enter_context(site.proxy.serving(("", 1443), site.tls))
        settings = {
            "network.dns_servers": [undo.enter_context(resolver())],
            "log.level": "debug",
        }
        environment = {"SSL_CERT_FILE": str(site.authority_path)}
        yield undo.enter_context(own_daemon(shared_daemon, tmp_path_factory, settings, environment)), site


@pytest.fixture
def daemon(online, monkeypatch):
    daemon, _ = online
    daemon.use_in_sdk(monkeypatch)
    yield daemon
    for secret in daemon.api.get("/secrets").json():
        Secret.destroy(secret["secretID"])
    check_for_leaks(daemon)


@pytest.fixture
def site(online, daemon):
    """Its private pages need the value of the secret `token`."""
    _, site = online
    site.token = secrets.token_hex(16)
    site.authorization = f"Bearer {site.token}"
    Secret.create("token", site.token)
    for record in (site.seen, site.proxy.asked, QUERIES, site.go_on):
        record.clear()
    yield site
    site.go_on.set()


def _curl(box, arguments, **options):
    """Return the body, and then the status, which is 000 if there was no reply."""
    return sh(box, f"curl -s --max-time 50 -w '%{{http_code}}' {arguments}; true", **options)


def _sent(site, box, arguments, header="authorization"):
    """Make a request, and return the header with which each request then reached the site."""
    site.seen.clear()
    _curl(box, arguments)
    return [request.headers.get(header) for request in site.seen]


def _files_with(folder, text):
    found = subprocess.run(["grep", "-rlF", "--devices=skip", text, folder], capture_output=True, text=True)
    return found.stdout.split()


def _messages(daemon, box):
    return daemon.api.get(f"/v2/sandboxes/{box.sandbox_id}/logs").text


def test_a_clone_needs_the_token_and_leaves_it_nowhere(daemon, site):
    box = Sandbox.create(network={"rules": RULES, "allow_out": ["site.test"], "deny_out": EVERYTHING})
    route = f"/sandboxes/{box.sandbox_id}"
    sh(box, "git clone -q https://site.test/private.git")
    assert box.files.read("private/README") == "for members only"
    assert {request.headers["authorization"] for request in site.seen} == {site.authorization}

    # The search must find what the guest does have, in its memory alone and on its disk.
    in_memory, on_disk = secrets.token_hex(16), secrets.token_hex(16)
    sh(box, f"echo {on_disk} > known; sync")
    box.files.write("/dev/shm/known", in_memory)
    box.pause()
    assert _files_with(daemon.layers, in_memory)
    assert _files_with(daemon.layers, on_disk)
    assert _files_with(daemon.home, site.token) == []

    saved = box.connect().create_snapshot()
    assert _files_with(daemon.home, site.token) == []
    for path in (route, f"/v2{route}/logs", "/secrets", "/secrets/token", "/metrics"):
        assert site.token not in daemon.api.get(path).raise_for_status().text
    assert "PRIVATE KEY" not in box.files.read("/run/aenv/ca-bundle.pem")
    assert _files_with(daemon.repository / "secrets", "PRIVATE KEY") == []

    # A resume and a fork keep the rules. A snapshot's sandboxes have only those that they are given.
    [child] = box.fork()
    for sandbox in (box, child, Sandbox.create(saved.snapshot_id, network={"rules": RULES})):
        assert _curl(sandbox, "https://site.test/private") == "got 0\n200"
    assert _curl(Sandbox.create(saved.snapshot_id), "-k https://site.test/private") == "401"


def test_the_token_goes_only_to_its_domain_over_verified_tls(daemon, site):
    rules = dict.fromkeys(["site.test", "impostor.test", "private.test"], RULES["site.test"])
    box, token = Sandbox.create(network={"rules": rules}), site.authorization
    assert _sent(site, box, "-H 'authorization: own' -H 'Connection: authorization' https://site.test") == [
        token
    ]
    assert _sent(site, box, "-kL 'https://site.test/redirect?https://other.test'") == [token, None]
    assert _sent(site, box, "-L 'https://site.test/redirect?http://site.test'") == [token, None]
    assert _sent(site, box, "-k -H 'Host: site.test' https://other.test") == [None]
    assert _sent(site, box, f"-k -H 'Host: site.test' https://{PUBLIC}") == [None]
    assert _sent(site, box, "-k https://site.test:8443") == [None]

    site.seen.clear()
    assert _curl(box, "-H 'Host: other.test' https://site.test").endswith('names another"}421')
    assert _curl(box, "--request-target https://other.test/ https://site.test").endswith("400")
    assert _curl(box, "-X TRACE https://site.test").endswith("405")
    assert "certificate of impostor.test is not trusted" in _curl(box, "https://impostor.test")
    assert "the node closes 10.9.0.2 to every sandbox" in _curl(box, "https://private.test")
    assert site.seen == []
    assert "is not trusted" in _messages(daemon, box)

    _curl(box, f"--resolve site.test:443:{OTHER} https://site.test")
    assert [request.address for request in site.seen] == [PUBLIC]

    # A rule allows nothing, not even a look-up.
    box.update_network({"rules": {"*.wild.test": RULES["site.test"]}, "deny_out": EVERYTHING})
    assert _sent(site, box, f"--resolve leak.wild.test:443:{PUBLIC} https://leak.wild.test") == []
    assert "leak.wild.test" not in QUERIES


_WEBSOCKET = """
import socket, ssl
link = socket.create_connection(("site.test", 443))
link = ssl.create_default_context().wrap_socket(link, server_hostname="site.test")
link.sendall(b"GET /websocket HTTP/1.1\\r\\nHost: site.test\\r\\nConnection: Upgrade\\r\\n"
             b"Upgrade: websocket\\r\\nSec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==\\r\\n\\r\\n")
print(link.recv(4096).split()[1].decode())
link.sendall(b"\\x81\\x00")
print(link.recv(4096).hex())
open("echoed", "w").close()
try:
    link.recv(1)
except OSError:
    pass
"""


@pytest.mark.long
def test_keep_alive_streams_large_bodies_and_websockets(daemon, site):
    box, size = Sandbox.create(network={"rules": RULES}), 4 << 20
    url = "https://site.test/private"
    twice = f"curl -s -o /dev/null {url} -o /dev/null {url} -w '%{{http_code}}:%{{num_connects}} '"
    assert sh(box, f"{twice}; {twice} -d a").split() == ["200:1", "200:0"] * 2
    # A connection that has carried a body is not used again, as the server might have left that unread.
    assert site.seen[2].client_port != site.seen[3].client_port
    assert sh(box, f"curl -s https://site.test/zeros?{size} | curl -s -T - {url}") == f"got {size}"

    stream = box.commands.run("curl -sN https://site.test/stream > lines", background=True)
    eventually(lambda: sh(box, "cat lines; true") == "first")
    site.go_on.set()
    stream.wait()
    assert sh(box, "cat lines") == "first\nlast"

    websocket = box.commands.run(f"python3 -c {shlex.quote(_WEBSOCKET)}", background=True)
    eventually(lambda: box.files.exists("echoed"))
    assert {request.headers["authorization"] for request in site.seen} == {site.authorization}
    Secret.destroy("token")  # this alone ends the WebSocket
    assert websocket.wait().stdout.split() == ["101", "8100"]


def test_rules_and_secrets_change_in_a_running_sandbox(daemon, site):
    box, url = Sandbox.create(), "https://site.test"
    assert sh(box, "echo $SSL_CERT_FILE; ls /run/aenv/ca-bundle.pem; true") == ""
    hidden = Secret.fill(Secret.create("hidden", "unguessed", randomized_placeholder=True))
    rules = {
        "Site.Test": _adding(Authorization="first", Key=f"is {hidden}") + _adding(authorization=BEARER),
        "site.test:8443": _adding(Authorization="port"),
        "*.wild.test": _adding(Authorization="short"),
        "*.deep.wild.test": _adding(Authorization="long"),
        "none.wild.test": [],
    }
    box.update_network({"rules": rules})
    urls = f"{url} {url}:8443 https://a.wild.test https://a.deep.wild.test https://none.wild.test"
    assert _sent(site, box, f"-k {urls}") == [site.authorization, "port", "short", "long", None]
    assert _sent(site, box, f"-H 'Key: is {hidden}' {url} --next -H 'Key: guess' {url}", "key") == [
        "is unguessed",
        None,
    ]
    assert box.get_info().network["rules"]["site.test"] == _adding(Authorization="first") + _adding(
        authorization=BEARER
    )
    assert sh(box, f"sudo curl -s {url}/private") == "got 0"

    Secret.update("token", "second")
    eventually(lambda: _sent(site, box, url) == ["Bearer second"])
    Secret.destroy("token")
    eventually(lambda: "secret token does not exist" in _curl(box, url))
    Secret.create("token", "third")
    eventually(lambda: _sent(site, box, url) == ["Bearer third"])

    stream = box.commands.run(f"curl -sN {url}/stream > lines; echo $?", background=True)
    eventually(lambda: sh(box, "cat lines; true") == "first")
    box.update_network({})
    assert stream.wait().stdout.strip() != "0"
    assert _sent(site, box, f"-k {url}") == [None]


def test_a_new_sandbox_and_a_new_rule_never_get_an_earlier_value(daemon, site):
    first, unruled = Sandbox.create(network={"rules": RULES}), Sandbox.create()
    url = "-k https://site.test"
    _curl(unruled, url)  # a guest's first request is slow, and the earlier value must still be recent
    assert _sent(site, first, url) == [site.authorization]
    Secret.update("token", "second")
    assert _sent(site, Sandbox.create(network={"rules": RULES}), url) == ["Bearer second"]
    Secret.update("token", "third")
    unruled.update_network({"rules": RULES})
    assert _sent(site, unruled, url) == ["Bearer third"]


def test_a_sandbox_gets_its_own_teams_secret(daemon, site, new_team):
    member = new_team()
    assert "does not exist" in member.try_create(network={"rules": RULES}).json()["message"]
    member.api.post("/secrets", json={"name": "token", "value": "theirs"}).raise_for_status()
    box = Sandbox.create(network={"rules": RULES}, api_key=member.key)
    assert _sent(site, box, "https://site.test") == ["Bearer theirs"]
    rules = {"other.test": RULES["site.test"]}
    member.api.put(f"/sandboxes/{box.sandbox_id}/network", json={"rules": rules}).raise_for_status()
    assert _sent(site, box, "https://other.test") == ["Bearer theirs"]


def test_an_egress_proxy_carries_what_the_rules_allow(daemon, site):
    proxy, asked = (
        {"address": "proxy.test:1080", "username": LOGIN[0], "password": LOGIN[1]},
        site.proxy.asked,
    )
    confined = {"allow_out": ["site.test", OTHER], "deny_out": EVERYTHING}
    box = Sandbox.create(network={"egress_proxy": proxy, "rules": RULES, **confined})
    assert _curl(box, f"https://site.test/private http://{OTHER}") == "got 0\n200got 0\n200"
    assert _curl(box, f"http://{PUBLIC}") == "000"
    assert asked == [("site.test", 443), (OTHER, 80)]
    assert box.get_info().network["egress_proxy"] == {"address": "proxy.test:1080", "username": LOGIN[0]}
    assert _files_with(daemon.home, LOGIN[1]) == []

    over_tls = {**proxy, "address": f"{OTHER}:1443", "tls": {"server_name": "proxy.test"}}
    over_tls["tls"]["ca_cert"] = site.authority_path.read_text()
    box.update_network({"egress_proxy": over_tls, "rules": RULES})
    asked.clear()
    assert _curl(box, "https://site.test/private http://site.test") == "got 0\n200got 0\n200"
    assert _curl(box, f"http://{PRIVATE} http://{HOST}") == "000000"
    assert asked == [("site.test", 443), (PUBLIC, 80)]

    # A proxy that fails is never bypassed, not even by a connection that is older than it.
    box.update_network({})
    script = (
        "exec 3<>/dev/tcp/site.test/80; touch open; read; printf 'GET / HTTP/1.0\\n\\n' >&3; cat <&3; true"
    )
    older = box.commands.run(script, background=True, stdin=True, timeout=0)
    eventually(lambda: box.files.exists("open"))
    for broken, cause in [
        ({**proxy, "password": "wrong"}, "refused its username and password"),
        ({**over_tls, "tls": True}, "is not trusted"),
        ({"address": "proxy.test:1081"}, "cannot be reached"),
    ]:
        box.update_network({"egress_proxy": broken})
        assert _sent(site, box, "http://site.test") == []
        assert cause in _messages(daemon, box)
    box.commands.send_stdin(older.pid, "\n")
    assert (older.wait().stdout, site.seen) == ("", [])
    box.pause()
    assert _sent(site, box.connect(), "http://site.test") == []


@pytest.mark.long
def test_a_policy_that_is_sent_back_keeps_what_is_hidden(daemon, site):
    hidden = Secret.fill(Secret.create("hidden", "unguessed", randomized_placeholder=True))
    tls = {"server_name": "proxy.test", "ca_cert": site.authority_path.read_text()}
    proxy = {"address": f"{OTHER}:1443", "username": LOGIN[0], "password": LOGIN[1], "tls": tls}
    box = Sandbox.create(network={"egress_proxy": proxy, "rules": {"site.test": _adding(Key=hidden)}})
    route = f"/sandboxes/{box.sandbox_id}"
    shown = daemon.api.get(route).json()["network"]
    daemon.api.put(f"{route}/network", json=shown).raise_for_status()
    box.update_network({key: box.get_info().network[key] for key in ("rules", "egress_proxy")})
    daemon.api.patch(f"{route}/network", json={"denyOut": ["other.test"]}).raise_for_status()
    moved = {**shown, "egressProxy": {**shown["egressProxy"], "address": f"{PUBLIC}:1443"}}
    assert daemon.api.put(f"{route}/network", json=moved).status_code == 400
    assert daemon.api.get(route).json()["network"] == {**shown, "denyOut": ["other.test"]}
    assert _sent(site, box, f"-H 'Key: {hidden}' https://site.test", "key") == ["unguessed"]
    assert site.proxy.asked == [("site.test", 443)]

    box.update_network({"egress_proxy": {**proxy, "password": "wrong"}})
    assert _sent(site, box, "http://site.test") == []
    assert "Egress failed" in _messages(daemon, box)


@pytest.mark.long
def test_a_kill_does_not_wait_out_a_stalled_change_of_rules(daemon, site):
    box = Sandbox.create()
    route, [vmm] = f"/sandboxes/{box.sandbox_id}", daemon.vmm_pids()
    os.kill(vmm, signal.SIGSTOP)
    with ThreadPoolExecutor() as pool:
        pool.submit(daemon.api.put, f"{route}/network", json={"rules": RULES})
        eventually(lambda: "rules" in daemon.api.get(route).json()["network"])
        assert daemon.api.delete(route).status_code == 204
    assert "before it had to be stopped" in _messages(daemon, box)


def test_the_secrets_api_and_its_commands(daemon, aenv):
    placeholder = aenv("secret", "create", "First", "--metadata", "for=git", input="value\n")
    assert placeholder == "${e2b.secrets.first}\n"
    others = [Secret.create(name, "value") for name in ("second", "third")]
    pages, listed = Secret.list(limit=2), []
    while pages.has_next:
        listed.append(len(pages.next_items()))
    assert listed == [2, 1]
    assert aenv("secret", "update", "FIRST", input="new") == "Secret first is at version 2\n"
    assert Secret.get_info("first").metadata == {"for": "git"}
    assert Secret.update(others[0].secret_id, "new", {"a": "b"}).metadata == {"a": "b"}
    assert Secret.get_info("second", include_placeholder=False).placeholder is None
    assert "exists already" in aenv.fails("secret", "create", "first", input="again")
    aenv("secret", "delete", others[1].secret_id)
    assert aenv("secret", "list", "-q").split() == ["first", "second"]
    again = {"json": {"name": "third", "value": "value"}, "headers": {"Idempotency-Key": "once"}}
    assert [daemon.api.post("/secrets", **again).status_code for _ in range(2)] == [201, 201]
    assert not Secret.exists(others[1].secret_id)
    assert not Secret.destroy(others[1].secret_id)


def test_bad_input_is_refused_and_never_quoted(daemon):
    marker = "271828182845"
    Secret.create("hidden", "value", randomized_placeholder=True)

    def rule(**headers):
        return {"rules": {"a.test": _adding(**headers)}}

    bad_secrets = [
        ({"name": "a", "value": f"{marker}\n"}, "value must not hold a line break"),
        ({"name": "a", "value": int(marker)}, "value must be a string"),
        ({"name": "a", "value": marker * 2000}, "value is past the limit"),
        ({"name": "a", "value": ""}, "value must not be empty"),
        ({"name": "../a", "value": marker}, "name must be 1 to 128"),
        ({"name": "SEC_a", "value": marker}, "must not start with sec_"),
        ({"name": "a", "value": marker, "randomized_placeholder": True}, "did you mean"),
        ({"name": "a", "value": marker, "metadata": {"a": "b" * 1025}}, "is past the limit"),
        (marker, "must be an object"),
    ]
    bad_networks = [
        (rule(A="${e2b.secrets.missing}"), "secret missing, which does not exist"),
        (rule(A="${e2b.secrets.hidden}"), "has another placeholder"),
        (rule(A=f"${{e2b.secrets.v2.{marker}}}"), "a randomized placeholder"),
        (rule(A="${e2b.identity.tokens.aws}"), "no identity tokens"),
        (rule(A=f"{marker}\r\nB: c"), "must not hold a line break"),
        (rule(Host="b.test"), "must not set Host"),
        (rule(**{f"A: {marker}": ""}), "not a header's name"),
        ({"rules": {"a.test": {"headers": marker}}}, "must be a list"),
        ({"rules": {"a.test": [{"headers": {"A": marker}}]}}, "unsupported key 'headers'"),
        ({"rules": {"a.test": [], "A.test:443": []}}, "has a.test twice"),
        *(({"rules": {key: []}}, "a key is a domain") for key in ("*", PUBLIC, "https://a.test", "a.test:0")),
        ({"egressProxy": {"address": f"socks5://a:{marker}@a.test:1"}}, "must be HOST:PORT"),
        ({"egressProxy": {"address": "a.test:1", "password": marker}}, "no username"),
        ({"egressProxy": {"address": "a.test:1", "tls": {"enabled": True, "caCert": "é"}}}, "must be PEM"),
        ({"egressProxy": {"address": "private.test:1080"}}, "the node closes"),
        ({"egressProxy": {"address": f"{HOST}:1080"}}, "the node closes"),
        ({"egressProxy": {"address": "a.test:1080"}, "denyOut": [PUBLIC]}, "denyOut names the egress proxy"),
    ]
    cases = [("/secrets", *case) for case in bad_secrets]
    for path, body, cause in cases + [("/v2/sandboxes", {"network": a}, b) for a, b in bad_networks]:
        reply = daemon.api.post(path, json=body)
        assert (reply.status_code, cause in reply.json()["message"]) == (400, True), reply.text
        assert marker not in reply.text
    assert marker not in daemon.log_path.read_text()
    assert [secret["name"] for secret in daemon.api.get("/secrets").json()] == ["hidden"]


@pytest.mark.long
def test_pip_npm_and_python_need_no_set_up(daemon, site, tmp_path):
    box = Sandbox.create(network={"rules": RULES}, timeout=600)
    assert "1.2.3" in sh(box, "pip index versions -i https://site.test/private/simple thing")
    for fetch in (
        "from urllib.request import urlopen; print(urlopen(URL).status)",
        "from pip._vendor import requests; print(requests.get(URL).status_code)",
    ):
        assert sh(box, f"""python3 -c 'URL = "https://site.test/private"; {fetch}'""") == "200"
    subprocess.run(["tar", "-cf", tmp_path / "node.tar", "-C", CLIENTS / "node", "bin", "lib"], check=True)
    with (tmp_path / "node.tar").open("rb") as archive:
        daemon.envd(box).post("/archive?path=/tmp", content=archive, timeout=200).raise_for_status()
    npm = "PATH=/tmp/bin:$PATH npm --no-update-notifier --registry https://site.test/private/npm"
    assert sh(box, f"{npm} view thing version") == "1.2.3"


@pytest.mark.long
def test_the_trust_is_in_no_diff(daemon, site):
    box = Sandbox.create(network={"rules": RULES}, timeout=600)
    assert sh(box, "curl -s https://site.test/private | tee reply") == "got 0"
    changes = daemon.api.get(f"/sandboxes/{box.sandbox_id}/diff", timeout=200).json()["changes"]
    assert [change["path"] for change in changes] == ["/home/user/reply"]


@pytest.mark.long
def test_an_image_with_no_bundle_or_its_own(daemon, site):
    image = daemon.api.post("/images", content=saved_image(busybox())).json()["image"]
    body = {"image": image, "network": {"rules": RULES}, "envVars": {"PIP_CERT": "/own.pem"}, **SMALL}
    box = Sandbox.connect(daemon.api.post("/sandboxes-cold", json=body).json()["sandboxID"])
    box.files.write("/own.pem", "its own authority", user="root")
    box.pause()
    bundle = sh(box.connect(), "cat $PIP_CERT")
    assert bundle.count("BEGIN CERTIFICATE") > 50
    assert bundle.endswith("its own authority")


@pytest.mark.long
def test_rules_outlive_the_daemon_and_a_wrong_key_is_refused(daemon, site):
    box, url = Sandbox.create(network={"rules": RULES}, timeout=600), "https://site.test"
    assert daemon.run_restart().returncode == 0
    Secret.update("token", "second")
    eventually(lambda: _sent(site, box, url) == ["Bearer second"])

    daemon.environment["AENV_SECRETS_KEY"] = "another-key-" + "0" * 32
    daemon.restart()
    refused = daemon.api.post("/secrets", json={"name": "a", "value": "b"})
    assert "encrypted with another key" in refused.json()["message"]
    assert daemon.take_errors()
    del daemon.environment["AENV_SECRETS_KEY"]
    daemon.restart()
    assert _sent(site, box.connect(), url) == ["Bearer second"]
