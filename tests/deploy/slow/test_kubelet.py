"""The manifests' pods, under real kubelets on two hosts. The tests share the cluster, and run in order."""

import sys

import pytest
import yaml
from e2b import Sandbox

from tests.deploy.project import DEPLOY, copy_checkout, documented, read_variables, run
from tests.deploy.slow import kubernetes
from tests.deploy.slow.engine import STAND_INS
from tests.deploy.slow.machine import kernel_left_alone, network_restored
from tests.deploy.slow.steps import (
    ask_api,
    assert_console_is_whole,
    assert_outlives_daemons,
    assert_paused_and_resumes,
    counting_sandbox,
    main_job,
)
from tests.support.daemon import eventually
from tests.support.guest.actions import assert_counting, count
from tests.support.prepare import SEAWEEDFS

_HOSTS = ["host-a", "host-b"]
_S3 = f"http://{kubernetes.host_address(1)}:8333"
_PATIENCE = 600  # seconds; both nodes boot their first guest at once, emulated


def _is_ready(pod):
    return any((each["type"], each["status"]) == ("Ready", "True") for each in pod["status"]["conditions"])


def _restarts(pod):
    return pod["status"]["containerStatuses"][0]["restartCount"]


class Cluster:
    def __init__(self, kubectl, hosts, key):
        self.kubectl, self.hosts, self.key = kubectl, hosts, key

    def pods(self, role):
        selector = f"--selector=app.kubernetes.io/component={role}"
        return list(self.kubectl.objects("pods", selector).values())

    def node_pod(self, host):
        [pod] = [pod for pod in self.pods("node") if pod["spec"]["nodeName"] == host]
        return pod

    def in_node_pod(self, host, *command):
        pod = self.node_pod(host)["metadata"]["name"]
        return self.kubectl("exec", "--namespace=aenvd", pod, "--", *command).stdout

    def label(self, host):
        words = documented("kubernetes.md", "kubectl label")[1:]
        self.kubectl(*(word.replace("HOST", host) for word in words))

    def unlabel(self, host):
        """Returns once the node's pod has gone."""
        pod = self.node_pod(host)["metadata"]["name"]
        self.kubectl("label", "node", host, "aenvd/node-")
        self.wait("--for=delete", f"pod/{pod}")

    def wait(self, *arguments):
        result = self.kubectl("wait", "--namespace=aenvd", f"--timeout={_PATIENCE}s", *arguments, check=False)
        assert result.returncode == 0, result.stderr + self.kubectl("events", "--namespace=aenvd").stdout

    def wait_until_ready(self):
        self.wait(f"--for=jsonpath={{.status.numberReady}}={len(_HOSTS)}", "daemonset/node")
        self.wait("--for=condition=Ready", "pods", "--all")

    def host_of(self, box):
        node_id = ask_api(f"/sandboxes/{box.sandbox_id}")["clientID"]
        ids = {
            machine.path("/var/lib/aenv/node-id").read_text(): host for host, machine in self.hosts.items()
        }
        return ids[node_id]


def _edit(path, *changes):
    text = path.read_text()
    for old, new in changes:
        assert old in text
        text = text.replace(old, new)
    path.write_text(text)


def _fill_in(manifests):
    """Do what the docs leave to an operator, and choose the stand-in for Redis and emulated guests."""
    redis = f"\n  - {{name: redis, newName: {STAND_INS['REDIS_IMAGE']}, newTag: latest}}"
    never_pull = "{op: add, path: /spec/template/spec/containers/0/imagePullPolicy, value: Never}"
    _edit(
        manifests / "kustomization.yaml",
        ("registry.invalid/aenvd, newTag: latest}", "aenvd, newTag: latest}" + redis),
        ("patches:", f"patches:\n  - {{patch: '- {never_pull}', target: {{group: apps}}}}"),
    )
    _edit(
        manifests / "node.toml",
        ("[snapshot]", 'vmm = "qemu-tcg"\nenvd.init_timeout_secs = 300\n[snapshot]'),
        ('bucket = ""', f'bucket = "sandboxes"\nendpoint = "{_S3}"\naddressing_style = "path"'),
    )


def _start_bucket(machine, secrets):
    keys = {name: value for name, value in secrets.items() if name.startswith("AWS_")}
    options = yaml.safe_load((DEPLOY / "compose/compose.yaml").read_text())["services"]["s3"]["command"]
    options.append("-volume.port=8081")  # its default is the port to which the gateway is forwarded
    machine.path("/data").mkdir()
    kubernetes.start_service(machine, SEAWEEDFS / "weed", "server", *options, env=keys)
    run(sys.executable, DEPLOY / "compose/make_bucket.py", _S3, "sandboxes", env=keys)


