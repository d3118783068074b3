"""Whichever step of a create fails, the reply says why and nothing leaks. No fault is mocked."""

import json
import os
import shutil
import sqlite3
from contextlib import closing, contextmanager

import pytest
from e2b import Sandbox, TimeoutException

from tests.support.daemon import eventually
from tests.support.guest.actions import sh

_STOP_THE_AGENT = """
import ctypes, os, time
time.sleep(1)
for thread in os.listdir("/proc/1/task"):
    ctypes.CDLL(None).ptrace(PTRACE_ATTACH := 16, int(thread), 0, 0)
time.sleep(3600)
"""


@contextmanager
def _holding(path, content):
    """Replace `path` during the block. It has other hard links, so it must not be overwritten in place."""
    aside = path.rename(path.with_name(".aside"))
    path.write_bytes(content)
    try:
        yield
    finally:
        aside.replace(path)


def _is_silent(box):
    try:
        box.files.exists("/", request_timeout=3)
    except TimeoutException:
        return True
    return False


def _assert_fails(daemon, cause, template="base"):
    reply = daemon.api.post("/v2/sandboxes", json={"templateID": template})
    assert reply.status_code >= 500
    assert cause in reply.json()["message"]
    assert reply.headers["Should-Retry"] == "false"
    assert daemon.api.get("/v2/sandboxes").json() == []
    daemon.take_errors()
    daemon.assert_nothing_leaked()


def test_the_network_cannot_be_built(new_daemon, tmp_path):
    fails = f"[ -e {tmp_path}/broken ] && echo out of rules >&2 && exit 1"
    (tmp_path / "nft").write_text(f'#!/bin/sh\n{fails}\nexec {shutil.which("nft")} "$@"\n')
    (tmp_path / "nft").chmod(0o755)
    daemon = new_daemon(environment={"PATH": f"{tmp_path}:{os.environ['PATH']}"})
    (tmp_path / "broken").touch()
    _assert_fails(daemon, "nft refused the firewall rules: out of rules")
    (tmp_path / "broken").unlink()


@pytest.mark.parametrize(
    ("part", "cause"),
    [
        (lambda build: build["disks"][0]["layers"][-1], "is corrupt"),
        (lambda build: build["memory"]["layers"][-1], "is corrupt"),
        (lambda build: build["memory"]["device_state"], "is corrupt"),
    ],
    ids=["disk", "memory", "device state"],
)
def test_a_stored_file_is_damaged(daemon, box, part, cause):
    sh(box, "touch file; sync")
    name = box.create_snapshot().snapshot_id.partition(":")[0]
    box.kill()
    [build] = json.loads((daemon.repository / "templates" / name[:2] / name).read_text())["builds"].values()
    digest = part(build)["name"].removeprefix("sha256:")
    with _holding(daemon.repository / "blobs" / digest[:2] / digest, bytes(10_000)):
        _assert_fails(daemon, cause, name)
    assert Sandbox.create(name).files.exists("file")


def test_the_jail_cannot_be_made(daemon):
    folders = list(daemon.home.glob("processes/*/staging"))
    for folder in folders:
        folder.rmdir()
    try:
        reply = daemon.api.post("/v2/sandboxes")
    finally:
        for folder in folders:
            folder.mkdir()
    assert "could not furnish a jail" in reply.json()["message"]
    assert daemon.take_errors()


def test_the_disk_does_not_boot(daemon, box):
    sh(box, "umount -l /run/aenv; rm -rf /run; touch /run", user="root")
    name = box.create_snapshot(mode="filesystem").snapshot_id
    box.kill()
    _assert_fails(daemon, ": agent: /run/aenv", name)  # the agent's error precedes the kernel's panic


@pytest.mark.slow
def test_the_guest_does_not_answer_in_time(new_daemon):
    daemon = new_daemon()
    box = Sandbox.create()
    box.commands.run(f"python3 -c '{_STOP_THE_AGENT}'", user="root", background=True, timeout=0).disconnect()
    eventually(lambda: _is_silent(box) and _is_silent(box))  # once could be a busy host
    name = box.create_snapshot().snapshot_id
    box.kill()
    daemon.settings["envd.init_timeout_secs"] = 6
    daemon.restart()
    reply = daemon.api.post("/v2/sandboxes", json={"templateID": name})
    # With no `error_code`, the fault counts as the guest's.
    assert reply.json() == {"code": 502, "message": "the guest did not start within 6 s"}


def test_the_record_cannot_be_written(daemon):
    with closing(sqlite3.connect(daemon.records)) as database:
        database.execute("BEGIN IMMEDIATE")
        _assert_fails(daemon, "could not use the sandbox records")
