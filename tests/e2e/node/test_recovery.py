"""Durable checkpoints on one node: uploads, policies, recovery, and what the repository keeps."""

import json
import os
import shutil
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from e2b import Sandbox, Volume

from aenvd._util.files import locked
from tests.support.daemon import SMALL_GUESTS, eventually
from tests.support.guest.actions import assert_counting, count, sh, start_counter
from tests.support.recovery import (
    await_durable,
    checkpoints,
    connected,
    durable_checkpoint,
    post,
    recover,
    refusal,
)

NOTHING_DURABLE = (404, "no_durable_checkpoint")


def _create(daemon, **body):
    return connected(
        daemon.api.post("/v2/sandboxes", json={"timeout": 3600, **body}).raise_for_status().json()
    )


def _stored(daemon, *folders):
    return {
        name for folder in folders for _, _, names in os.walk(daemon.repository / folder) for name in names
    }


def _records(daemon):
    return _stored(daemon, "recovery", "index/lineage")


def _collect(daemon):
    """Deleting a snapshot makes the node collect garbage."""
    snapshot = (box := Sandbox.create()).create_snapshot()
    box.kill()
    assert daemon.api.delete(f"/templates/{snapshot.snapshot_id.partition(':')[0]}").is_success


def test_a_recovery_starts_from_the_last_durable_checkpoint_and_leaves_nothing(daemon):
    box = _create(
        daemon, metadata={"task": "7"}, envVars={"WHO": "me"}, network={"allowPublicTraffic": False}
    )
    blobs, route = _stored(daemon, "blobs"), f"/sandboxes/{box.sandbox_id}"
    start_counter(box)
    early = post(daemon, box, "checkpoints")
    assert (early["durability"], refusal(daemon, box, "recover")) == ("local", NOTHING_DURABLE)
    sh(box, "echo late > note")
    reached, late = count(box), durable_checkpoint(daemon, box)
    early = early["checkpointID"]
    assert refusal(daemon, box, "recover", checkpointID=early) == NOTHING_DURABLE
    post(daemon, box, f"checkpoints/{early}/durable")
    await_durable(daemon, box, early)  # the older one is uploaded last
    assert daemon.api.put(f"{route}/network", json={"allow_internet_access": False}).is_success
    eventually(lambda: b'"internet":false' in next(daemon.repository.glob("recovery/*/*")).read_bytes())

    def recover_once(_):
        return daemon.api.post(f"{route}/recover", headers={"Idempotency-Key": box.sandbox_id}).json()

    with ThreadPoolExecutor() as pool:
        first, repeat = pool.map(recover_once, range(2))
    assert first == repeat
    assert first["recoveredFrom"] == {"sandboxID": box.sandbox_id, "checkpointID": late}
    assert len(daemon.api.get("/v2/sandboxes").json()) == 2
    new = connected(first)
    assert sh(new, "cat note; echo $WHO").split() == ["late", "me"]
    assert_counting(new, reached)
    old, described = (daemon.api.get(f"/sandboxes/{each.sandbox_id}").json() for each in (box, new))
    for key in ("metadata", "network", "allowInternetAccess", "templateID"):
        assert described[key] == old[key]
    stored = b"".join(path.read_bytes() for path in daemon.repository.glob("recovery/*/*"))
    for key in ("envdAccessToken", "trafficAccessToken"):
        assert old[key] != described[key]
        assert not any(each[key].encode() in stored for each in (old, described))

    post(daemon, box, "rollback", checkpointID=early)
    rolled_back, source = recover(daemon, box)
    assert (source, sh(rolled_back, "ls")) == (early, "")
    rolled_back.kill()
    assert daemon.api.delete(f"{route}/checkpoints/{early}").is_success
    eventually(
        lambda: (
            early.encode() not in next(daemon.repository.glob(f"recovery/*/{box.sandbox_id}")).read_bytes()
        )
    )
    assert refusal(daemon, box, "recover") == NOTHING_DURABLE  # the one that is left was rolled back
    box.kill()
    assert refusal(daemon, box, "recover", checkpointID=late) == NOTHING_DURABLE

    # The new sandbox needs nothing of the old one, and knows its checkpoints by their old IDs too.
    assert [each["durability"] for each in checkpoints(daemon, new)] == ["durable"] * 2
    post(daemon, new, "rollback", checkpointID=early)
    assert sh(new, "ls") == ""
    again, _ = recover(daemon, new, checkpointID=late)
    assert sh(again, "cat note") == "late"
    assert _stored(daemon, "blobs") - blobs
    daemon.remove_everything()
    eventually(lambda: not _records(daemon) and _stored(daemon, "blobs") <= blobs)


