"""Metrics, logs, signed URLs, retention, idempotency, capacity, and the operator's hooks."""

import json
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from e2b import RateLimitException, Sandbox
from prometheus_client.parser import text_string_to_metric_families

from aenvd.client import Branches
from aenvd.client.errors import PlatformError, error_for
from tests.support.daemon import eventually
from tests.support.guest.actions import sh
from tests.support.servers.relay import serving
from tests.support.servers.scripted import ScriptedServer


def test_metrics_follow_the_guest_and_logs_its_events(daemon):
    box = Sandbox.create(timeout=3600, cpu_count=2, memory_mb=1024)
    [first] = box.get_metrics()[:1]
    assert (first.cpu_count, first.mem_total >> 27, first.disk_total >> 30) == (2, 7, 15)
    box.commands.run("head -c 50M /dev/zero > /dev/shm/x; while :; do :; done", background=True)
    eventually(
        lambda: (
            (last := box.get_metrics()[-1]).cpu_used_pct > 25 and last.mem_used > first.mem_used + (40 << 20)
        )
    )
    assert daemon.envd(box).get("/metrics").json()["mem_total"] == first.mem_total
    box.pause()
    assert len(box.get_metrics()) > 1
    assert daemon.api.get(f"/sandboxes/{box.sandbox_id}/metrics?end=5").json() == []
    lines = [
        json.loads(each["line"])
        for each in daemon.api.get(f"/sandboxes/{box.sandbox_id}/logs").json()["logs"]
    ]
    assert [line["message"] for line in lines] == ["Sandbox created", "Process started", "Sandbox stopped"]
    assert "head -c 50M" in lines[1]["command"]


def test_signed_urls(box):
    Sandbox.create()  # with a second sandbox, the node must find the right one by the signature
    assert httpx.post(box.upload_url("a b+c.txt", "root"), files={"file": b"signed"}).status_code == 200
    in_chunks = {"content": iter([b"chun", b"ked"]), "headers": {"Content-Type": "application/octet-stream"}}
    assert httpx.post(box.upload_url("chunked"), **in_chunks).status_code == 200
    assert box.files.read("chunked") == "chunked"
    url = box.download_url("a b+c.txt", "root", 60)
    assert httpx.get(url).text == "signed"
    assert box.files.get_info("/root/a b+c.txt").owner == "root"
    for forged in (
        url.replace("c.txt", "d.txt"),
        url.replace("root", "user"),
        box.upload_url("a b+c.txt", "root"),
    ):
        assert httpx.get(forged).status_code == 401
    expired = httpx.get(box.download_url("a b+c.txt", "root", -60))
    assert expired.json() == {"code": 401, "message": "signature is already expired"}


def test_an_expiry_may_keep_the_disk_alone_and_a_pause_may_be_kept_briefly(daemon):
    box = Sandbox.create(lifecycle={"on_timeout": {"action": "pause", "keep_memory": False}})
    route = f"/sandboxes/{box.sandbox_id}"
    box.files.write("unsynced", "kept")
    box.set_timeout(0)
    assert eventually(lambda: daemon.api.get(route).json().get("pauseMode")) == "filesystem"
    assert box.connect().files.read("unsynced") == "kept"

    box.set_paused_retention(3600)
    box.pause()
    assert daemon.api.get(route).json()["expiresAt"]
    box.set_paused_retention(None)
    assert daemon.api.get(route).json()["expiresAt"] is None
    daemon.api.put(f"{route}/paused-retention", json={"pausedRetentionSeconds": 1})
    eventually(lambda: daemon.stops(box)[0] == "retention")
    for_ever = daemon.api.post("/v2/sandboxes", json={"pausedRetentionSeconds": None}).json()
    assert daemon.api.get(f"/sandboxes/{for_ever['sandboxID']}").json()["pausedRetentionSeconds"] is None


@pytest.mark.slow
def test_idempotency_and_capacity(new_daemon):
    daemon = new_daemon({"orchestrator.max_running_sandboxes": 2})

    def create(key="one", **body):
        return daemon.api.post("/v2/sandboxes", json=body, headers={"Idempotency-Key": key}).json()

    with ThreadPoolExecutor() as pool:
        [id] = {each["sandboxID"] for each in pool.map(create, ["one"] * 4)}
    assert create(timeout=5)["error_code"] == "idempotency_request_mismatch"
    daemon.restart()
    assert create()["sandboxID"] == id

    child, refused = sorted(Sandbox.create().fork(count=2), key=lambda each: isinstance(each, Exception))
    assert "maximum number of concurrent" in str(refused)
    assert create("two")["code"] == 429
    with pytest.raises(RateLimitException, match="maximum number of concurrent"):
        Sandbox.connect(id)
    [node] = daemon.api.get("/nodes").json()
    assert (node["sandboxCount"], node["sandboxPausedCount"], node["createSuccesses"]) == (2, 1, 2)
    families = text_string_to_metric_families(httpx.get(f"{daemon.url}/metrics").text)
    values = {
        (each.name, *each.labels.values()): each.value for family in families for each in family.samples
    }
    assert values["aenvd_sandboxes", "running"] == 2
    assert values["aenvd_request_seconds_count", "POST", "/v2/sandboxes", "429"] == 1

    child.kill()
    assert "sandboxID" in create("two")
    Sandbox.kill(id)
    assert create()["error_code"] == "idempotency_sandbox_gone"


