"""While a guest's read waits for S3, all else works, and a timeout is not blamed on the guest."""

import random
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from e2b import Sandbox

from aenvd.client import Branches, Client, PlatformError
from tests.support.daemon import KEY, NO_SPARE_SANDBOXES, SMALL_GUESTS, TIMEOUT, eventually
from tests.support.guest.actions import assert_counting, count, sh, start_counter
from tests.support.guest.runs import grade, outcome, run
from tests.support.images import SMALL, build, busybox, digest, entry, publish, tar
from tests.support.servers.relay import Relay, serving
from tests.support.servers.services import oss_settings
from tests.support.skips import skip_if_disk_waits_block_the_vmm

_chance = random.Random(1)
_HELD = b"replies with this are held"
# Only the middle of this file has the marker, so no held chunk contains part of another file.
_SLOW = b"".join(
    (_HELD if 256 <= number < 384 else b"").ljust(32) + _chance.randbytes(4064) for number in range(640)
)
_FILES = {"slow": _SLOW, "other": _chance.randbytes(1 << 20), "www/index.html": b"served"}
_DEFERRED = "a pause deferred reads"


class _SelectiveRelay(Relay):
    def __init__(self, port):
        super().__init__(port)
        self.released, self.holding = threading.Event(), threading.Event()

    def meddle(self, data, is_reply, connection):
        if is_reply and _HELD in data:
            self.holding.set()
            self.released.wait()
        return data


def _checksum(box, name):
    return f"sha256:{sh(box, f'sha256sum < {name}').split()[0]}"


def _start_slow_read(relay, box, how):
    relay.holding.clear()
    command = f"dd if=/slow {how} | sha256sum > /dev/shm/draft && mv /dev/shm/draft /dev/shm/sum"
    box.commands.run(command, background=True, timeout=0)
    eventually(relay.holding.is_set)
    # Read-ahead may reach the held chunk before the guest does, so wait until the guest has a read in flight.
    eventually(
        lambda: (
            sh(box, "cat /sys/block/vda/inflight; sleep 1; cat /sys/block/vda/inflight")
            .split()[::2]
            .count("0")
            == 0
        )
    )


def _assert_read_whole(box):
    eventually(lambda: box.files.exists("/dev/shm/sum"))
    assert f"sha256:{box.files.read('/dev/shm/sum').split()[0]}" == digest(_SLOW)


def _hold_back(daemon, relay):
    for chunk in (daemon.home / "snapshot-local-cache/chunks").glob("?/*"):
        if _HELD in chunk.read_bytes():
            chunk.unlink()
    relay.released.clear()


@pytest.fixture(scope="module")
def bucket(s3):
    with serving(_SelectiveRelay(s3.port)) as relay:
        yield relay, s3.new_repository(relay.port)


@pytest.fixture
def remote(bucket, registry, new_daemon):
    """A daemon with a sandbox whose image is in S3, and the relay that holds back one of its files."""
    relay, repository = bucket
    relay.released.set()
    daemon = new_daemon({**oss_settings(repository), **SMALL_GUESTS})
    image = publish(registry, "slow", busybox(), tar(*(entry(*file) for file in _FILES.items())))
    build(daemon, "slow", SMALL, fromImage=image)
    _hold_back(daemon, relay)
    yield daemon, Sandbox.create("slow", timeout=3600), relay
    relay.released.set()


