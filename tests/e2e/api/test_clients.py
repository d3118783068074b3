"""Older Python SDKs, the JavaScript SDK and E2B's CLI. All other tests use the current Python SDK."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.daemon import TIMEOUT
from tests.support.prepare import CLIENTS, SDK_2_45

OLD_PYTHON = """
from importlib.metadata import version
from e2b import Sandbox
assert version("e2b") == "2.31.0"
box = Sandbox.create(envs={"A": "b"}, metadata={"by": "old"})
box.files.write("dir/file", "text")
assert [each.name for each in box.files.list("dir")] == ["file"]
process = box.commands.run("read line; echo $A $line $(cat dir/file)", background=True, stdin=True)
process.disconnect()
box.pause()
box.connect()
attached = box.commands.connect(process.pid)
box.commands.send_stdin(process.pid, "typed\\n")
print(attached.wait().stdout)
print(Sandbox.create(box.create_snapshot().snapshot_id).files.read("dir/file"))
print(box.get_info().metadata["by"], box.kill())
"""

KILLED_UNDER_A_COMMAND = """
import asyncio, os
from importlib.metadata import version
from e2b import AsyncSandbox, Sandbox, TimeoutException

def killed():
    box = Sandbox.create()
    job = box.commands.run("sleep 600", background=True)
    box.kill()
    job.wait()

async def expired():
    box = await AsyncSandbox.create(lifecycle={"on_timeout": "kill"})
    job = await box.commands.run("sleep 600", background=True)
    await box.set_timeout(1)
    await job.wait()

print(version("e2b"), flush=True)
for scenario in (killed, lambda: asyncio.run(expired())):
    try:
        scenario()
    except TimeoutException as error:
        print(repr(error), flush=True)
# The threads of pyqwest 0.10, which SDK 2.45 uses, can crash Python while it shuts down after asyncio.run.
os._exit(0)
"""


def _output(*command, **variables):
    environment = {
        **os.environ,
        "PATH": f"{CLIENTS}/node/bin:{os.environ['PATH']}",
        "NO_COLOR": "1",
        **variables,
    }
    options = {"stdin": subprocess.DEVNULL, "capture_output": True, "text": True, "timeout": 3 * TIMEOUT}
    result = subprocess.run(command, env=environment, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def test_the_python_sdk_that_the_openai_agents_sdk_pins(daemon):
    said = _output(sys.executable, "-c", OLD_PYTHON, PYTHONPATH=str(CLIENTS / "python"))
    assert said.split() == ["b", "typed", "text", "text", "old", "True"]


@pytest.mark.parametrize(
    ("version", "folder"), [("2.31.0", CLIENTS / "python"), ("2.45.1", SDK_2_45)], ids=["2.31", "2.45"]
)
def test_an_older_sdk_is_told_that_its_sandbox_was_killed(daemon, version, folder):
    said = _output(sys.executable, "-c", KILLED_UNDER_A_COMMAND, PYTHONPATH=str(folder))
    imported, killed, expired = said.splitlines()
    assert imported == version
    assert "sandbox was killed or reached its end of life" in killed
    assert "sandbox was killed or reached its end of life" in expired


@pytest.mark.slow
def test_the_javascript_sdk(daemon):
    assert _output("node", Path(__file__).with_name("client_scenario.mjs"), CLIENTS=str(CLIENTS)) == ""
    assert len(daemon.api.get("/v2/sandboxes").json()) == 3


def test_the_cli(daemon, tmp_path):
    def e2b(*arguments):
        return _output(
            CLIENTS / "node_modules/.bin/e2b", *arguments, HOME=str(tmp_path), NO_UPDATE_NOTIFIER="1"
        )

    e2b("sandbox", "create", "--detach", "base")
    [id] = [each["sandboxID"] for each in daemon.api.get("/v2/sandboxes").json()]
    assert id in e2b("sandbox", "list")
    assert e2b("sandbox", "exec", id, "echo", "hello").strip() == "hello"
    assert "Process started" in e2b("sandbox", "logs", id)
    assert re.search(r"CPU", e2b("sandbox", "metrics", id))
    assert "base" in e2b("template", "list")
    for action, state in (("pause", "paused"), ("resume", "running")):
        e2b("sandbox", action, id)
        assert daemon.api.get(f"/sandboxes/{id}").json()["state"] == state
    e2b("sandbox", "kill", id)
    assert daemon.api.get("/v2/sandboxes").json() == []
