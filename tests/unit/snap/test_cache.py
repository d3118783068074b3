"""The cache, and remote layers read through it from a real S3."""

import os
import random
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from aenvd.config.schema import BackendConfig, Config, OssConfig, SnapshotConfig
from aenvd.errors import StorageError
from aenvd.snap.remote.cache import ChunkCache
from aenvd.snap.remote.read_context import ReadContext
from aenvd.snap.remote.sources import Sources
from aenvd.snap.repo.blobs import CHUNK_SIZE, Blobs, blob_key, hash_file
from tests.support.daemon import eventually, stored_bytes
from tests.support.servers.relay import Relay, serving

CONTENT = random.Random(1).randbytes(20 * CHUNK_SIZE + 123)


def test_the_least_recently_used_go_first(tmp_path):
    limit = 10 * CHUNK_SIZE
    for number in range(40):
        # A new cache has nothing in memory, so each use reaches the files.
        cache = ChunkCache(tmp_path, limit)
        cache.get("favourite", lambda: bytes(CHUNK_SIZE) if number == 0 else pytest.fail("it was evicted"))  # noqa: B023
        cache.get(str(number), lambda: bytes(CHUNK_SIZE))
        assert stored_bytes(tmp_path) <= limit + 4096
    assert [cache.has(key) for key in ("0", "25", "38", "39")] == [False, False, True, True]
    cache.reserve(limit // 2)
    assert stored_bytes(tmp_path) <= limit // 2


def test_processes_that_miss_together_share_one_fetch(tmp_path):
    script = f"""
import pathlib, time
from aenvd.snap.remote.cache import ChunkCache
def fetch():
    print("fetched")
    time.sleep(1)
    return b"data"
print(ChunkCache(pathlib.Path({str(tmp_path)!r}), 1 << 20).get("key", fetch).decode())
"""
    processes = [subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) for _ in range(4)]
    assert sorted(process.communicate()[0] for process in processes) == [b"data\n"] * 3 + [b"fetched\ndata\n"]


class Remote:
    def __init__(self, s3, relay, folder):
        self.relay, self.cache = relay, folder / "snapshot-local-cache/chunks"
        backend = BackendConfig(oss=OssConfig(**s3.new_repository(relay.port)))
        self._config = Config(home_path=str(folder), snapshot=SnapshotConfig("oss"), backend=backend)
        (folder / "blob").write_bytes(CONTENT)
        self.objects, hashed = Sources(self._config).objects, hash_file(folder / "blob")
        Blobs(self.objects, "node").upload(folder / "blob", hashed)
        self.blob = hashed.blob

    def open(self, context=None):
        return Sources(self._config).remote(self.blob, context or ReadContext(30))


@pytest.fixture
def remote(s3, tmp_path):
    with serving(Relay(s3.port)) as relay:
        yield Remote(s3, relay, tmp_path)
        relay.flowing.set()


def test_any_range_reads_right_and_is_fetched_once(remote):
    file, chance = remote.open(), random.Random(2)
    spans = [
        (start := chance.randrange(len(CONTENT)), chance.randrange(min(600_000, len(CONTENT) - start)))
        for _ in range(300)
    ]
    with ThreadPoolExecutor(16) as pool:
        assert all(pool.map(lambda span: file.read(*span) == CONTENT[span[0] : sum(span)], spans))
    assert remote.open().read(0, len(CONTENT)) == CONTENT
    assert len(CONTENT) < remote.relay.received < len(CONTENT) + CHUNK_SIZE


@pytest.mark.parametrize("damage", [lambda data: data[:-1] + bytes([data[-1] ^ 1]), lambda data: data[:5]])
def test_a_corrupt_cached_chunk_is_fetched_again(remote, damage):
    remote.open().read(0, len(CONTENT))
    for path in remote.cache.glob("?/*"):
        path.write_bytes(damage(path.read_bytes()))
    assert remote.open().read(0, len(CONTENT)) == CONTENT
    assert remote.relay.received > 2 * len(CONTENT)


def test_wrong_bytes_in_the_store_never_reach_the_reader(remote):
    remote.objects.put(
        blob_key(remote.blob.name), CONTENT[:CHUNK_SIZE] + os.urandom(len(CONTENT) - CHUNK_SIZE)
    )
    file = remote.open(ReadContext(2))
    assert file.read(0, 10) == CONTENT[:10]
    with pytest.raises(StorageError, match="is corrupt in the repository at byte 262144"):
        file.read(CHUNK_SIZE, 10)


def test_a_store_that_comes_back_is_waited_for(remote):
    remote.relay.down = True
    threading.Timer(4, setattr, (remote.relay, "down", False)).start()
    assert remote.open().read(5, 10) == CONTENT[5:15]


def test_a_guests_read_fails_only_after_it_has_been_reported_and_abandoned(remote):
    context, reports = ReadContext(30), []
    context.serve_guest(0.3, reports.append, print)
    remote.relay.flowing.clear()
    with ThreadPoolExecutor() as pool:
        reading = pool.submit(remote.open(context).read, 0, 10)
        assert "stalled for 0.3 s" in eventually(lambda: reports)[0]
        assert not reading.done()
        context.abandon()
        assert isinstance(reading.exception(), StorageError)
