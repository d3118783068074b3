"""When the client repeats a request, and what it raises. A scripted server gives the rare replies."""

import io
import json
import os
import pickle
import subprocess
import sys
import tarfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import anyio
import pytest

from aenvd.client import (
    ApiError,
    AsyncClient,
    Branches,
    Client,
    ForkError,
    NodeLost,
    PlatformError,
    Unreachable,
)
from tests.support.clients import FORMS, open_client
from tests.support.daemon import free_port
from tests.support.servers.relay import serving
from tests.support.servers.scripted import ScriptedServer

DONE = 204, {}, b""


def _json(body, status=200, headers=None):
    return status, headers or {}, json.dumps(body).encode()


def _refusal(status, code=None, **headers):
    headers = {name.replace("_", "-"): value for name, value in headers.items()}
    return _json({"code": status, "message": "no", "error_code": code}, status, headers)


def _stopped_by(cause):
    return _json([{"cause": cause, "outcome": "paused", "detail": "", "at": "2026-01-01T00:00:00Z"}])


@pytest.fixture
def server(monkeypatch):
    """It gives its `replies` in turn, and the last one ever after. A reply may be a function."""

    def answer(_):
        reply = front.replies.pop(0) if len(front.replies) > 1 else front.replies[0]
        return reply() if callable(reply) else reply

    for name in ("E2B_API_URL", "E2B_API_KEY"):
        monkeypatch.delenv(name, raising=False)
    with serving(ScriptedServer(None, answer)) as front:
        front.url, front.replies = f"http://{front.host}", [DONE]
        front.socket.listen(1024)
        yield front


@pytest.fixture(params=FORMS)
def client(request, server):
    with open_client(request.param, server.url, "key") as client:
        yield client


@pytest.fixture
def impatient(server):
    with Client(server.url, "key", retry_seconds=0.3) as client:
        yield client


def test_a_call_keeps_its_key_through_every_repeat(client, server):
    created = _json({"sandboxID": "new"}, 201)
    in_progress = _refusal(409, "idempotency_in_progress", Should_Retry="true")
    server.replies = [_refusal(429), (502, {}, b"<html>"), _refusal(503), in_progress, created]
    assert [client.create(), client.create()] == ["new", "new"]
    *first, second = [request.headers["Idempotency-Key"] for request in server.seen]
    assert len(first) == 5 and len(set(first)) == 1 and second not in first


@pytest.mark.parametrize(
    "reply, kind",
    [
        (_refusal(429, "node_busy", Should_Retry="false"), PlatformError),
        (_refusal(503, Retry_After="3600"), PlatformError),
        (_refusal(503, Retry_After="Fri, 01 Jan 2100 00:00:00 GMT"), PlatformError),
        (_refusal(500), PlatformError),
        (_refusal(409, "idempotency_outcome_unknown"), PlatformError),
        (_refusal(502, Should_Retry="false"), ApiError),  # a guest can cause this one
        (_refusal(400), ApiError),
        ((200, {}, b"<html>"), ApiError),
    ],
)
def test_what_a_repeat_would_not_mend_is_raised_at_once(server, reply, kind):
    server.replies = [reply]
    with Client(server.url, "key") as client, pytest.raises(ApiError) as failure:
        client.checkpoint("box")
    assert (type(failure.value), failure.value.status, len(server.seen)) == (kind, reply[0], 1)


@pytest.mark.parametrize("status, is_platform_fault", [(429, True), (500, True), (502, False)])
def test_a_fork_that_fails_in_part_says_whose_fault_that_was(impatient, server, status, is_platform_fault):
    outcomes = [{"sandbox": {"sandboxID": "child"}}, {"error": {"code": status, "message": "no"}}]
    server.replies = [_json(outcomes, 201)]
    with pytest.raises(ForkError) as failure:
        impatient.fork("box", 2)
    copy = pickle.loads(pickle.dumps(failure.value))
    assert (isinstance(copy, PlatformError), copy.started) == (is_platform_fault, ["child"])


