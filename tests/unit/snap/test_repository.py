"""The repository's guarantees, each tested on a directory and on S3."""

import os
import shlex
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import trio

from aenvd._util.clock import now
from aenvd.config.schema import BackendConfig, Config, OssConfig, SnapshotConfig
from aenvd.errors import Conflict, DataLost, SetupError, StorageError
from aenvd.sandbox.template.lookup import delete_from_catalog
from aenvd.snap.format.manifest import Disk, Snapshot
from aenvd.snap.remote.sources import Sources
from aenvd.snap.repo import gc
from aenvd.snap.repo.backends.objects import DirectoryStore
from aenvd.snap.repo.backends.s3 import S3Store
from aenvd.snap.repo.blobs import Blobs, blob_key, hash_file
from aenvd.snap.repo.catalog import Catalog, Derived, derived_key
from aenvd.snap.repo.gc import Collector
from aenvd.snap.repo.layout import BLOBS
from aenvd.snap.repo.recovery import RecoveryContents, RecoveryRecords
from aenvd.snap.store.store import Store


@pytest.fixture(params=["posix_fs", "oss"])
def sources(request, tmp_path):
    oss = OssConfig(**request.getfixturevalue("s3").new_repository()) if request.param == "oss" else None
    sources = Sources(
        Config(
            home_path=str(tmp_path), snapshot=SnapshotConfig(request.param), backend=BackendConfig(oss=oss)
        )
    )
    sources.objects.check()
    return sources


@pytest.fixture
def objects(sources):
    return sources.objects


def _in_parallel(function, items):
    with ThreadPoolExecutor(8) as pool:
        return list(pool.map(function, items))


def _snapshot(*blobs):
    return Snapshot((Disk(blobs, 1 << 20),))


def _stored(objects, folder, content=None):
    (path := folder / os.urandom(8).hex()).write_bytes(content or os.urandom(100))
    hashed = hash_file(path)
    Blobs(objects, "writer").upload(path, hashed)
    return hashed.blob


def _blobs_left(objects):
    return {key for key, _ in objects.list(BLOBS)}


def test_objects(objects, tmp_path):
    assert (objects.get("a/b"), objects.exists("a/b")) == (None, False)
    with pytest.raises(DataLost):
        objects.read("a/b", 0, 1)
    (tmp_path / "large").write_bytes(content := os.urandom(1 << 20) * 33)
    objects.put_file("a/b", tmp_path / "large")
    assert objects.read("a/b", 32 << 20, 10) == content[:10]
    objects.get_file("a/b", tmp_path / "back")
    assert (tmp_path / "back").read_bytes() == content
    objects.delete("a/b")
    objects.delete("a/b")
    assert list(objects.list("a/")) == []


def test_a_directory_loses_the_drafts_that_a_crash_left(tmp_path):
    DirectoryStore(tmp_path).put("a/b", b"kept")
    (tmp_path / ".drafts/.draft-0").write_bytes(b"half written")
    DirectoryStore(tmp_path).check()
    assert [path.name for path in tmp_path.glob("*/*")] == ["b"]


def test_listings_are_in_order_from_any_point(objects):
    keys = sorted(f"list/{a:x}/{b:x}/{c:02x}-x" for a in (1, 10) for b in range(3) for c in range(25))
    _in_parallel(lambda key: objects.put(key, b""), [*keys, "listed/other"])
    assert [key for key, _ in objects.list("list/")] == keys
    for start in (0, 24, 30, 74, 149):
        assert [key for key, _ in objects.list("list/", keys[start])] == keys[start + 1 :]


def test_of_writers_at_one_version_exactly_one_wins(objects):
    version = None
    for round in range(10):
        won = _in_parallel(lambda n, v=version, r=round: objects.swap("key", v, b"%d %d" % (r, n)), range(8))
        assert sum(won) == 1
        content, version = objects.get("key")
        assert content == b"%d %d" % (round, won.index(True))
    objects.delete("key")
    assert not objects.swap("key", version, b"late")


