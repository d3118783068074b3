"""Sandboxes whose layers are in S3 or in a registry, and come on demand."""

import json
import os
import random
import shutil
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
from attrs import asdict
from e2b import Sandbox, SandboxException

from aenvd.snap.remote.cache import ChunkCache
from aenvd.snap.repo.blobs import blob_key
from tests.support import readme
from tests.support.daemon import eventually, stored_bytes
from tests.support.guest.actions import assert_counting, count, read_from_disk, sh, start_counter
from tests.support.images import SMALL, build, busybox, cold, digest, entry, publish, put_image, tar
from tests.support.overlaybd import marks, zfile
from tests.support.prepare import PYTHON_IMAGE
from tests.support.servers.hosted_s3 import Alibaba, Ceph, Google, hosted
from tests.support.servers.relay import Relay, serving
from tests.support.servers.services import PASSWORD, USERNAME, oss_settings, password_auth, running_registry

CACHE_LIMIT = 16 << 20
FILES = {f"data{number}": random.Random(number).randbytes(8 << 20) for number in range(5)}


def _checksums(sandbox, *names):
    return [
        f"sha256:{line.split()[0]}" for line in sh(sandbox, f"cd /; sha256sum {' '.join(names)}").splitlines()
    ]


@pytest.fixture(scope="module")
def bucket(s3):
    with serving(Relay(s3.port)) as relay:
        yield relay, s3.new_repository(relay.port)


@pytest.fixture
def node(bucket, new_daemon):
    """Starts a daemon on the bucket, with an empty cache."""

    def start(**cache):
        small = {"machine.vcpu_count": 1, "machine.mem_size_mib": 256}
        limits = {f"image.cache.remote_blocks.{key}": value for key, value in cache.items()}
        return new_daemon({**oss_settings(bucket[1]), **small, **limits})

    yield start
    bucket[0].down = False
    bucket[0].flowing.set()


@pytest.fixture
def image(registry):
    return publish(
        registry, "large", busybox(), tar(*(entry(*file) for file in FILES.items())), packer="plain"
    )


@pytest.mark.long
def test_a_second_node_reads_only_what_it_touches_within_its_limit(node, bucket, image, registry):
    relay, first = bucket[0], node()
    build(first, "large", SMALL, fromImage=image)
    box = Sandbox.create("large")
    start_counter(box)
    reached, saved = count(box), box.create_snapshot().snapshot_id
    box.kill()

    second = node(max_size_gb=CACHE_LIMIT / (1 << 30))
    cache, fetched, pulls = second.home / "snapshot-local-cache", relay.received, registry.requests()
    box = Sandbox.create(saved, timeout=3600)
    assert_counting(box, reached)
    assert _checksums(box, *FILES) == list(map(digest, FILES.values()))
    assert relay.received - fetched > 2 * CACHE_LIMIT
    assert CACHE_LIMIT // 2 < stored_bytes(cache) <= CACHE_LIMIT + 4096
    box.pause()
    assert_counting(box.connect(), reached)

    assert "Converting" not in "".join(build(second, "again", SMALL, fromImage=image)["logs"])
    assert digest(busybox()) not in registry.requests().removeprefix(pulls)


@pytest.mark.long
@pytest.mark.timeout(3600)
def test_the_readme_example_runs_from_an_image_that_is_read_on_demand(node, registry):
    layer = (PYTHON_IMAGE / "layer.tar").read_bytes()
    first, image = node(), publish(registry, "python", layer, packer="plain")
    built = build(first, "python", SMALL, fromImage=image)
    first.stop()

    daemon = node()
    names = readme.run_example("python")
    # All the sandboxes map the same file for the template's memory, except one that maps the snapshot's.
    images = Counter(os.stat(f"/proc/{pid}/root/memory").st_ino for pid in daemon.vmm_pids())
    assert sorted(images.values()) == [1, 17]
    readme.assert_example_worked(names)
    route = f"/templates/{built['templateID']}/builds/{built['buildID']}/layers"
    disk = [each for each in daemon.api.get(route).json()["layers"] if each["kind"] == "disk"]
    assert 0 < sum(each["cachedBytes"] for each in disk) < len(layer) / 2


@pytest.mark.slow
def test_a_start_is_prefetched_and_a_store_that_stalls_loses_nothing(node, s3, bucket, image):
    relay, daemon = bucket[0], node(stall_limit_secs=12)
    built = build(daemon, "large", SMALL, fromImage=image)
    daemon.stop()
    shutil.rmtree(daemon.home / "snapshot-local-cache")
    daemon.start()
    box = Sandbox.create("large", timeout=3600)
    # The prefetched chunks include those that a first command reads, though this sandbox has run no command.
    records = (
        s3.client.get_object(Bucket="tests", Key=key)["Body"] for key in s3.sizes(bucket[1], "derived/")
    )
    [variant] = [
        each["snapshot"] for each in map(json.load, records) if each.get("owner") == built["buildID"]
    ]
    wanted = [f"{name} {chunk}" for name, chunks in variant["prefetch"].items() for chunk in chunks]
    assert len(wanted) > 10
    eventually(lambda: all(map(ChunkCache(daemon.home / "snapshot-local-cache/chunks", 0).has, wanted)))
    bystander = Sandbox.create("large", timeout=3600)
    assert sh(bystander, "echo before > /file; sync; cat /file") == "before"

    _checksums(box, "data0")
    with ThreadPoolExecutor() as pool:
        relay.down = True
        reading = pool.submit(_checksums, box, "data1")
        with pytest.raises(SandboxException, match="in bucket tests"):
            bystander.create_snapshot()
        assert not reading.done()
        relay.down = False
        assert reading.result() == [digest(FILES["data1"])]
    assert read_from_disk(bystander, "cat /file 2>&1; true").endswith("before")
    assert len(daemon.take_errors()) == 1

    # A read that stalls past the limit stops the sandbox, with the cause "storage". The guest never sees the
    # read fail.
    sh(box, "echo synced > /kept; sync")
    relay.flowing.clear()
    box.commands.run("cat /data2 > /dev/null || (touch /failed; sync)", background=True)
    eventually(lambda: daemon.stops(box) == ["storage"])
    assert "stalled for 12 s" in daemon.api.get(f"/sandboxes/{box.sandbox_id}").json()["lastStop"]["detail"]
    relay.flowing.set()
    box.connect(on_resume="reboot")
    assert sh(box, "cat /kept; ls /failed 2>/dev/null; true") == "synced"
    assert _checksums(box, "data2") == [digest(FILES["data2"])]


@pytest.mark.slow
def test_compressed_overlaybd_images_run_from_the_registry(daemon, registry, image, tmp_path):
    id = build(daemon, "source", SMALL, fromImage=image)["templateID"]
    [manifest] = json.loads((daemon.repository / "templates" / id[:2] / id).read_text())["builds"].values()
    empty, shell, data = (
        daemon.repository / blob_key(layer["name"]) for layer in manifest["disks"][0]["layers"]
    )
    blobs = [
        empty.read_bytes(),
        tar(entry("commit", zfile(shell.read_bytes(), "zstd"))),
        zfile(data.read_bytes()),
    ]
    put_image(registry, "accelerated", blobs, list(map(digest, blobs)), marks=marks)
    cache = daemon.home / "snapshot-local-cache/chunks"
    before = stored_bytes(cache)

    assert _checksums(cold(daemon, f"{registry.host}/accelerated"), "data3") == [digest(FILES["data3"])]
    assert 8 << 20 < stored_bytes(cache) - before < 24 << 20

    # aenvd stores no registry credentials, so it copies a private image, which then runs without its
    # registry.
    with running_registry(tmp_path, registry.storage, password_auth(tmp_path)) as private:
        login = {"type": "registry", "username": USERNAME, "password": PASSWORD}
        build(daemon, "private", SMALL, fromImage=f"{private.host}/accelerated", fromImageRegistry=login)
    assert _checksums(Sandbox.create("private"), "data4") == [digest(FILES["data4"])]

    put_image(registry, "baseless", [b"x" * 9000], [digest(b"x")], marks=marks)
    reply = daemon.api.post("/sandboxes-cold", json={"image": f"{registry.host}/baseless"})
    assert (reply.status_code, "no overlaybd trailer" in reply.json()["message"]) == (400, True)


@pytest.fixture(params=[Alibaba, Ceph, Google])
def hosted_store(request, s3):
    with hosted(request.param(s3)) as settings:
        yield oss_settings({key: value for key, value in asdict(settings).items() if value})


@pytest.mark.long
def test_a_template_is_built_twice_and_deleted_at_a_hosted_store(hosted_store, new_daemon, registry):
    daemon = new_daemon(hosted_store)
    for version in ("one", "two"):
        image = publish(registry, "versioned", busybox(), tar(entry("version", version.encode())))
        build(daemon, "app", SMALL, fromImage=image)
    assert sh(Sandbox.create("app"), "cat /version") == "two"
    assert daemon.api.delete("/templates/app").status_code == 204
    assert daemon.api.get("/templates/app").status_code == 404