def test_an_extensions_parameters_are_refused_where_there_is_no_extension(daemon):
    refused = daemon.api.post("/v2/sandboxes", json={"customExtensionParams": {"a": 1}})
    assert (refused.status_code, "needs an extension" in refused.text) == (400, True)


@pytest.mark.slow
def test_hooks(new_daemon):
    calls = []

    def extension(request):
        hook, body = request.path.removeprefix("/sandbox-hook/"), json.loads(request.body)
        calls.append((hook, body))
        if path := body.get("networkNamespacePath"):
            body["links"] = subprocess.check_output(["nsenter", f"--net={path}", "ip", "address"], text=True)
        if body.get("customExtensionParams") == {"refuse": True}:
            return 403, {}, b"no such network"
        if body.get("patch") == {"slow": True}:
            time.sleep(3)
        return (
            200,
            {},
            json.dumps(
                {"extraBootArgs": "from.hook=1", "customExtensionParams": {"was": body.get("patch")}}
            ).encode(),
        )

    with serving(ScriptedServer(None, extension)) as service:
        daemon = new_daemon(
            {"custom_extension.url": f"http://{service.host}", "custom_extension.timeout_ms": 2000}
        )
        box = Sandbox.connect(
            daemon.api.post("/v2/sandboxes", json={"customExtensionParams": {"a": 1}}).json()["sandboxID"]
        )
        route = f"/sandboxes/{box.sandbox_id}/custom-extension-params"
        assert daemon.api.patch(route, json={"b": 2}).json() == {"was": {"b": 2}}
        assert "did not answer within 2 s" in daemon.api.patch(route, json={"slow": True}).json()["message"]
        saved = box.create_snapshot().snapshot_id
        box.pause()
        assert "from.hook=1" in sh(box.connect(on_resume="reboot"), "cat /proc/cmdline")
        assert [hook for hook, _ in calls] == [
            "start-resume",
            "patch-params",
            "patch-params",
            "stop",
            "start-fresh",
        ]
        started, stopped, rebooted = calls[0][1], calls[3][1], calls[4][1]
        assert started["sandboxInstanceId"] == stopped["sandboxInstanceId"] != rebooted["sandboxInstanceId"]
        assert "tap0" in started["links"] and started["hostInteractionIp"] in started["links"]
        assert (started["customExtensionParams"], rebooted["customExtensionParams"]) == (
            {"a": 1},
            {"was": {"b": 2}},
        )
        assert daemon.api.get(route.replace(box.sandbox_id, Sandbox.create(saved).sandbox_id)).json() == {
            "was": {"b": 2}
        }

        refused = daemon.api.post("/v2/sandboxes", json={"customExtensionParams": {"refuse": True}})
        assert (refused.status_code, "answered 403: no such network" in refused.text) == (502, True)
        assert isinstance(error_for(refused), PlatformError)
        daemon.remove_everything()


def test_with_no_domain_configured_clients_are_never_left_with_e2bs(daemon, box):
    [child] = box.fork()
    for sandbox in (box, child, Sandbox.connect(box.sandbox_id)):
        assert sandbox.get_host(8000) == f"8000-{sandbox.sandbox_id}.localhost:{daemon.port}"
    assert httpx.get(f"{daemon.url}/health", headers={"Host": box.get_host(49983)}).status_code == 204
    volume = daemon.api.post("/volumes", json={"name": "named"}).json()["volumeID"]
    for headers, domain in [
        ({"Host": "node.example.test:8000"}, "aenvd.invalid"),
        ({"Host": "api.example.test"}, "aenvd.invalid"),
        ({"Host": "api.example.test:8443", "X-Forwarded-Proto": "https"}, "example.test:8443"),
    ]:
        for path in (f"/sandboxes/{box.sandbox_id}", f"/volumes/{volume}"):
            assert daemon.api.get(path, headers=headers).json()["domain"] == domain


def test_a_field_that_would_be_ignored_is_refused(daemon, box):
    reply = daemon.api.post("/sandboxes-cold", json={"image": "debian", "templateID": "base"})
    assert (reply.status_code, "templateID" in reply.text) == (400, True)
    pid = box.commands.run("cat", background=True, stdin=True).pid
    with daemon.envd(box) as envd:
        for process, input in (({"tag": "other"}, {}), ({}, {"pty": "eA=="})):
            asked = {"process": {"pid": pid, **process}, "input": {"stdin": "eA==", **input}}
            assert "not both" in envd.post("/process.Process/SendInput", json=asked).text


def test_a_key_in_the_wrong_case_is_refused(daemon, box):
    reply = daemon.api.post(f"/sandboxes/{box.sandbox_id}/fork", json={"checkpointId": "x"})
    assert (reply.status_code, "did you mean 'checkpointID'" in reply.json()["message"]) == (400, True)
    drive = {"driveID": "data", "source": {"image": "data"}, "read_only": True}
    for route, body, meant in [
        ("/sandboxes", {"autoResume": {"Enabled": True}}, "enabled"),
        ("/sandboxes-cold", {"image": "root", "attachedDrives": [drive]}, "readOnly"),
    ]:
        assert f"did you mean '{meant}'" in daemon.api.post(route, json=body).json()["message"]
    [child] = Branches(box).fork(envs={"A": "b"}, metadata={"by": "test"})
    child = Sandbox.connect(child)
    assert (sh(child, "echo $A"), child.get_info().metadata) == ("b", {"by": "test"})