def test_a_waiting_read_holds_up_no_request_port_or_pause(remote):
    daemon, box, relay = remote
    skip_if_disk_waits_block_the_vmm(daemon)
    box.commands.run("httpd -f -p 8000 -h /www", background=True, timeout=0)
    start_counter(box)
    _start_slow_read(relay, box, "bs=64k")

    assert _checksum(box, "/other") == digest(_FILES["other"])
    assert sh(box, "echo written > /new; fsync /new || sync; cat /new") == "written"
    port = {"E2b-Sandbox-Id": box.sandbox_id, "E2b-Sandbox-Port": "8000"}
    assert httpx.get(daemon.url, headers=port, timeout=TIMEOUT).text == "served"
    reached = count(box)
    assert not box.files.exists("/dev/shm/sum")
    assert box.pause()
    assert _DEFERRED in daemon.log_path.read_text()

    # The pause left placeholders in memory. Every sandbox that starts from it must see the real sectors.
    relay.released.set()
    checkpoint = Branches(box).checkpoint()
    _assert_read_whole(box.connect(timeout=3600))
    assert_counting(box, reached)
    route, source = f"/sandboxes/{box.sandbox_id}/snapshots", {"checkpointID": checkpoint.id}
    _assert_read_whole(Sandbox.create(daemon.api.post(route, json=source).json()["snapshotID"]))
    daemon.restart()
    Branches(box).rollback(checkpoint)
    _assert_read_whole(box)
    box.pause()
    assert _checksum(box.connect(), "/slow") == digest(_SLOW)


def test_a_pause_that_fails_after_deferring_leaves_the_guest_whole(remote):
    daemon, box, relay = remote
    skip_if_disk_waits_block_the_vmm(daemon)
    # These reads cover only parts of pages.
    _start_slow_read(relay, box, "bs=1536 iflag=direct")
    aside = daemon.layers.rename(daemon.layers.with_name("aside"))
    with ThreadPoolExecutor() as pool:
        try:
            pausing = pool.submit(daemon.api.post, f"/sandboxes/{box.sandbox_id}/pause")
            eventually(lambda: _DEFERRED in daemon.log_path.read_text())
        finally:
            relay.released.set()
        try:
            assert pausing.result().status_code == 500
        finally:
            aside.rename(daemon.layers)
    errors = daemon.take_errors()  # the daemon's check of free space may also have found the folder missing
    assert sum("request failed" in error for error in errors) == 1
    assert all("No such file" in error for error in errors)
    _assert_read_whole(box)
    box.pause()
    assert _checksum(box.connect(), "/slow") == digest(_SLOW)


def test_a_run_or_a_grade_that_times_out_waiting_for_the_store_is_the_platforms_fault(remote):
    daemon, box, _ = remote
    assert run(daemon, box, "cat /other > /dev/null; sleep 600", timeout=3)["ended"] == "timeout"
    stalled = ("platform", None, "storage_stalled", "")
    assert outcome(grade(daemon, box, "sha256sum /slow", paths=["/www"], timeout=10)) == stalled
    assert outcome(run(daemon, box, "sha256sum /slow", timeout=10)) == stalled


@pytest.mark.slow
def test_a_grade_whose_report_waits_for_the_store_is_the_platforms_fault(remote):
    daemon, box, _ = remote
    assert grade(daemon, box, "true", paths=["/www"], collect=["/slow"])["cause"] == "storage_stalled"


@pytest.mark.slow
def test_a_start_that_times_out_waiting_for_the_store_is_the_platforms_fault(bucket, registry, new_daemon):
    relay, repository = bucket
    relay.released.set()
    daemon = new_daemon({**oss_settings(repository), **SMALL_GUESTS, **NO_SPARE_SANDBOXES})
    # An image's first boot reads /etc/passwd.
    accounts = b"root:x:0:0::/root:/bin/sh\n" + _SLOW[160 << 12 : 257 << 12] + _SLOW[-96 << 12 :]
    image = publish(registry, "accounts", busybox(), tar(entry("etc/passwd", accounts)))
    daemon.api.post("/sandboxes-cold", json={"image": image}).raise_for_status()
    daemon.remove_everything()
    daemon.settings["envd.init_timeout_secs"] = 20
    daemon.restart()
    _hold_back(daemon, relay)
    try:
        with Client(daemon.url, KEY) as client, pytest.raises(PlatformError, match="storage") as raised:
            client.create(f"docker://{image}")
    finally:
        relay.released.set()
    assert (raised.value.status, raised.value.code) == (502, "node_stalled")