def test_writers_to_one_name_lose_nothing(objects, tmp_path):
    catalog, builds = Catalog(objects), [_snapshot(_stored(objects, tmp_path)) for _ in range(16)]
    _in_parallel(lambda build: catalog.commit(build, "template", "team/app", (f"t{build.id}",)), builds)
    assert catalog.find("team/app").builds == {build.id: build for build in builds}
    assert [template.name for _, template in catalog.scan("template")] == ["team/app"]
    with pytest.raises(Conflict):
        catalog.commit(builds[0], "snapshot", "team/app", ("default",))


async def test_two_nodes_that_derive_one_thing_adopt_the_same(sources, tmp_path):
    results, making = [], []

    async def derive(node):
        store = Store(tmp_path / node, sources, node)
        lease = store.lease()

        async def make():
            making.append(node)
            while len(making) < 2:  # noqa: ASYNC110
                await trio.sleep(0.01)
            store.local.path(name := lease.new_name()).write_bytes(node.encode())
            return _snapshot(await store.local.blob(name))

        results.append(await store.derived.get_or_make(derived_key("image"), lease, make))

    async with trio.open_nursery() as nodes:
        nodes.start_soon(derive, "one")
        nodes.start_soon(derive, "two")
    assert results[0] == results[1]


def test_the_collector_keeps_exactly_what_is_referred_to(objects, tmp_path, monkeypatch):
    names = "built pinned variant step recent stale orphan loose"
    blobs = {name: _stored(objects, tmp_path) for name in names.split()}
    catalog, build = Catalog(objects), _snapshot(blobs["built"])
    template = catalog.commit(build, "template", "kept", ("default",))
    Blobs(objects, "node").pin([blobs["pinned"].name])
    for name, keeper in {
        "step": {"owner": blobs["variant"].name},
        "variant": {"owner": build.id},
        "recent": {"kept_until": now() + timedelta(hours=1)},
        "stale": {"kept_until": now()},
        "orphan": {"owner": blobs["orphan"].name},
    }.items():
        catalog.put_derived(derived_key(name), Derived(_snapshot(blobs[name]), **keeper), None)
    objects.put("uploads/files-a/archive", b"")

    def left():
        Collector(objects, "collector").run()
        return {name for name, blob in blobs.items() if objects.exists(blob_key(blob.name))}

    assert left() == {"built", "pinned", "variant", "step", "recent"}
    assert objects.exists("uploads/files-a/archive")
    catalog.delete(template)
    monkeypatch.setattr(gc, "RETENTION_SECONDS", -2)
    assert left() == {"pinned", "recent"}
    assert not objects.exists("uploads/files-a/archive")
    assert len(list(objects.list("derived/"))) == 1


def test_a_build_that_loses_its_tags_is_kept_for_a_time(objects, tmp_path, monkeypatch):
    catalog, blobs = Catalog(objects), [_stored(objects, tmp_path) for _ in range(4)]
    builds = list(map(_snapshot, blobs))
    catalog.commit(builds[0], "snapshot", "work", ("default",))
    catalog.put_derived(derived_key("variant"), Derived(builds[3], owner=builds[0].id), None)
    catalog.commit(builds[1], "snapshot", "work", ("default",))
    assert catalog.untagged(catalog.find("work"))[0].kept_until - now() > timedelta(days=6, hours=23)
    monkeypatch.setattr("aenvd.snap.repo.catalog.UNTAGGED_KEPT", timedelta(0))
    template = catalog.commit(builds[2], "snapshot", "work", ("default",))

    def left():
        Collector(objects, "collector").run()
        return [objects.exists(blob_key(blob.name)) for blob in blobs]

    assert left() == [True, False, True, True]
    assert [catalog.with_untagged(template, build.id).build(build.id) for build in builds[:2]] == [
        builds[0],
        None,
    ]
    assert catalog.delete_tag(template, "default") is None
    assert (left(), catalog.find("work")) == ([False] * 4, None)
    monkeypatch.setattr(gc, "RETENTION_SECONDS", -2)
    left()
    assert [list(objects.list(folder)) for folder in ("templates/", "index/", "derived/")] == [[]] * 3


def test_deleting_the_last_tag_spares_one_that_was_added_meanwhile(objects, tmp_path):
    catalog, builds = Catalog(objects), [_snapshot(_stored(objects, tmp_path)) for _ in range(2)]
    seen = catalog.commit(builds[0], "snapshot", "work", ("mon",))
    catalog.commit(builds[1], "snapshot", "work", ("tue",))
    delete_from_catalog(catalog, seen, "mon")
    assert catalog.find("work").builds == {builds[1].id: builds[1]}
    assert catalog.untagged(seen) == []


def test_a_recovery_record_keeps_its_blobs_until_it_expires(objects, tmp_path):
    records, root, kept, expired = RecoveryRecords(objects), "r" * 20, "k" * 20, "e" * 20
    blobs = {id: _stored(objects, tmp_path) for id in (kept, expired)}
    for id, days in ((kept, 1), (expired, -1)):
        record = RecoveryContents(id, root, {"point": _snapshot(blobs[id])}, now() + timedelta(days))
        records.write(record, None)
    with pytest.raises(StorageError, match="just changed"):
        records.write(record, None)
    assert [bool(records.find(RecoveryContents, id)) for id in blobs] == [True, False]
    Collector(objects, "node").run()
    assert (_blobs_left(objects), records.in_lineage(root)) == ({blob_key(blobs[kept].name)}, [kept])
    assert records.read(RecoveryContents, expired) == (None, None)
    records.delete(kept, root)
    Collector(objects, "node").run()
    assert (_blobs_left(objects), records.in_lineage(root)) == (set(), [])


def test_an_unreadable_record_stops_the_collector(objects, tmp_path):
    blob = _stored(objects, tmp_path)
    objects.put("templates/aa/aaaaaaaaaaaaaaaaaaaa", b'{"format": 2}')
    with pytest.raises(StorageError, match="newer release"):
        Collector(objects, "node").run()
    assert _blobs_left(objects) == {blob_key(blob.name)}


async def test_commits_beside_a_busy_collector_are_whole(sources, objects, tmp_path):
    """Each commit reuses a blob that has just become garbage."""
    store, stop, runs = Store(tmp_path / "layers", sources, "node"), threading.Event(), []

    def collect():
        while not stop.is_set():
            runs.append(Collector(objects, "collector").run())

    async with trio.open_nursery() as tasks:
        tasks.start_soon(trio.to_thread.run_sync, collect)
        try:
            for number in range(40):
                with store.lease() as lease:
                    store.local.path(name := lease.new_name()).write_bytes(b"content %d" % (number % 2))
                    published = await store.publisher.publish(_snapshot(await store.local.blob(name)), lease)
                    template = store.catalog.commit(published, "snapshot", None, ("default",))
                await store.sweeper.sweep()
                seen = len(runs)
                while len(runs) == seen:  # noqa: ASYNC110
                    await trio.sleep(0.001)
                assert objects.exists(blob_key(next(published.blobs()).name))
                store.catalog.delete(template)
        finally:
            stop.set()
    assert sum(runs) > 0


def test_s3_credentials(s3):
    settings = s3.new_repository()
    with pytest.raises(SetupError, match=r"SignatureDoesNotMatch.*check the keys under backend\.oss"):
        S3Store(OssConfig(**{**settings, "access_key_secret": "wrong"})).check()
    keys = {
        "Version": 1,
        "AccessKeyId": settings["access_key_id"],
        "SecretAccessKey": settings["access_key_secret"],
    }
    process = shlex.join([sys.executable, "-c", f"import json; print(json.dumps({keys}))"])
    store = S3Store(OssConfig(**{**settings, "access_key_secret": "wrong"}, credential_process=process))
    store.put("key", b"value")
    assert store.get("key").content == b"value"


def test_a_collector_deletes_nothing_once_a_newer_release_has_used_the_repository(
    objects, tmp_path, monkeypatch
):
    gc.stop_older_collectors(objects)
    _stored(objects, tmp_path)
    assert Collector(objects, "test").run() == 1

    with monkeypatch.context() as newer:
        newer.setattr(gc, "VERSION", gc.VERSION + 1)
        gc.stop_older_collectors(objects)
    unknown = _stored(objects, tmp_path)
    gc.stop_older_collectors(objects)  # a restart of the older node
    with pytest.raises(StorageError, match="a newer release uses this repository"):
        Collector(objects, "test").run()
    assert objects.exists(blob_key(unknown.name))
