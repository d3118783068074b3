"""What a node remembers, and tells webhooks. Every address here is in a namespace that the tests made."""

import os
import signal
import subprocess

import pytest
from e2b import Sandbox
from e2b.api.client.models import SandboxRecord

from aenvd.client import Client
from tests.e2e.conftest import own_daemon
from tests.support.daemon import KEY, NO_SPARE_SANDBOXES, SMALL_GUESTS, eventually
from tests.support.faults.power import own_mounts
from tests.support.guest.actions import sh
from tests.support.servers.internet import OTHER, PRIVATE, PUBLIC, empty_internet, resolver
from tests.support.servers.receiver import ALL_EVENTS, SECRET, add_webhook, receiving
from tests.support.servers.sites import Site
from tests.support.terminal import Aenv


@pytest.fixture(scope="module")
def new_socket():
    with empty_internet() as make:
        yield make


@pytest.fixture(scope="module")
def receiver(new_socket):
    with receiving(new_socket()) as receiver:
        yield receiver


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    return Site(tmp_path_factory.mktemp("site"))


@pytest.fixture(scope="module")
def node(shared_daemon, tmp_path_factory, receiver, site):
    with resolver() as address:
        settings = {**SMALL_GUESTS, "network.dns_servers": [address], **NO_SPARE_SANDBOXES}
        trust = {"SSL_CERT_FILE": str(site.authority_path)}
        with own_daemon(shared_daemon, tmp_path_factory, settings, trust) as daemon:
            yield daemon


@pytest.fixture
def daemon(node, monkeypatch):
    node.use_in_sdk(monkeypatch)
    yield node
    for webhook in node.api.get("/events/webhooks").json():
        node.api.delete(f"/events/webhooks/{webhook['id']}")


def _get(daemon, path, **query):
    return daemon.api.get(path, params=query).raise_for_status().json()


def _names(events):
    return [event["type"].rpartition(".")[2] for event in events]


def _attempts(daemon, webhook, **query):
    return [
        each for group in _get(daemon, f"{webhook}/deliveries", **query)["data"] for each in group["attempts"]
    ]


def _kill_daemon(daemon):
    os.kill(pid := daemon.pid, signal.SIGKILL)
    eventually(lambda: daemon.daemon_pids() not in ([], [pid]))
    daemon.start()
    assert all("the last daemon failed" in line for line in daemon.take_errors())


