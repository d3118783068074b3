"""The reverse proxy, over plain HTTP/1.1 and over TLS with HTTP/2."""

import itertools
import socket
import ssl
import subprocess
import sys
import threading
from contextlib import ExitStack, suppress
from pathlib import Path

import h2.connection
import httpx
import pytest
import trio
from e2b import Sandbox
from trio_websocket import ConnectionRejected, open_websocket

from tests.e2e.conftest import check_for_leaks, own_daemon
from tests.support.daemon import KEY, TIMEOUT, eventually, free_port, replacing_file
from tests.support.guest import guest_server
from tests.support.guest.actions import sh

DOMAIN = "sandboxes.test"
MIB = 1 << 20


@pytest.fixture(scope="module")
def serving(shared_daemon, tmp_path_factory):
    """A daemon with TLS, and a snapshot named "servers" whose guest runs the test's web servers."""
    port = free_port()
    settings = {"tls.addr": f"127.0.0.1:{port}", "sandbox_proxy.domains": [DOMAIN]}
    with (
        own_daemon(shared_daemon, tmp_path_factory, settings) as daemon,
        pytest.MonkeyPatch.context() as patch,
    ):
        daemon.use_in_sdk(patch)
        daemon.tls_port, box = port, Sandbox.create()
        box.files.write("server.py", Path(guest_server.__file__).read_text())
        box.files.write("server.pem", (daemon.home / "secrets/server.pem").read_text())
        next(iter(box.commands.run("python3 server.py server.pem", background=True, timeout=0)))
        box.create_snapshot("servers")
        box.kill()
        yield daemon


@pytest.fixture
def daemon(serving, monkeypatch):
    serving.use_in_sdk(monkeypatch)
    yield serving
    check_for_leaks(serving, keep_snapshots=True)


@pytest.fixture
def box(daemon):
    return Sandbox.create("servers", timeout=3600)


@pytest.fixture(params=["HTTP/1.1", "HTTP/2"])
def client(request, daemon):
    """Makes clients for a sandbox's port: by header on the plain listener, or by host name over TLS."""
    with ExitStack() as clients:

        def make(sandbox, port=8001):
            if request.param == "HTTP/1.1":
                headers = {"E2b-Sandbox-Id": sandbox.sandbox_id, "E2b-Sandbox-Port": str(port)}
                return clients.enter_context(
                    httpx.Client(base_url=daemon.url, headers=headers, timeout=TIMEOUT)
                )
            trust = ssl.create_default_context(cafile=daemon.home / "ca.pem")
            place = {
                "base_url": f"https://127.0.0.1:{daemon.tls_port}",
                "headers": {"Host": sandbox.get_host(port)},
            }
            return clients.enter_context(httpx.Client(**place, http2=True, verify=trust, timeout=TIMEOUT))

        make.version = request.param
        yield make


def test_requests_arrive_as_they_were_sent(box, client):
    for port in (8001, 8002, 8003):
        reply = client(box, port).get("/health/a%2Fb?x=1&y=%20", headers={"X-Mine": "kept", "X-API-Key": KEY})
        assert reply.http_version == client.version
        assert reply.json()["line"] == "GET /health/a%2Fb?x=1&y=%20 HTTP/1.1"
    assert reply.headers.get_list("set-cookie") == ["a=1", "b=2"]
    assert reply.json()["headers"]["X-Mine"] == "kept"
    assert KEY not in reply.text and "e2b-sandbox" not in reply.text.lower()
    web = client(box)
    assert web.post("/", content=bytes(3 * MIB)).json()["size"] == 3 * MIB
    assert web.post("/", content=iter([b"ab", b"c"])).json()["size"] == 3
    assert (web.head("/").status_code, web.get("/nonsense").status_code) == (200, 502)
    assert "port is not open" in client(box, 9).get("/").json()["message"]


def test_the_proxy_prefix_and_bad_routes(daemon, box):
    headers = {"X-Agentenv-Sandbox-Id": box.sandbox_id, "X-Agentenv-Target-Port": "8001"}
    assert (
        daemon.api.get("/proxy/v2/sandboxes", headers=headers).json()["line"].startswith("GET /v2/sandboxes ")
    )
    assert daemon.api.get("/proxy", headers=headers).json()["line"].startswith("GET / ")
    assert "needs the headers" in daemon.api.get("/proxy/x").json()["message"]
    assert daemon.api.get("/x", headers=headers | {"X-Agentenv-Target-Port": "65536"}).status_code == 400
    assert (
        "was not found" in daemon.api.get("/x", headers={"Host": f"80-{'a' * 20}.{DOMAIN}"}).json()["message"]
    )


