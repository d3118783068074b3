"""The image, alone and under Compose."""

import json

import pytest

from tests.deploy.project import documented
from tests.deploy.slow import engine
from tests.deploy.slow.machine import booted
from tests.deploy.slow.steps import assert_paused_and_resumes, main_job
from tests.support.daemon import eventually
from tests.support.guests import count


@pytest.fixture(scope="module")
def machine(tmp_path_factory):
    with booted(tmp_path_factory.mktemp("docker") / "root") as machine:
        engine.start_engine(machine)
        engine.build_image(machine)
        yield machine


def _run_command():
    return [word for word in documented("docker.md", "docker run") if word != "--device=/dev/kvm"]


def _state(machine):
    return json.loads(machine.output("docker", "inspect", "--format={{json .State}}", "aenvd"))


def _logs(machine):
    return machine.run("docker", "logs", "aenvd").stderr


def _start(machine):
    def is_healthy():
        state = _state(machine)
        assert state["Running"], _logs(machine)
        return state["Health"]["Status"] == "healthy"

    machine.run(*_run_command())
    eventually(is_healthy, 300)


def test_a_sandbox_runs_and_outlives_its_container(machine, use_in_sdk):
    try:
        _start(machine)
        use_in_sdk(8000, machine.output("docker", "exec", "aenvd", "cat", "/var/lib/aenv/secrets/api-key"))
        reached = count(box := main_job())
        machine.run("docker", "stop", "aenvd")
        assert _state(machine)["ExitCode"] == 0
        assert "cgroup" not in _logs(machine)
        machine.run("docker", "rm", "aenvd")
        _start(machine)
        assert_paused_and_resumes(box, reached)
    finally:
        machine.run("docker", "rm", "--force", "aenvd")


@pytest.mark.parametrize("needed", ["SYS_ADMIN", "NET_ADMIN", "SYS_PTRACE", "seccomp=unconfined"])
def test_a_missing_option_is_named(machine, needed):
    command = _run_command()
    at = command.index(needed)
    option, command[at - 1 : at + 1] = " ".join(command[at - 1 : at + 1]), []
    command[command.index("--detach")] = "--rm"
    result = machine.run(*command, check=False, timeout=120)
    assert result.returncode == 1
    [line] = result.stderr.splitlines()
    assert option in line
