"""The image, alone and under Compose."""

import json

import httpx
import pytest
import yaml
from e2b import Sandbox, Volume

from tests.deploy.project import DEPLOY, documented, read_variables
from tests.deploy.slow import engine
from tests.deploy.slow.machine import CHECKOUT, booted, network_restored
from tests.deploy.slow.steps import (
    assert_console_is_whole,
    assert_outlives_daemons,
    assert_paused_and_resumes,
    counting_sandbox,
    main_job,
    undisturbed,
)
from tests.support.daemon import eventually
from tests.support.guest.actions import assert_counting, count, sh


@pytest.fixture(scope="module")
def machine(images, tmp_path_factory):
    with network_restored(), booted(tmp_path_factory.mktemp("docker") / "root") as machine:
        engine.start_engine(machine)
        with images.open("rb") as archive:
            machine.run("docker", "load", stdin=archive)
        yield machine


def _run_command():
    emulated = {"--device=/dev/kvm": "--env=AENV_VMM=qemu-tcg"}
    return [emulated.get(word, word) for word in documented("docker.md", "docker run")]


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


def test_a_sandbox_runs_and_outlives_its_daemon_and_its_container(machine, use_in_sdk):
    try:
        _start(machine)
        use_in_sdk(8000, machine.output("docker", "exec", "aenvd", "cat", "/var/lib/aenv/secrets/api-key"))
        restart = documented("docker.md", "docker exec aenvd aenvd restart")
        assert_outlives_daemons(machine, box := main_job(), lambda: machine.run(*restart))
        reached = count(box)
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


class Stack:
    def __init__(self, machine):
        self._machine = machine
        self.key = read_variables(machine.path(CHECKOUT) / "deploy/compose/.env")["AENV_API_KEY"]
        self.api = httpx.Client(base_url="http://127.0.0.1:8080", headers={"X-API-Key": self.key}, timeout=60)

    def compose(self, *arguments, **options):
        *command, _, _ = documented("compose.md", "docker compose --project-directory")
        settings = {"KVM_DEVICE": "/dev/null", "AENV_VMM": "qemu-tcg", **engine.STAND_INS}
        return self._machine.run(*command, *arguments, env=settings, **options)

    def up(self):
        result = self.compose("up", "--wait", check=False)
        assert result.returncode == 0, result.stderr + self.compose("logs", "--tail=20").stdout
        eventually(lambda: [node["status"] for node in self.api.get("/nodes").json()] == ["ready"] * 2)

    def node_id(self, service):
        return self.compose("exec", service, "cat", "/var/lib/aenv/node-id").stdout

    def place_of(self, box):
        return self.api.get(f"/sandboxes/{box.sandbox_id}").json()["clientID"]


@pytest.fixture(scope="module")
def running_stack(machine):
    without_secrets = machine.run(*documented("compose.md", "docker compose"), check=False)
    assert "run deploy/make-secrets" in without_secrets.stderr
    machine.run(*documented("compose.md", "deploy/make-secrets"))
    (stack := Stack(machine)).up()
    yield stack
    stack.compose("down", "--volumes")


@pytest.fixture
def stack(running_stack, use_in_sdk):
    use_in_sdk(8080, running_stack.key)
    yield running_stack
    for sandbox in running_stack.api.get("/v2/sandboxes").json():
        Sandbox.kill(sandbox["sandboxID"])


def _one_on_each_node(stack, create):
    boxes = {}
    for _ in range(8):
        box = create()
        boxes[stack.place_of(box)] = box
        if len(boxes) == 2:
            break
    return boxes[stack.node_id("node-a")], boxes[stack.node_id("node-b")]


def test_the_stack_runs_the_main_job_and_the_console(stack):
    assert_counting(main_job())
    assert_console_is_whole(8080)


def test_both_nodes_run_sandboxes_and_share_volumes_and_snapshots(stack):
    mounts = {"/data": Volume.create("shared")}
    (origin := Sandbox.create()).files.write("note", "from a snapshot")
    saved = origin.create_snapshot().snapshot_id
    first, second = _one_on_each_node(stack, lambda: Sandbox.create(saved, volume_mounts=mounts))
    sh(first, "cp note /data/note")
    assert sh(second, "cat note /data/note") == "from a snapshot" * 2


def test_killed_daemons_and_restarts_disturb_no_sandbox(stack, machine):
    first, second = _one_on_each_node(stack, counting_sandbox)
    parents = machine.processes("serve")
    with undisturbed(first), undisturbed(second):
        killed = machine.processes("daemon")
        assert len(killed) == 2
        for daemon in killed:
            daemon.kill()
        # Until a killed daemon has gone, the gateway may send a request on one of its open connections.
        eventually(lambda: not any(daemon.is_running() for daemon in killed))
    with undisturbed(first), undisturbed(second):
        replaced = machine.processes("daemon")
        for service in ("node-a", "node-b"):
            stack.compose("exec", service, "aenvd", "restart")
    eventually(lambda: not machine.processes("daemon") & replaced)
    assert machine.processes("serve") == parents


def test_the_stores_refuse_a_caller_with_no_key(stack):
    status = ["curl", "--silent", "--output", "/dev/null", "--write-out", "%{http_code}"]
    for url, expected in {"s3:8333/sandboxes": "403", "s3:8888": "000", "s3:9333": "000"}.items():
        assert stack.compose("exec", "node-a", *status, url, check=False).stdout == expected
    assert "NOAUTH" in stack.compose("exec", "redis", "redis-cli", "ping").stdout


def test_sandboxes_outlive_a_drain_and_the_stack(stack):
    boxes = _one_on_each_node(stack, counting_sandbox)
    reached = list(map(count, boxes))
    node = yaml.safe_load((DEPLOY / "kubernetes/node.yaml").read_text())["spec"]["template"]["spec"]
    stack.compose("exec", "node-a", *node["containers"][0]["lifecycle"]["preStop"]["exec"]["command"])
    assert set(map(stack.place_of, boxes)) == {stack.node_id("node-b")}
    assert_counting(boxes[0], reached[0])
    stack.compose("down")
    stack.up()
    for box, at_least in zip(boxes, reached, strict=True):
        assert_paused_and_resumes(box, at_least)
