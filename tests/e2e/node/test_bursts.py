"""Starts queue. None that is refused, or whose client has gone, leaves a sandbox."""

import json
import os
import socket
from collections import Counter
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from threading import Event

import pytest
from e2b import RateLimitException, Sandbox

from aenvd.host.start_queue import MAX_CONCURRENT_STARTS
from tests.support.daemon import KEY, NO_SPARE_SANDBOXES, SMALL_GUESTS, TIMEOUT, eventually
from tests.support.faults import marks
from tests.support.faults.transitions import states
from tests.support.servers.relay import serving
from tests.support.servers.scripted import ScriptedServer

_NO_SPARES = {**SMALL_GUESTS, **NO_SPARE_SANDBOXES}


class _StartHook:
    """An extension that can keep starts from finishing."""

    def __init__(self):
        self.blocked, self.released = [], Event()
        self.released.set()

    def __call__(self, request):
        if "start" in request.path and not self.released.is_set():
            self.blocked.append(json.loads(request.body)["sandboxId"])
            self.released.wait(TIMEOUT)
        return 200, {}, b"{}"

    @contextmanager
    def blocking(self):
        self.blocked.clear()
        self.released.clear()
        try:
            yield
        finally:
            self.released.set()


@pytest.fixture
def hooked(new_daemon):
    with serving(ScriptedServer(None, hook := _StartHook())) as service:
        extension = {"custom_extension.url": f"http://{service.host}", "custom_extension.timeout_ms": 60_000}
        yield new_daemon({**_NO_SPARES, **extension, "orchestrator.start_queue_timeout_secs": 2}), hook


def test_a_start_that_waits_too_long_is_refused_and_nothing_else_waits(hooked):
    daemon, hook = hooked
    paused, killed = marks.create(daemon), marks.create(daemon)
    with ThreadPoolExecutor(MAX_CONCURRENT_STARTS + 3) as clients:
        with hook.blocking():
            admitted = [clients.submit(marks.create, daemon) for _ in range(MAX_CONCURRENT_STARTS)]
            eventually(lambda: len(hook.blocked) == MAX_CONCURRENT_STARTS)
            create = clients.submit(Sandbox.create)
            marks.ask(daemon, paused, "pause")
            resume = clients.submit(daemon.api.post, f"/sandboxes/{paused}/connect", json={"timeout": 60})
            fork = clients.submit(marks.ask, daemon, paused, "fork")
            marks.kill(daemon, killed)
            assert daemon.api.get("/health").status_code == 204
            wait([create, resume, fork])
        served = [each.result() for each in admitted]
    with pytest.raises(RateLimitException, match="waited 2 s in its queue"):
        create.result()
    refusal = resume.result()
    assert (refusal.status_code, refusal.json()["error_code"]) == (429, "node_busy")
    assert (refusal.headers["Retry-After"], refusal.headers["Should-Retry"]) == ("1", "false")
    assert [child["error"]["error_code"] for child in fork.result()] == ["node_busy"]
    assert states(daemon) == {paused: "paused", **dict.fromkeys(served, "running")}


def _hang_up_during_start(daemon, hook, path, body, key=None):
    """Returns the ID of the sandbox that was starting."""
    content = json.dumps(body)
    head = f"POST {path} HTTP/1.1\r\nHost: aenvd\r\nX-API-Key: {KEY}\r\nContent-Length: {len(content)}\r\n"
    with hook.blocking():
        with socket.create_connection(("127.0.0.1", daemon.port)) as client:
            client.sendall(
                (head + (f"Idempotency-Key: {key}\r\n" if key else "") + "\r\n" + content).encode()
            )
            eventually(lambda: hook.blocked)
        daemon.api.get("/health")  # by its answer, the daemon has seen the hang-up
    return hook.blocked[0]


def test_a_client_that_hangs_up_leaves_no_sandbox_unless_it_can_ask_again(hooked):
    daemon, hook = hooked
    parent, create = marks.create(daemon), {"templateID": "base", "timeout": 3600}
    for path, body in (("/sandboxes", create), (f"/sandboxes/{parent}/fork", {"timeout": 3600})):
        id = _hang_up_during_start(daemon, hook, path, body)
        [stop] = eventually(
            lambda id=id: (reply := daemon.api.get(f"/sandboxes/{id}/stops")).is_success and reply.json()
        )
        assert (stop["cause"], "hung up" in stop["detail"]) == ("killed", True)
        assert states(daemon) == {parent: "running"}
    id = _hang_up_during_start(daemon, hook, "/sandboxes", create, key="again")
    repeat = daemon.api.post("/sandboxes", json=create, headers={"Idempotency-Key": "again"})
    assert repeat.json()["sandboxID"] == id
    assert states(daemon).keys() == {parent, id}


@pytest.mark.long
@pytest.mark.timeout(900)
def test_200_creates_at_once_on_one_core(new_daemon):
    cpus = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(cpus)})
    try:
        daemon = new_daemon(SMALL_GUESTS)
    finally:
        os.sched_setaffinity(0, cpus)

    def create(_):
        try:
            return Sandbox.create(timeout=3600).sandbox_id
        except RateLimitException:
            return None

    with ThreadPoolExecutor(200) as clients:
        outcomes = list(clients.map(create, range(200)))
    print(Counter("served" if id else "refused" for id in outcomes))
    served = set(filter(None, outcomes))
    assert len(served) >= MAX_CONCURRENT_STARTS
    assert {each["sandboxID"] for each in daemon.api.get("/sandboxes").json()} == served
