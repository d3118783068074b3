"""Each role, and Redis, killed or cut off."""

import os
import signal
import time
from contextlib import closing, suppress

import httpx
import pytest
from e2b import Sandbox, SandboxException, ServiceBusyException

from aenvd.cluster.rpc.client import MIN_SILENCE_TIMEOUT
from tests.support.browser import signed_in_client
from tests.support.cluster import INTERVAL, aenv, await_ready, create_on, owners, statuses
from tests.support.daemon import eventually
from tests.support.guest.actions import (
    assert_counting,
    count,
    read_from_disk,
    sh,
    start_counter,
    write_random,
)


def test_routing_comes_back_after_the_gateway_the_scheduler_and_redis_are_killed(cluster, daemon):
    boxes, ended = [create_on(node) for node in cluster.nodes], Sandbox.create()
    ended.kill()
    for box in boxes:
        start_counter(box)

    def create():
        body = {"templateID": "base", "timeout": 3600}
        return daemon.api.post("/sandboxes", json=body, headers={"Idempotency-Key": "before"}).json()

    made, vmms = create(), [node.vmm_pids() for node in cluster.nodes]
    cluster.scheduler.stop(signal.SIGKILL)
    cluster.redis.kill()
    for box in boxes:
        assert_counting(box)
    assert len(daemon.api.get("/v2/sandboxes").json()) == 3
    assert daemon.api.get(f"/sandboxes/{'a' * 20}").json()["error_code"] == "no_scheduler"

    daemon.stop(signal.SIGKILL)
    for start in (daemon.launch, cluster.scheduler.launch, cluster.redis.start):
        start()

    def is_routed(box):
        with suppress(httpx.ConnectError):
            status = daemon.api.get(f"/sandboxes/{box.sandbox_id}").status_code
            assert status in (200, 503)  # a 404 would tell a client that its sandbox is gone
            return status == 200

    eventually(lambda: all(map(is_routed, boxes)))
    for box in boxes:
        assert_counting(box)
    assert daemon.stops(ended) == ["killed"]
    assert create() == made
    assert [node.vmm_pids() for node in cluster.nodes] == vmms


def test_a_second_scheduler_and_gateway_see_the_same_cluster(cluster, box):
    scheduler = cluster.new_scheduler().start()
    gateway = cluster.new_gateway({"cluster.scheduler_endpoint": scheduler.url}).start()
    assert statuses(gateway) == statuses(cluster.gateway)
    made = gateway.api.post("/sandboxes", json={"templateID": "base"}).json()["sandboxID"]
    assert cluster.gateway.api.delete(f"/sandboxes/{made}").status_code == 204
    assert gateway.api.delete(f"/sandboxes/{box.sandbox_id}").status_code == 204
    for server in (gateway, scheduler):
        server.stop()


@pytest.mark.slow
def test_a_node_that_is_cut_off_is_named_keeps_its_layers_and_rejoins(cluster, daemon):
    lost, other = cluster.nodes

    def blobs():
        return set(cluster.s3.sizes(cluster.repository, "blobs/"))

    before, parent = blobs(), create_on(other)
    checksum = write_random(parent, "data", 2)
    sh(parent, "sync")
    saved = parent.create_snapshot().snapshot_id
    parent.kill()
    needed, box, neighbour = blobs(), create_on(lost, saved), create_on(other)
    unneeded = neighbour.create_snapshot().snapshot_id
    assert before != needed != blobs()
    start_counter(box)
    stream = box.commands.run("sleep 1000", background=True, timeout=0)

    lost.cut_off()
    assert owners(Sandbox.create(), [other]) == [other]
    eventually(lambda: statuses(daemon)[lost.id] == "unhealthy")
    with pytest.raises(ServiceBusyException, match="the list would be incomplete"):
        Sandbox.list().next_items()
    listed = daemon.api.get("/v2/sandboxes", headers={"X-Allow-Partial": "true"})
    assert (listed.headers["X-Missing-Nodes"], len(listed.json())) == (lost.id, 2)
    with closing(signed_in_client(daemon.url)) as console:
        assert all(lost.id in console.get(f"/console/{page}").text for page in ("", "nodes", "sandboxes"))
        assert neighbour.sandbox_id in console.get("/console/sandboxes").text
    refusal = daemon.api.get(f"/sandboxes/{box.sandbox_id}")
    assert (refusal.status_code, refusal.json()["error_code"]) == (503, "node_unreachable")
    with pytest.raises(SandboxException, match=f"node {lost.id} is unreachable"):
        box.files.read("data")
    with pytest.raises(Exception, match=r"(?i)unreachable|stream|connection"):
        stream.wait()
    assert sh(neighbour, "echo fine") == "fine"

    stored = blobs()
    for snapshot in (saved, unneeded):
        Sandbox.delete_snapshot(snapshot)
    eventually(lambda: blobs() < stored)
    assert needed - before <= blobs()

    lost.reconnect()
    await_ready(daemon, lost)
    assert_counting(box)
    assert read_from_disk(box, "cksum < data") == checksum
    lost.take_errors()


def test_a_daemon_that_is_slow_to_take_over_loses_no_stream_at_the_gateway(cluster, daemon):
    node = cluster.first
    box = create_on(node)
    job = box.commands.run("read word; echo $word", background=True, stdin=True, timeout=0)

    cluster.to_s3.flowing.clear()  # the next daemon cannot start without its repository
    os.kill(node.pid, signal.SIGKILL)
    time.sleep(MIN_SILENCE_TIMEOUT + 4 * INTERVAL)  # by now the gateway would have given up a silent node
    assert statuses(daemon)[node.id] == "unhealthy"
    cluster.to_s3.flowing.set()

    box.commands.send_stdin(job.pid, "heard\n")
    assert job.wait().stdout == "heard\n"
    [error] = node.take_errors()
    assert "the last daemon failed" in error


def test_a_node_that_is_killed_comes_back_with_its_sandboxes(cluster, daemon):
    node, other = cluster.nodes
    running, paused = create_on(node), create_on(node)
    start_counter(paused)
    reached = count(paused)
    paused.pause()
    assert "still reports" in daemon.api.delete(f"/nodes/{node.id}").json()["message"]

    node.stop(signal.SIGKILL)
    assert (
        f"node {node.id} is unreachable"
        in daemon.api.get(f"/sandboxes/{paused.sandbox_id}").json()["message"]
    )
    assert owners(Sandbox.create(), [other]) == [other]
    eventually(lambda: daemon.api.get(f"/nodes/{node.id}").json()["status"] == "unhealthy")
    eventually(lambda: node.id in daemon.api.get("/v2/sandboxes").json()["message"])
    eventually(lambda: aenv(daemon, "node", "forget", node.id) == f"Forgot {node.id}")
    assert list(statuses(daemon)) == [other.id]
    assert daemon.api.get(f"/sandboxes/{paused.sandbox_id}").status_code == 404

    await_ready(daemon, node.start())
    assert_counting(paused.connect(), reached)
    assert daemon.stops(running) == ["node_lost"]