def test_a_client_that_asks_for_a_close_can_read_to_the_end(daemon, box):
    route = f"E2b-Sandbox-Id: {box.sandbox_id}\r\nE2b-Sandbox-Port: 8001"
    with socket.create_connection(("127.0.0.1", daemon.port), TIMEOUT) as connection:
        connection.sendall(f"GET / HTTP/1.1\r\nHost: box\r\n{route}\r\nConnection: close\r\n\r\n".encode())
        reply = connection.makefile("rb").read()
    assert reply.startswith(b"HTTP/1.1 200") and b"\r\nconnection: close\r\n" in reply


def test_events_come_at_once_and_a_pause_cuts_them(box, client):
    web = client(box)
    with web.stream("GET", "/events") as reply:
        pieces = reply.iter_raw()
        assert next(pieces) == b"data: 1\n\n"
        box.pause()
        with pytest.raises(httpx.TransportError):
            next(pieces)
    assert "was not found" in web.get("/").json()["message"]
    [child] = box.connect().fork()
    assert [each.get("/").status_code for each in (web, client(child))] == [200, 200]


def test_tokens_masks_https_and_waking(daemon, client):
    network = {
        "allow_public_traffic": False,
        "mask_request_host": "inner.test:${PORT}",
        "https_ports": [8443],
        "expose_localhost_ports": False,
    }
    box = Sandbox.create("servers", network=network, lifecycle={"on_timeout": "pause", "auto_resume": True})
    token = {"E2b-Traffic-Access-Token": box.traffic_access_token}
    box.pause()
    assert client(box, 8443).get("/", headers={"E2b-Traffic-Access-Token": "wrong"}).status_code == 403
    assert not box.is_running()
    seen = client(box, 8443).get("/", headers=token).json()["headers"]
    assert seen["Host"] == "inner.test:8443"
    assert box.traffic_access_token not in str(seen)
    assert [client(box, port).get("/", headers=token).status_code for port in (8001, 8003)] == [502, 200]
    box.pause()
    assert box.files.exists("server.py")
    [child] = box.fork()
    assert client(child, 8003).get("/", headers=token).status_code == 403


def test_a_woken_sandbox_gets_a_moment_to_open_its_port(daemon):
    box = Sandbox.create("servers", lifecycle={"on_timeout": "pause", "auto_resume": True})
    listen = "$s = IO::Socket::INET->new(LocalPort => 8004, Listen => 1)->accept; <$s>"
    answer = 'print $s "HTTP/1.0 204 OK\\r\\n\\r\\n"; sleep 9'
    box.commands.run(f"sleep 2; perl -MIO::Socket::INET -e '{listen}; {answer}'", background=True)
    box.pause()
    assert httpx.get(daemon.url, headers={"Host": box.get_host(8004)}, timeout=TIMEOUT).status_code == 204


async def test_websockets(daemon, box):
    def opened(port):
        headers = [(b"E2b-Sandbox-Id", box.sandbox_id.encode()), (b"E2b-Sandbox-Port", port)]
        options = {"subprotocols": ["chat"], "extra_headers": headers, "max_message_size": 8 * MIB}
        return open_websocket("127.0.0.1", daemon.port, "/socket", use_ssl=False, **options)

    async with opened(b"8001") as websocket:
        assert websocket.subprotocol == "chat"
        for message in ("héllo", b"", bytes(range(256)) * 8192):
            await websocket.send_message(message)
            assert await websocket.get_message() == message
        await websocket.aclose(4321, "done")
    await trio.to_thread.run_sync(eventually, lambda: sh(box, "cat /tmp/closed || true"))
    assert box.files.read("/tmp/closed") == "4321"
    with pytest.raises(ConnectionRejected) as refusal:
        async with opened(b"9"):
            pass
    assert refusal.value.status_code == 502


def _until_steady(measure):
    """Wait until `measure()` has returned the same value 30 times in a row."""
    readings = []
    eventually(lambda: readings.append(measure()) or (len(readings) > 30 and len(set(readings[-30:])) == 1))


