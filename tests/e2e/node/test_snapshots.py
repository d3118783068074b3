"""Snapshots and forks, and what they cost."""

import re
import time
from pathlib import Path

import pytest
from e2b import Sandbox, SandboxException, Template

from tests.support import readme
from tests.support.daemon import VMM, eventually, stored_bytes
from tests.support.guest.actions import (
    assert_counting,
    count,
    read_from_disk,
    sh,
    start_counter,
    write_random,
)
from tests.support.prepare import firecracker_version


def test_the_readme_example(daemon):
    readme.assert_example_worked(readme.run_example())


def test_each_fork_has_its_own_identity_and_entropy(daemon, box):
    family = [box, *box.fork(count=4)]
    probe = "echo $E2B_SANDBOX_ID; cat /run/aenv/sandbox-id /etc/machine-id; od -An -N16 -tx8 /dev/urandom"
    answers = [sh(sandbox, probe).splitlines() for sandbox in family]
    assert [answer[:2] for answer in answers] == [[sandbox.sandbox_id] * 2 for sandbox in family]
    assert [len(set(column)) for column in zip(*answers, strict=True)] == [5] * 4

    with daemon.envd(box) as parent:
        assert parent.get("/envs").status_code == 200
        assert parent.get("/envs", headers={"E2b-Sandbox-Id": family[1].sandbox_id}).status_code == 401


def test_a_fork_outlives_its_parent_and_can_be_forked(box):
    checksum = write_random(box, "data", 2)
    start_counter(box)
    [child] = box.fork()
    box.kill()
    [grandchild] = child.fork()
    child.kill()
    grandchild.pause()
    grandchild.connect()
    assert_counting(grandchild)
    assert read_from_disk(grandchild, "cksum < data") == checksum


def test_the_clock_is_right_after_a_resume(box):
    box.pause()
    time.sleep(3)
    box.connect()
    before = time.time()
    assert before - 1 <= float(sh(box, "date +%s.%N")) <= time.time() + 1


def test_a_second_snapshot_of_an_idle_guest_stores_little(daemon):
    box = Sandbox.create(timeout=3600, memory_mb=1024)
    assert box.get_info().memory_mb == 1024
    write_random(box, "/dev/shm/busy", 48)
    start = stored_bytes(daemon.repository)
    box.create_snapshot()
    assert 48 << 20 < stored_bytes(daemon.repository) - start < 80 << 20
    if VMM == "firecracker" and firecracker_version() < (1, 13):
        box.create_snapshot()  # the first save that hashes pages has no earlier hashes, and stores them all
    earlier = stored_bytes(daemon.repository)
    box.create_snapshot()
    assert 0 < stored_bytes(daemon.repository) - earlier < 16 << 20


def test_a_pause_and_its_forks_store_only_what_changed(daemon, box):
    for sandbox in (*box.fork(count=3), box):
        sandbox.pause()
    assert stored_bytes(daemon.layers) < 32 << 20


def test_forks_share_their_parents_pages(daemon, box):
    write_random(box, "/dev/shm/shared", 64)
    parent = daemon.vmm_pids()
    for child in box.fork(count=2):
        sh(child, "cksum /dev/shm/shared")
    for pid in set(daemon.vmm_pids()) - set(parent):
        mappings = re.split(r"\n(?=[0-9a-f]+-)", Path(f"/proc/{pid}/smaps").read_text())
        of_guest = "".join(each for each in mappings if re.match(r".*(/memory|/layers/\w+)\n", each))
        kib = {
            name: sum(map(int, re.findall(rf"{name}:\s+(\d+)", of_guest)))
            for name in ("Shared_Clean", "Shared_Dirty", "Anonymous")
        }
        assert kib["Shared_Clean"] + kib["Shared_Dirty"] > 64 << 10
        assert kib["Anonymous"] < 32 << 10


@pytest.mark.slow
def test_deep_stacks_are_compacted_while_the_guest_runs(daemon, box):
    start_counter(box)
    for number in range(40):
        sh(box, f"echo {number} >> numbers; sync")
        Sandbox.delete_snapshot(box.create_snapshot().snapshot_id)
    # Without compaction, there would be 40 disk layers and 40 memory layers.
    eventually(lambda: len(list(daemon.layers.iterdir())) < 70)
    expected = [str(number) for number in range(40)]
    assert read_from_disk(box, "cat numbers").split() == expected
    box.pause()
    box.connect()
    assert_counting(box)
    assert read_from_disk(box, "cat numbers").split() == expected


def test_snapshots_are_listed_in_pages_and_deleted(daemon, box):
    other = Sandbox.create()
    made = [sandbox.create_snapshot().snapshot_id for sandbox in (box, other, box)]
    pages = Sandbox.list_snapshots(limit=2)
    assert [[each.snapshot_id for each in pages.next_items()] for _ in range(2)] == [made[:0:-1], made[:1]]
    assert not pages.has_next
    assert [each.snapshot_id for each in other.list_snapshots().next_items()] == [made[1]]
    assert Sandbox.delete_snapshot(made[0])
    assert not Sandbox.delete_snapshot(made[0])
    with pytest.raises(SandboxException, match="was not found"):
        Sandbox.create(made[0])