@pytest.mark.slow
def test_a_sandboxs_history_and_its_deliveries_outlast_it_and_a_killed_daemon(daemon, receiver, tmp_path):
    receiver.replies["/all"] = 500, {}
    webhook = add_webhook(daemon, f"http://hooks.test:{receiver.port}/all")
    box = Sandbox.create(metadata={"run": "7"})
    id, route = box.sandbox_id, f"/sandboxes/{box.sandbox_id}"
    sh(box, "echo on the console > /dev/console", user="root")
    assert box.get_metrics()
    box.set_timeout(900)
    daemon.api.post(f"{route}/checkpoints").raise_for_status()
    box.pause()
    box.connect()
    sh(box, "true before the crash")
    eventually(lambda: len({each["eventId"] for each in _attempts(daemon, webhook)}) == 5)
    Sandbox.create().kill()  # the daemon dies before it has written these two events to its history
    _kill_daemon(daemon)
    receiver.replies.clear()
    box.kill()

    life = ["created", "updated", "checkpointed", "paused", "resumed", "killed"]
    events = _get(daemon, f"/events{route}", orderAsc="true")
    assert _names(events) == life
    assert [each["eventData"]["sandbox_metadata"] for each in events] == [{"run": "7"}] * 6
    assert (events[3]["eventData"]["cause"], events[5]["eventData"]["kill_reason"]) == ("paused", "request")
    assert [each["eventData"].get("key_id") for each in events[3:]] == ["admin", None, "admin"]
    executions = [each["sandboxExecutionId"] for each in events]
    assert executions == [executions[0]] * 4 + [executions[4]] * 2 != [executions[0]] * 6
    assert _names(_get(daemon, "/events/sandboxes", limit=2, offset=1)) == ["killed", "created"]
    assert _get(daemon, f"/events{route}", types=ALL_EVENTS[1:3]) == [events[4], events[3]]
    assert _get(daemon, f"/events{route}", end=events[1]["timestamp"]) == events[:1]

    eventually(lambda: len(receiver.taken("/all")) == 8, 180)
    delivered = [each for each in receiver.taken("/all") if each["sandbox_id"] == id]
    assert [each["id"] for each in delivered] == [each["id"] for each in events]
    eventually(lambda: len(_attempts(daemon, webhook, deliveryStatus="success")) >= 8)
    first = _get(daemon, f"{webhook}/deliveries", limit=1, orderAsc="true")
    assert first["data"][0]["attempts"][0]["responseHttpStatusCode"] == 500
    rest = _get(daemon, f"{webhook}/deliveries", orderAsc="true", cursor=first["nextCursor"])
    assert (len(rest["data"]), rest["nextCursor"]) == (7, None)
    assert 5 <= (sums := _get(daemon, f"{webhook}/stats"))["failed"] <= sums["total"] - 8

    sh(stopped := Sandbox.create(), "echo before the stop > /dev/console", user="root")
    daemon.restart()
    assert "before the stop" in daemon.api.get(f"/sandboxes/{stopped.sandbox_id}/serial").text
    with Client(daemon.url, KEY) as client:
        record = client.record(id)
    assert SandboxRecord.from_dict(record).stopped_at
    assert (record["state"], [each["cause"] for each in record["stops"]]) == ("gone", ["killed", "paused"])
    assert _get(daemon, f"/events{route}", orderAsc="true") == events
    assert _get(daemon, f"{route}/metrics")
    assert "on the console" in daemon.api.get(f"{route}/serial").text
    assert daemon.api.get(f"/v2{route}/logs").text.count("before the crash") == 1
    aenv = Aenv(tmp_path, daemon.url)
    assert aenv.json("events", id) == events[::-1]
    shown = aenv("record", id, "--output", "table")
    assert "killed" in shown and "Last started" in shown
    assert "Sandbox created" in aenv("logs", id, "--follow")
    stored = [*daemon.repository.glob("webhooks/*"), *daemon.records.parent.glob("*.db*"), daemon.log_path]
    assert [path for path in stored if SECRET.encode() in path.read_bytes()] == []


def test_a_webhook_is_bound_by_the_nodes_egress_rules(daemon, receiver):
    private, created = f"http://{PRIVATE}:{receiver.port}/private", ALL_EVENTS[:1]
    receiver.replies["/moved"] = 307, {"Location": private}
    by_name = add_webhook(daemon, f"http://private.test:{receiver.port}/private", created)
    redirected = add_webhook(daemon, f"http://{PUBLIC}:{receiver.port}/moved", created)
    not_tls = add_webhook(daemon, f"https://hooks.test:{receiver.port}/private", created)
    disabled = add_webhook(daemon, f"http://{PUBLIC}:{receiver.port}/private", created)
    assert not daemon.api.patch(disabled, json={"enabled": False}).json()["enabled"]
    for fault in (
        {"url": private},
        {"url": daemon.url},
        {"url": "ftp://hooks.test"},
        {"url": "http://user:password@hooks.test"},
        {"events": ["sandbox.lifecycle.create"]},
        {"signatureSecret": ""},
    ):
        assert daemon.api.patch(redirected, json=fault).status_code == 400, fault
    Sandbox.create().kill()
    for webhook, error in (
        (by_name, "request_error"),
        (redirected, "http_error"),
        (not_tls, "transport_error"),
    ):
        attempts = eventually(lambda webhook=webhook: _attempts(daemon, webhook))
        assert {(each["errorClass"], each["eventType"]) for each in attempts} == {(error, created[0])}
    assert [path for path, *_ in receiver.requests if path == "/private"] == []
    assert _attempts(daemon, disabled) == []


def test_an_https_webhook_is_called_only_by_a_name_in_its_certificate(daemon, site, new_socket):
    with receiving(site.tls.wrap_socket(new_socket(), server_side=True)) as secure:
        add_webhook(daemon, f"https://site.test:{secure.port}/named", ALL_EVENTS[:1])
        misnamed = add_webhook(daemon, f"https://hooks.test:{secure.port}/misnamed", ALL_EVENTS[:1])
        (box := Sandbox.create()).kill()
        [event] = eventually(lambda: secure.taken("/named"))
        attempts = eventually(lambda: _attempts(daemon, misnamed))
    assert (event["sandbox_id"], attempts[0]["errorClass"]) == (box.sandbox_id, "transport_error")
    assert {path for path, *_ in secure.requests} == {"/named"}