def test_retry_after_is_obeyed(server, monkeypatch):
    server.replies = [_refusal(429, Retry_After="7"), *[_refusal(503, Retry_After="soon")] * 10, DONE]
    monkeypatch.setattr(time, "sleep", (sleeps := []).append)
    with Client(server.url, "key") as client:
        client.kill("box")
    assert sleeps[0] >= 7 and sleeps[1] < sleeps[-1] and max(sleeps[1:]) <= 2


def test_repeats_come_to_an_end(impatient, server):
    server.replies = [_refusal(503, "node_unreachable")]
    with pytest.raises(NodeLost) as failure:
        impatient.info("box")
    copy = pickle.loads(pickle.dumps(failure.value))
    assert (type(copy), copy.status, copy.code, str(copy)) == (NodeLost, 503, "node_unreachable", "503: no")


@pytest.mark.parametrize("reply", [_refusal(503), _refusal(429), _refusal(504, "outcome_unknown")])
def test_a_rollback_is_sent_once(impatient, server, reply):
    server.replies = [reply, DONE]
    with pytest.raises(PlatformError):
        impatient.rollback("box", "point")
    assert len(server.seen) == 1


def test_a_node_whose_answers_always_break_off_is_lost(impatient, server):
    server.replies = [_refusal(504, "outcome_unknown")]
    with pytest.raises(NodeLost):
        impatient.resume("box")


def test_only_a_try_that_may_have_worked_excuses_a_refusal(client, server):
    lost = _refusal(504, "outcome_unknown", Should_Retry="false")
    for act, refusal in ((client.kill, _refusal(404)), (client.pause, _refusal(409, "sandbox_paused"))):
        server.replies = [lost, refusal, _stopped_by("paused")]
        act("box")
        server.replies = [_refusal(429), refusal]
        with pytest.raises(ApiError) as failure:
            act("box")
        assert failure.value.status == refusal[0]
    server.replies = [lost, refusal, _stopped_by("node_lost")]
    with pytest.raises(PlatformError, match="lost its memory"):
        client.pause("box")


def test_a_wrong_address_is_not_waited_for():
    with (
        Client(f"http://127.0.0.1:{free_port()}", "key", retry_seconds=1e6) as client,
        pytest.raises(Unreachable, match="cannot reach") as failure,
    ):
        client.rollback("box", "point")
    assert failure.value.code is None
    assert str(pickle.loads(pickle.dumps(failure.value))) == str(failure.value)


def test_hundreds_of_calls_are_under_way_at_once(client, server):
    everyone = threading.Barrier(count := 300, timeout=60)
    server.replies = [lambda: (everyone.wait(), DONE)[1]]
    with ThreadPoolExecutor(count) as pool:
        list(pool.map(client.kill, map(str, range(count))))
    assert len(server.seen) == count and not everyone.broken


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
def test_a_cancelled_call_leaves_the_client_usable(server, backend):
    arrived, released = threading.Event(), threading.Event()
    server.replies = [lambda: (arrived.set(), released.wait(60), _refusal(400))[2], DONE]

    async def main():
        async with AsyncClient(server.url, "key") as client:
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(client.kill, "slow")
                await anyio.to_thread.run_sync(arrived.wait)
                tasks.cancel_scope.cancel()
            released.set()
            await client.kill("next")
        with pytest.raises(RuntimeError, match="closed"):
            await client.kill("late")

    anyio.run(main, backend=backend)
    assert [request.path for request in server.seen] == ["/sandboxes/slow", "/sandboxes/next"]


def test_a_folder_is_sent_whole_at_each_try(client, server, tmp_path):
    (tmp_path / "deep").mkdir()
    (tmp_path / "deep/data").write_bytes(content := os.urandom(3 << 20))
    os.link(tmp_path / "deep/data", tmp_path / "twin")
    server.replies = [_refusal(503), _json({"archiveID": "id"}, 201)]
    assert client.upload_archive(tmp_path) == "id"
    first, second = (request.content for request in server.seen)
    with tarfile.open(fileobj=io.BytesIO(second)) as archive:
        assert first == second and archive.getnames() == ["deep", "deep/data", "twin"]
        assert archive.getmember("twin").isreg() and archive.extractfile("twin").read() == content