@pytest.fixture(scope="module")
def running_cluster(images, tmp_path_factory):
    checkout = copy_checkout(tmp_path_factory.mktemp("checkout"))
    run(*documented("kubernetes.md", "deploy/make-secrets"), cwd=checkout)
    _fill_in(checkout / "deploy/kubernetes")
    secrets = read_variables(checkout / "deploy/kubernetes/secrets.env")
    with (
        kernel_left_alone(*kubernetes.KUBELET_SYSCTLS),
        network_restored(),
        kubernetes.api_server(tmp_path_factory.mktemp("cluster")) as kubectl,
        kubernetes.cluster_hosts(kubectl, images, _HOSTS) as hosts,
    ):
        cluster = Cluster(kubectl, hosts, secrets["AENV_API_KEY"])
        _start_bucket(hosts[_HOSTS[0]], secrets)
        for host in hosts:
            cluster.label(host)
        kubectl(*documented("kubernetes.md", "kubectl apply")[1:], cwd=checkout)
        kubernetes.serve_names(kubectl, hosts[_HOSTS[0]])
        cluster.wait_until_ready()
        forward = [*kubectl.command, "port-forward", "--namespace", "aenvd", "service/gateway", "8080"]
        with kubernetes.running(*forward, log=(log := kubectl.folder / "forward.log")):
            eventually(lambda: "Forwarding from" in log.read_text())
            yield cluster


def _wait_for_nodes(number):
    eventually(lambda: [node["status"] for node in ask_api("/nodes")].count("ready") == number, _PATIENCE)


@pytest.fixture
def cluster(running_cluster, use_in_sdk):
    use_in_sdk(8080, running_cluster.key)
    running_cluster.wait_until_ready()
    _wait_for_nodes(len(_HOSTS))
    yield running_cluster
    for sandbox in ask_api("/v2/sandboxes"):
        Sandbox.kill(sandbox["sandboxID"])


def test_the_pods_run_the_main_job_and_the_console(cluster):
    assert_counting(main_job())
    assert_console_is_whole(8080)
    pods = cluster.kubectl.objects("pods")
    assert {name: _restarts(pod) for name, pod in pods.items()} == dict.fromkeys(pods, 0)
    for pod in cluster.pods("node"):
        log = cluster.kubectl("logs", "--namespace=aenvd", pod["metadata"]["name"]).stdout
        assert "ready" in log
        assert "cgroup" not in log


def test_a_node_shares_its_hosts_devices_and_udev_rules(cluster):
    host, machine = next(iter(cluster.hosts.items()))
    # As a ublk device does, this one appears after the pod has started. It is another /dev/zero.
    machine.run("mknod", "/dev/late", "c", "1", "5")
    cluster.in_node_pod(host, "sh", "-c", "head --bytes=3 /dev/late > /run/udev/rules.d/from-the-pod")
    assert machine.output("cat", "/run/udev/rules.d/from-the-pod") == "\0" * 3
    assert machine.run("test", "-e", "/dev/termination-log", check=False).returncode == 1


def test_a_killed_daemon_and_a_restart_keep_the_pod_and_its_sandboxes(cluster):
    host = cluster.host_of(box := counting_sandbox())
    assert_outlives_daemons(cluster.hosts[host], box, lambda: cluster.in_node_pod(host, "aenvd", "restart"))
    assert _restarts(cluster.node_pod(host)) == 0


def test_a_pod_that_stops_moves_its_sandboxes_and_the_last_one_pauses_them(cluster):
    first = cluster.host_of(box := counting_sandbox())
    [second], reached = set(_HOSTS) - {first}, count(box)
    cluster.unlabel(first)
    assert (cluster.host_of(box), box.get_info().state) == (second, "running")
    assert_counting(box, reached)

    reached = count(box)
    cluster.unlabel(second)
    for host, machine in cluster.hosts.items():
        assert not machine.processes("aenvd.runner"), host
    cluster.wait("--for=condition=Ready=false", "pods", "--selector=app.kubernetes.io/component=gateway")
    for host in _HOSTS:
        cluster.label(host)
    cluster.wait_until_ready()
    _wait_for_nodes(len(_HOSTS))
    assert_paused_and_resumes(box, reached)
    assert list(map(_restarts, cluster.pods("gateway"))) == [0, 0]


def test_without_redis_the_schedulers_are_unready_but_not_restarted(cluster):
    box = counting_sandbox()
    cluster.kubectl("scale", "--namespace=aenvd", "deployment/redis", "--replicas=0")
    cluster.wait("--for=condition=Ready=false", "pods", "--selector=app.kubernetes.io/component=scheduler")
    cluster.kubectl("scale", "--namespace=aenvd", "deployment/redis", "--replicas=1")
    cluster.wait_until_ready()
    _wait_for_nodes(len(_HOSTS))
    assert list(map(_restarts, cluster.pods("scheduler"))) == [0, 0]
    assert_counting(box)


def test_a_node_whose_port_stays_closed_is_restarted_and_loses_no_sandbox(cluster):
    host = cluster.host_of(box := counting_sandbox())
    pod, reached = cluster.node_pod(host), count(box)
    # This stops only the kubelet's probes: what other pods send is forwarded, and does not pass OUTPUT.
    probes = ["--destination", pod["status"]["podIP"], "--protocol=tcp", "--dport=8000"]
    rule = ["OUTPUT", *probes, "--jump=REJECT"]
    cluster.hosts[host].run("iptables", "--insert", *rule)
    try:
        restarted = "--for=jsonpath={.status.containerStatuses[0].restartCount}=1"
        cluster.wait(restarted, f"pod/{pod['metadata']['name']}")
        assert not _is_ready(cluster.node_pod(host))
    finally:
        cluster.hosts[host].run("iptables", "--delete", *rule)
    assert cluster.host_of(box) != host
    assert_counting(box, reached)