def test_a_name_points_at_its_latest_snapshot(box):
    for version in ("1", "2"):
        box.files.write("version", version)
        assert box.create_snapshot("team/app").snapshot_id == "team/app:default"
        box.create_snapshot(f"team/app:v{version}")
    found = {name: Sandbox.create(name).files.read("version") for name in ("team/app", "team/app:v1")}
    assert found == {"team/app": "2", "team/app:v1": "1"}


def test_a_snapshot_that_loses_its_tag_stays_until_it_is_deleted(daemon, box):
    def take(name, version):
        box.files.write("version", version)
        return daemon.api.post(f"/sandboxes/{box.sandbox_id}/snapshots", json={"name": name}).json()[
            "buildID"
        ]

    def listed():
        return {each["buildID"]: each["tags"] for each in daemon.api.get("/templates/work/builds").json()}

    first, second, third = take("work:mon", "1"), take("work:tue", "2"), take("work:tue", "3")
    Template.assign_tags("work:tue", ["mon"])
    assert listed() == {first: [], second: [], third: ["mon", "tue"]}
    assert Sandbox.create(f"work:{first}").files.read("version") == "1"
    assert daemon.api.delete(f"/templates/work:{third}").status_code == 400  # the others would go too

    Template.assign_tags(f"work:{second}", ["back"])
    assert Sandbox.create("work:back").files.read("version") == "2"
    assert daemon.api.get("/templates/work:tue").json()["buildID"] == third
    assert daemon.api.get("/templates/work:never").status_code == 404
    counts = [
        len(daemon.api.get(f"/v2/sandboxes?template=work{tag}").json()) for tag in ("", ":back", ":tue")
    ]
    assert counts == [2, 1, 0]
    assert Sandbox.delete_snapshot("work:back") and Sandbox.delete_snapshot(f"work:{first}")
    assert listed() == {third: ["mon", "tue"]}


def test_a_fork_and_a_resume_apply_their_options_or_refuse_them(daemon):
    parent = Sandbox.create(metadata={"run": "1", "role": "parent"}, envs={"A": "1", "B": "1"})
    route = f"/sandboxes/{parent.sandbox_id}"
    asked = {"metadata": {"role": "child"}, "envVars": {"B": "2"}, "autoPause": False}
    [made] = daemon.api.post(f"{route}/fork", json=asked).json()
    child = Sandbox.connect(made["sandbox"]["sandboxID"])
    assert child.get_info().metadata == {"run": "1", "role": "child"}
    assert parent.get_info().metadata["role"] == "parent"

    def on_timeout():
        return daemon.api.get(f"/sandboxes/{child.sandbox_id}").json()["lifecycle"]["onTimeout"]

    assert on_timeout() == "kill"
    child.pause()
    assert daemon.api.post(f"/sandboxes/{child.sandbox_id}/resume", json={"autoPause": True}).is_success
    assert [sh(each, "echo $A$B") for each in (parent, child)] == ["11", "12"]
    child.set_timeout(0)
    eventually(lambda: child.get_info().state == "paused")

    for target, key, value in (
        (f"{route}/fork", "memoryMB", 2048),
        (f"{route}/fork", "volumeMounts", [{"name": "a", "path": "/a"}]),
        (f"{route}/connect", "envVars", {"A": "3"}),
        ("/v2/sandboxes", "diskSizeMB", 65536),
    ):
        reply = daemon.api.post(target, json={key: value})
        assert (reply.status_code, key in reply.json()["message"]) == (400, True)


def test_deleting_a_snapshot_frees_it_only_when_its_sandboxes_have_gone(daemon, box):
    start = stored_bytes(daemon.repository)
    checksum = write_random(box, "data", 16)
    start_counter(box)
    saved, reached = box.create_snapshot(), count(box)
    box.kill()
    copy = Sandbox.create(saved.snapshot_id)
    copy.pause()
    assert Sandbox.delete_snapshot(saved.snapshot_id)
    copy.connect()
    eventually(lambda: count(copy) > reached)
    assert read_from_disk(copy, "cksum < data") == checksum

    last = copy.create_snapshot()
    copy.kill()
    Sandbox.delete_snapshot(last.snapshot_id)
    eventually(lambda: stored_bytes(daemon.repository) < start + (1 << 20))


def test_a_disk_only_snapshot_holds_unsynced_writes_and_no_process(box):
    box.files.write("note", "kept")
    start_counter(box)
    copy = Sandbox.create(box.create_snapshot(mode="filesystem").snapshot_id)
    assert (copy.files.read("note"), copy.commands.list()) == ("kept", [])
    assert_counting(box)