def test_egress_decisions_are_recorded_and_a_flood_of_them_is_bounded(daemon, receiver):
    box, port = Sandbox.create(network={"deny_out": [OTHER]}), receiver.port

    def connect(*hosts):
        sh(box, "; ".join(f"timeout 5 bash -c ': </dev/tcp/{host}/{port}'" for host in hosts) + "; true")

    def decisions():
        found = _get(daemon, f"/unstable/sandboxes/{box.sandbox_id}/record")["egress"]
        return [(each["protocol"], each.get("host") or each["address"], each.get("by")) for each in found]

    connect(PUBLIC, PUBLIC, OTHER, PRIVATE)
    expected = [("tcp", PUBLIC, None), ("tcp", OTHER, "policy"), ("tcp", PRIVATE, "node")]
    eventually(lambda: decisions() == expected)
    daemon.api.put(f"/sandboxes/{box.sandbox_id}/network", json={"denyOut": ["bad.test"]}).raise_for_status()
    connect("bad.test")
    for host in ("bad.test", "good.test"):
        sh(box, f"curl -s -m 5 -H 'Host: {host}' http://{PUBLIC}:{port} || true")
    expected += [("dns", "bad.test", "policy"), ("tcp", "bad.test", "policy"), ("tcp", "good.test", None)]
    eventually(lambda: decisions() == expected)

    sh(
        box,
        f"for port in $(seq 1000); do echo > /dev/udp/{PUBLIC}/$port; done; getent hosts x.bad.test; true",
    )
    eventually(lambda: len(decisions()) > 50)
    box.kill()
    assert decisions()[: len(expected)] == expected
    assert len(decisions()) < 500


def test_administrative_acts_are_logged_with_their_key_and_without_secrets(daemon, tmp_path):
    aenv = Aenv(tmp_path, daemon.url)
    volume = daemon.api.post("/volumes", json={"name": "audited"}).json()
    webhook = aenv("webhook", "create", "mine", "http://hooks.test", "--secret", SECRET).strip()
    assert [each["id"] for each in aenv.json("webhook", "list")] == [webhook]
    assert aenv.json("webhook", "deliveries", webhook[:8]) == []
    daemon.api.delete("/sandboxes/none")
    daemon.api.delete(f"/volumes/{volume['volumeID']}")
    daemon.api.delete("/templates/none")
    acts = aenv.json("audit", "--count", "4")
    assert [(each["keyID"], each["method"], each["path"], each["status"]) for each in acts] == [
        ("admin", "DELETE", "/templates/none", 404),
        ("admin", "DELETE", f"/volumes/{volume['volumeID']}", 204),
        ("admin", "POST", "/events/webhooks", 201),
        ("admin", "POST", "/volumes", 201),
    ]
    assert acts[3]["details"] == {"volumeID": volume["volumeID"], "name": "audited"}
    assert SECRET not in str(acts)


@pytest.mark.long
def test_a_full_disk_under_the_history_fails_no_operation(new_daemon, tmp_path):
    own_mounts()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=1m", "small", tmp_path], check=True)
    try:
        (daemon := new_daemon(SMALL_GUESTS)).stop()
        (history := daemon.records.with_name("history.db")).unlink()
        history.symlink_to(tmp_path / "history.db")
        daemon.forget_idle()
        daemon.start()
        subprocess.run(["dd", "if=/dev/zero", f"of={tmp_path}/filler"], capture_output=True, check=False)
        box = Sandbox.create()
        box.pause()
        box.connect()
        box.kill()
        assert daemon.api.post("/volumes", json={"name": "still"}).is_success
        life = ["killed", "resumed", "paused", "created"]
        assert "cannot write the history" in daemon.log_path.read_text()
        assert _names(_get(daemon, "/events/sandboxes")) == life
        daemon.stop()
        (tmp_path / "filler").unlink()
        assert _names(_get(daemon.start(), "/events/sandboxes")) == life
        daemon.remove_everything()
        daemon.stop()
        assert daemon.take_errors() == []
    finally:
        subprocess.run(["umount", "--lazy", tmp_path], check=True)