def test_a_policy_keeps_one_checkpoint_and_skips_a_sandbox_that_has_not_run(daemon):
    def settled(sandbox, other_than=None):
        """The ID of its one checkpoint, once that is durable."""
        found = checkpoints(daemon, sandbox)
        is_settled = [(each["durability"], each["automatic"]) for each in found] == [("durable", True)]
        return is_settled and found[0]["checkpointID"] != other_than and found[0]["checkpointID"]

    box, latest = _create(daemon, durability={"onPause": True}), None
    route = f"/sandboxes/{box.sandbox_id}/durability"
    for turn in "12":
        sh(box.connect(), f"echo {turn} > turn")
        box.pause()
        latest = eventually(lambda: settled(box, latest))  # noqa: B023
    policy = {"onPause": True, "intervalSeconds": 1, "checkpoints": True}
    assert daemon.api.put(route, json=policy).is_success
    new, source = recover(daemon, box)
    assert (source, sh(new, "cat turn")) == (latest, "2")
    new.kill()

    [child] = (connected(each["sandbox"]) for each in post(daemon, box, "fork"))
    assert daemon.api.get(f"/sandboxes/{child.sandbox_id}/durability").json() == policy
    first = eventually(lambda: settled(child))
    eventually(lambda: settled(child, first))
    child.kill()
    assert settled(box) == latest  # it has been paused for two of its child's intervals

    assert post(daemon, box, "checkpoints")["durability"] == "uploading"
    assert post(daemon, box, "checkpoints", durable=False)["durability"] == "local"
    eventually(lambda: [each["durability"] for each in checkpoints(daemon, box)] == ["durable", "local"])
    assert daemon.api.put(
        f"/sandboxes/{box.sandbox_id}/paused-retention", json={"pausedRetentionSeconds": 1}
    ).is_success
    eventually(lambda: not _records(daemon))


def test_each_child_has_its_own_metadata_and_variables_and_bad_input_is_refused(daemon):
    box = _create(daemon, metadata={"a": "parent", "b": "parent"}, envVars={"A": "parent", "B": "parent"})
    for route, body, named in [
        ("fork", {"children": []}, "children"),
        ("fork", {"children": [{}] * 101}, "children"),
        ("fork", {"children": [{}], "count": 2}, "count"),
        ("fork", {"children": [{"envs": {"A": "1"}}]}, "envs"),
        ("fork", {"children": [{"envVars": {"A=": "1"}}]}, "envVars"),
        ("fork", {"durability": {"intervalSeconds": 0}}, "intervalSeconds"),
        ("fork", {"durability": {"interval": 5}}, "interval"),
        ("checkpoints", {"durable": "yes"}, "durable"),
        ("checkpoints", {"durability": "durable"}, "durability"),
        ("recover", {"pointID": "x"}, "pointID"),
        ("recover", {"metadata": {"a": "b"}}, "metadata"),
    ]:
        reply = daemon.api.post(f"/sandboxes/{box.sandbox_id}/{route}", json=body)
        assert (reply.status_code, named in reply.json()["message"]) == (400, True), (body, reply.text)
    assert daemon.api.put(f"/sandboxes/{box.sandbox_id}/durability", json={"pause": True}).status_code == 400
    assert refusal(daemon, box, "checkpoints/nothing/durable") == (404, "checkpoint_not_found")
    assert daemon.api.post("/sandboxes/not.an.id/recover").json()["error_code"] == NOTHING_DURABLE[1]
    assert (len(daemon.api.get("/v2/sandboxes").json()), checkpoints(daemon, box)) == (1, [])

    own = [{"metadata": {"a": "first"}, "envVars": {"A": "first"}}, {}]
    outcomes = post(daemon, box, "fork", children=own, metadata={"a": "fork"}, envVars={"A": "fork"})
    for outcome, expected in zip(outcomes, ("first", "fork"), strict=True):
        child = connected(outcome["sandbox"])
        assert child.get_info().metadata == {"a": expected, "b": "parent"}
        assert sh(child, "echo $A $B") == f"{expected} parent"


@pytest.mark.long
def test_an_upload_delays_nothing_and_carries_on_after_failures_and_restarts(new_daemon):
    daemon = new_daemon()
    box, doomed = (_create(daemon, durability={"onPause": True}) for _ in range(2))
    # A repository in a directory takes this lock for each write.
    with locked(daemon.repository / ".folders"):
        for turn in "1234":
            sh(box.connect(), f"echo {turn} > turn")
            box.pause()
        post(daemon, doomed, "checkpoints", durable=True)
        doomed.kill()
        eventually(lambda: [each["durability"] for each in checkpoints(daemon, box)] == ["uploading"] * 2)
        assert refusal(daemon, box, "recover") == NOTHING_DURABLE
        newest = checkpoints(daemon, box)[-1]["checkpointID"]
        daemon.stop(signal.SIGKILL)
    (obstacle := daemon.repository / "recovery").touch(exist_ok=False)
    daemon.start()
    assert "recovery" in eventually(lambda: checkpoints(daemon, box)[-1]["durabilityError"])

    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(
            daemon.api.get, f"/sandboxes/{box.sandbox_id}/checkpoints/{newest}?wait=600", timeout=600
        )
        restart = daemon.run_restart()
        assert restart.returncode == 0, restart.stderr
        assert waiting.result().json()["durability"] == "uploading"
    obstacle.unlink()
    await_durable(daemon, box, newest)
    assert sh(recover(daemon, box)[0], "cat turn") == "4"

    # A kill is remembered until the repository has heard of it.
    with locked(daemon.repository / ".swaps"):
        box.kill()
        assert refusal(daemon, box, "recover") == NOTHING_DURABLE
        daemon.stop(signal.SIGKILL)
    assert box.sandbox_id in _records(daemon)
    daemon.start()
    eventually(lambda: box.sandbox_id not in _records(daemon))