def test_an_sdk_object_brings_its_server_unless_the_client_has_one(server, monkeypatch):
    def key_sent(client, sandbox):
        client.kill(sandbox)
        return server.seen[-1].headers["X-API-Key"]

    config = SimpleNamespace(api_url=server.url, api_key="object's")
    box = SimpleNamespace(sandbox_id="box", connection_config=config)
    with Client() as client:
        with pytest.raises(ValueError, match="E2B_API_URL"):
            client.kill("box")
        server.replies = [_json([{"sandbox": {"sandboxID": "child"}}], 201), DONE]
        assert key_sent(client, *client.fork(box)) == "object's"
    with pytest.raises(ValueError, match="E2B_API_URL"):
        Branches("box")
    monkeypatch.setenv("E2B_API_URL", server.url)
    monkeypatch.setenv("E2B_API_KEY", "variable's")
    with Client() as plain, Client(api_key="given") as given:
        assert [key_sent(plain, "box"), key_sent(plain, box), key_sent(given, box)] == [
            "variable's",
            "object's",
            "given",
        ]


def test_bad_input_sends_nothing(impatient, server):
    for words, call in {
        "every sandbox": lambda: impatient.list(metadata={}),
        "not an ID": lambda: impatient.kill(""),
        "timout": lambda: impatient.run("box", "true", timout=1),
        "envVars": lambda: impatient.fork("box", children=[{"envVars": {}}]),
        "which run": lambda: impatient.kill_run("box"),
        "http://": lambda: Client(server.host, "key").list(),
    }.items():
        with pytest.raises((ValueError, TypeError), match=words):
            call()
    assert server.seen == []


def test_an_id_or_a_lone_path_is_not_taken_apart(impatient, server):
    impatient.delete_checkpoint("a/b", "..")
    assert server.seen[-1].path == "/sandboxes/a%2Fb/checkpoints/%2E%2E"
    server.replies = [_refusal(400)]
    with pytest.raises(ApiError):
        impatient.grade("box", "true", paths="/repo")
    assert json.loads(server.seen[-1].body)["paths"] == ["/repo"]


def test_a_run_whose_node_was_forgotten_is_told_from_one_whose_sandbox_was_deleted(impatient, server):
    run = SimpleNamespace(sandbox_id="box", id="run")
    for stops, kind in ((_refusal(404), NodeLost), (_json([]), ApiError)):
        server.replies = [_refusal(404), stops]
        with pytest.raises(ApiError) as failure:
            impatient.wait(run)
        assert type(failure.value) is kind


def test_a_wait_for_an_upload_is_paced_and_says_why_it_gave_up(impatient, server):
    server.replies = [
        _json({"checkpointID": "c", "durability": "uploading", "durabilityError": "S3 is down"})
    ]
    with pytest.raises(PlatformError, match=r"still uploading after 0\.5 s: S3 is down"):
        impatient.wait_durable("box", "c", timeout=0.5)
    assert len(server.seen) < 10 and {request.command for request in server.seen} == {"GET"}


def test_both_forms_have_the_same_methods():
    def methods(kind):
        return {
            name: getattr(getattr(kind, name), "__wrapped__", None)
            for name in dir(kind)
            if not name.startswith("_") and name not in ("close", "aclose", "expose")
        }

    assert methods(Client) == methods(AsyncClient) and all(methods(Client).values())


@pytest.mark.long
def test_a_users_type_checker_knows_every_signature(tmp_path):
    (script := tmp_path / "user.py").write_text("""
from typing import assert_type
from aenvd.client import AsyncClient, Client, Grade, Run

async def main(blocking: Client, awaited: AsyncClient) -> None:
    assert_type(blocking.run("id", "true", cwd="/"), Run)
    assert_type(await awaited.grade("id", "true", paths=["/a"], timeout=1), Grade)
    assert_type(await awaited.fork("id", children=[{"envs": {"A": "b"}}]), list[str])
    blocking.run("id", "true", timout=1)  # type: ignore[call-arg]
    await awaited.kill(7)  # type: ignore[arg-type]
""")
    command = [sys.executable, "-m", "mypy", "--strict", "--config-file=", f"--cache-dir={tmp_path}", script]
    result = subprocess.run(command, cwd=Path(__file__).parents[3], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout
