import os
import re
from contextlib import ExitStack

import pytest
from e2b import Sandbox

from tests.support.cluster import HUB, Cluster, await_ready
from tests.support.daemon import NO_SPARE_SANDBOXES, TIMEOUT
from tests.support.servers.relay import Relay, serving
from tests.support.servers.services import running_registry

WHOLE_SUITE = "AENVD_TEST_GATEWAY" in os.environ
ROOM = 10 if WHOLE_SUITE else 3

REGISTRY = f"{HUB}:5000"


class Meddler(Relay):
    """A relay in front of a node. It can drop handoff offers or their answers, and corrupt layers."""

    loses = None  # "offers" or "answers"
    spoils = False
    cuts = None  # the next request that starts with these bytes loses its response
    lost = b""

    def meddle(self, data, is_reply, connection):
        if not is_reply:
            begins = re.match(rb"[A-Z]{3,7} /", data)
            connection["request"] = data if begins else connection.get("request", b"")[: 1 << 20] + data
        request = connection["request"]
        if request.startswith(b"POST /cluster/handoffs/") and self.loses == (
            "answers" if is_reply else "offers"
        ):
            head, _, body = request.partition(b"\r\n\r\n")
            if len(body) < int(re.search(rb"Content-Length: (\d+)", head)[1]):
                return b""
            self.lost = self.lost or request
            raise OSError
        if is_reply and self.cuts and request.startswith(self.cuts):
            self.cuts = None
            raise OSError
        if self.spoils and is_reply and request.startswith(b"GET /cluster/blobs/") and len(data) > 4096:
            return data[:-1] + bytes([data[-1] ^ 1])
        return data


@pytest.fixture(scope="package")
def running_cluster(s3, tmp_path_factory):
    with ExitStack() as undo:
        cluster = Cluster(
            lambda: tmp_path_factory.mktemp("role"),
            s3,
            undo,
            {"p2p.enabled": True, "image.registry.insecure": [REGISTRY]},
        )
        cluster.scheduler.launch()
        cluster.gateway = cluster.new_gateway()
        cluster.gateway.launch()
        cluster.meddler = undo.enter_context(serving(Meddler(0, HUB)))
        room = {"orchestrator.max_running_sandboxes": ROOM, **NO_SPARE_SANDBOXES}
        cluster.first = cluster.new_node(room).start()
        cluster.second = cluster.new_node(
            {**room, "cluster.advertise_url": f"http://{HUB}:{cluster.meddler.port}"}
        )
        cluster.meddler.target = (cluster.second.address, cluster.second.port)
        cluster.nodes = (cluster.first, cluster.second)
        yield cluster


@pytest.fixture(scope="package")
def registry(running_cluster, tmp_path_factory):
    """An OCI registry at an address that the nodes can reach from their namespaces."""
    with running_registry(tmp_path_factory.mktemp("registry"), host=REGISTRY) as running:
        yield running


def _repair(cluster):
    cluster.meddler.loses, cluster.meddler.spoils, cluster.meddler.lost = None, False, b""
    cluster.meddler.cuts = None
    cluster.to_s3.flowing.set()
    if cluster.redis.process.poll() is not None:
        cluster.redis.start()
    for node in cluster.nodes:
        node.reconnect()
    for server in (cluster.scheduler, *cluster.nodes, cluster.gateway):
        server.start()
    for node in cluster.nodes:
        assert node.api.delete(f"/nodes/{node.id}/drain").is_success
    await_ready(cluster.gateway, *cluster.nodes)


@pytest.fixture
def cluster(running_cluster, monkeypatch):
    """The SDK points at its gateway. The test fails if a node leaks anything, or any role logs an error."""
    _repair(cluster := running_cluster)
    cluster.gateway.use_in_sdk(monkeypatch)
    yield cluster
    _repair(cluster)
    cluster.gateway.remove_everything()
    for node in cluster.nodes:
        node.assert_nothing_leaked()
    assert cluster.gateway.take_errors() + cluster.scheduler.take_errors() == []


@pytest.fixture
def daemon(cluster):
    return cluster.gateway


@pytest.fixture
def box(daemon):
    return Sandbox.create(timeout=3600, request_timeout=TIMEOUT)