@pytest.mark.long
def test_a_shutdown_finishes_its_uploads_and_lost_files_spare_a_durable_checkpoint(new_daemon):
    daemon = new_daemon(SMALL_GUESTS)
    box = _create(daemon, durability={"onPause": True})
    first = post(daemon, box, "checkpoints")["checkpointID"]
    shared = set(daemon.layers.iterdir())
    sh(box, "echo later > note; sync")
    second = post(daemon, box, "checkpoints", durable=True)["checkpointID"]
    await_durable(daemon, box, second)
    only_in_second = max(set(daemon.layers.iterdir()) - shared, key=lambda path: path.stat().st_blocks)
    post(daemon, box, "rollback", checkpointID=first)
    daemon.stop()
    [record] = (path for path in (daemon.repository / "recovery").rglob("*") if path.is_file())
    assert [each["automatic"] for each in json.loads(record.read_bytes())["checkpoints"]] == [False, True]

    only_in_second.unlink()
    daemon.start()
    post(daemon, box, "rollback", checkpointID=second)
    assert sh(box, "cat note") == "later"


@pytest.mark.long
def test_a_checkpoint_with_a_corrupt_layer_fails_to_become_durable(daemon, box):
    id = post(daemon, box, "checkpoints")["checkpointID"]
    box.pause()
    layer = max(daemon.layers.iterdir(), key=lambda path: path.stat().st_size)
    eventually(lambda: os.listxattr(layer))  # its checksum
    for path in daemon.layers.iterdir():
        with path.open("ab") as file:
            file.write(b"extra")
    post(daemon, box, f"checkpoints/{id}/durable")
    ended = daemon.api.get(f"/sandboxes/{box.sandbox_id}/checkpoints/{id}?wait=50").json()
    assert (ended["durability"], "corrupt" in ended["durabilityError"]) == ("failed", True)
    assert refusal(daemon, box, "recover") == NOTHING_DURABLE
    assert len(daemon.take_errors()) == 1


@pytest.mark.long
def test_durable_checkpoints_outlast_their_node_for_the_retention_only(new_daemon, tmp_path):
    retention = 45
    daemon = new_daemon({**SMALL_GUESTS, "orchestrator.recovery_retention_secs": retention})
    box = _create(daemon)
    daemon.forget_idle()
    blobs = _stored(daemon, "blobs")
    sh(box, "echo kept > note")
    id = durable_checkpoint(daemon, box)
    box.pause()
    time.sleep(1.2 * retention)  # only its node's renewals keep the record now
    daemon.stop()
    shutil.move(records := daemon.records.parent, tmp_path / "lost")
    daemon.start()
    new, _ = recover(daemon, box)
    assert sh(new, "cat note") == "kept"
    new.kill()

    eventually(
        lambda: (
            time.time()
            > next(daemon.repository.glob(f"recovery/*/{box.sandbox_id}")).stat().st_mtime + 1.2 * retention
        ),
        2 * retention,
    )
    assert refusal(daemon, box, "recover") == NOTHING_DURABLE
    _collect(daemon)
    eventually(lambda: not _records(daemon) and _stored(daemon, "blobs") <= blobs)

    # The node comes back after all, and uploads the checkpoint again.
    daemon.stop()
    shutil.rmtree(records)
    shutil.move(tmp_path / "lost", records)
    daemon.start()
    eventually(lambda: box.sandbox_id in _records(daemon))
    await_durable(daemon, box, id)
    assert sh(recover(daemon, box)[0], "cat note") == "kept"


def test_a_recovery_mounts_the_same_volume_as_it_is_now(daemon):
    volume = Volume.create("recovered")
    box = Sandbox.create(timeout=3600, volume_mounts={"/mnt/data": volume})
    sh(box, "echo early > /mnt/data/file; cat /mnt/data/file")
    durable_checkpoint(daemon, box)
    sh(box, "echo later >> /mnt/data/file")
    new, _ = recover(daemon, box)
    assert sh(new, "echo new >> /mnt/data/file; cat /mnt/data/file").split() == ["early", "later", "new"]
    assert volume.read_file("/file").split() == ["early", "later", "new"]