def test_stalled_transfers_take_little_memory_and_hold_up_nobody(daemon, box, client):
    before, sent, stop = daemon.memory_bytes("VmRSS"), itertools.count(), threading.Event()
    progress = [0]

    def endless():
        while not stop.is_set():
            progress[0] = next(sent)
            yield bytes(MIB)

    def upload():
        with suppress(httpx.TransportError):
            client(box).post("/deaf", content=endless())

    with client(box).stream("GET", "/endless") as unread:
        (uploading := threading.Thread(target=upload)).start()
        _until_steady(lambda: (progress[0], daemon.memory_bytes("VmRSS")))
        assert daemon.memory_bytes("VmRSS") - before < 64 * MIB
        assert client(box).get("/").status_code == unread.status_code == 200
        stop.set()
        box.kill()
        uploading.join()


def test_one_http2_connection_outlives_stalled_and_cancelled_streams(daemon, box):
    context = ssl.create_default_context(cafile=daemon.home / "ca.pem")
    context.set_alpn_protocols(["h2"])
    http, host = h2.connection.H2Connection(), box.get_host(8001)
    plain = socket.create_connection(("127.0.0.1", daemon.tls_port), TIMEOUT)

    def ask(path, method="GET", authority=host):
        id = http.get_next_available_stream_id()
        headers = {":method": method, ":scheme": "https", ":authority": authority, ":path": path}
        http.send_headers(id, list(headers.items()), end_stream=method == "GET")
        return id

    def status_of(id):
        while True:
            connection.sendall(http.data_to_send())
            for event in http.receive_data(connection.recv(1 << 16)):
                if isinstance(event, h2.events.ResponseReceived) and event.stream_id == id:
                    return dict(event.headers)[b":status"]

    with context.wrap_socket(plain, server_hostname=host.partition(":")[0]) as connection:
        http.initiate_connection()
        http.increment_flow_control_window(100 * MIB)
        before, deaf = daemon.memory_bytes("VmRSS"), ask("/deaf", "POST")
        assert status_of(ask("/endless")) == b"200"
        for _ in range(40):
            while size := min(http.local_flow_control_window(deaf), 16384):
                http.send_data(deaf, bytes(size))
            http.reset_stream(ask("/deaf"))
            assert status_of(ask("/health", authority=DOMAIN)) == b"204"
        assert daemon.memory_bytes("VmRSS") - before < 64 * MIB


def test_with_wildcard_dns_a_client_needs_only_the_address_the_key_and_the_domain(daemon, box, tmp_path):
    script = f"""
import httpx, os
from e2b import Sandbox, Volume
box = Sandbox.connect({box.sandbox_id!r})
box.files.write("large", os.urandom(5 << 20))
assert httpx.get(box.download_url("large")).content == box.files.read("large", format="bytes")
print(box.commands.run("wc -c < large").stdout, httpx.get("https://" + box.get_host(8001)).status_code)
volume = Volume.create("over-tls")
print(volume.write_file("/a", "text").size, Volume.destroy(volume.volume_id))
"""
    names = ["api", *(f"{port}-{box.sandbox_id}" for port in (49983, 8001))]
    (tmp_path / "hosts").write_text("".join(f"127.0.0.1 {name}.{DOMAIN}\n" for name in names))
    variables = {
        "E2B_DOMAIN": f"{DOMAIN}:{daemon.tls_port}",
        "E2B_API_KEY": KEY,
        "SSL_CERT_FILE": daemon.home / "ca.pem",
    }
    command = replacing_file("/etc/hosts", tmp_path / "hosts", sys.executable, "-c", script)
    result = subprocess.run(command, env=variables, capture_output=True, text=True)
    assert result.stdout.split() == [str(5 << 20), "200", "4", "True"], result.stderr


def test_an_operators_certificate_is_followed_when_it_is_renewed(new_daemon, tmp_path):
    def issue(name):
        command = f"openssl req -x509 -newkey rsa:2048 -nodes -subj /CN={name} -keyout key.pem -out cert.pem"
        subprocess.run(command.split(), cwd=tmp_path, check=True, capture_output=True)
        return (tmp_path / "cert.pem").read_text()

    first, address = issue("first"), ("127.0.0.1", free_port())
    paths = {"tls.certificate_path": str(tmp_path / "cert.pem"), "tls.key_path": str(tmp_path / "key.pem")}
    new_daemon({"tls.addr": "{}:{}".format(*address), **paths})
    assert ssl.get_server_certificate(address) == first
    (tmp_path / "cert.pem").write_text("half written")
    assert ssl.get_server_certificate(address) == first
    assert issue("second") == ssl.get_server_certificate(address)
