"""A template's memory image: shared by its sandboxes, read ahead, and booted again if it fails to load."""

import os
import re
import time
from pathlib import Path

import pytest
from attrs import evolve
from e2b import Sandbox

from aenvd._util import serialization
from aenvd._util.files import opened
from aenvd.client import Branches
from aenvd.snap.repo.backends.objects import DirectoryStore
from aenvd.snap.repo.blobs import blob_key, hash_file
from aenvd.snap.repo.catalog import DEFAULT_TAG, Catalog, Derived
from aenvd.snap.repo.layout import DERIVED
from tests.support.daemon import NO_SPARE_SANDBOXES, eventually
from tests.support.guest.actions import sh, write_random
from tests.support.page_cache import cached_bytes


def _template_image(daemon):
    """Return the path of the unpacked memory image that a running sandbox maps."""
    mapped = Path(f"/proc/{daemon.vmm_pids()[0]}/root/memory")
    # Each process that uses the file has a link of its own to it.
    links = filter(mapped.samefile, daemon.home.glob("snapshot-local-cache/flat/*/*"))
    return next(links)


def _shared_bytes(pid, image):
    """How much of the file the process has in pages that another process maps too."""
    mappings = re.findall(
        r"^\S+ \S+ \S+ \S+ (\d+) (?s:.*?)^Shared_Clean: +(\d+) kB\nShared_Dirty: +(\d+)",
        Path(f"/proc/{pid}/smaps").read_text(),
        re.MULTILINE,
    )
    inode = str(image.stat().st_ino)
    return sum(int(clean) + int(dirty) << 10 for number, clean, dirty in mappings if number == inode)


def _memory_image(daemon):
    """Return the record of the memory image that a create from `base` uses, and the record's path."""
    base = Catalog(DirectoryStore(daemon.repository)).find("base").build(DEFAULT_TAG)
    paths = (daemon.repository / DERIVED).glob("??/[!.]*")
    records = [(serialization.decode(Derived, path.read_bytes(), path.name), path) for path in paths]
    [found] = (
        (derived, path)
        for derived, path in records
        if derived.owner == base.id
        and len(derived.snapshot.disks) == 1
        and (derived.snapshot.vcpus, derived.snapshot.memory_mib) == daemon.guest_size
    )
    return found


def test_resumes_forks_and_rollbacks_share_their_templates_pages(new_daemon):
    daemon = new_daemon(NO_SPARE_SANDBOXES)
    fresh, resumed, rolled_back = (Sandbox.create(timeout=3600) for _ in range(3))
    written = {}
    for turn in range(3):
        written[turn] = write_random(resumed, f"/dev/shm/{turn}", 1)
        resumed.pause()
        resumed.connect(timeout=3600)
    [forked] = resumed.fork(count=1, timeout=3600)
    before = write_random(rolled_back, "/dev/shm/0", 1)
    checkpoint = Branches(rolled_back).checkpoint()
    write_random(rolled_back, "/dev/shm/0", 1)
    Branches(rolled_back).rollback(checkpoint)

    assert sh(fresh, "ls /dev/shm; cksum < /dev/null") == "4294967295 0"
    assert sh(rolled_back, "cksum < /dev/shm/0") == before
    for sandbox in (resumed, forked):
        assert {turn: sh(sandbox, f"cksum < /dev/shm/{turn}") for turn in written} == written
    eventually(lambda: len(daemon.vmm_pids()) == 4)
    image = _template_image(daemon)
    for pid in daemon.vmm_pids():
        assert _shared_bytes(pid, image) > 4 << 20
        status = Path(f"/proc/{pid}/status").read_text()
        assert "THP_enabled:\t0" in status
        assert "TracerPid:\t0" in status and "Seccomp:\t2" in status
        assert not [fd for fd in Path(f"/proc/{pid}/fd").iterdir() if "/layers/" in os.readlink(fd)]


def test_pauses_do_not_pile_up_in_the_page_cache(daemon, box):
    for _ in range(4):
        checksum = write_random(box, "/dev/shm/rewritten", 8)
        box.pause()
        box.connect(timeout=3600)

    def cached(path):
        with opened(path) as fd:
            return cached_bytes(fd, 0, path.stat().st_size)

    layers = [path for path in daemon.layers.iterdir() if path.stat().st_size > 8 << 20]
    assert len(layers) == 4
    # Each pause stored a copy of the file. The last covers the other three, which should leave the cache.
    eventually(lambda: sum(path.stat().st_size - cached(path) for path in layers) > 16 << 20, 10)
    assert sh(box, "cksum < /dev/shm/rewritten") == checksum


def test_a_cold_templates_working_set_is_read_ahead(new_daemon):
    daemon = new_daemon(NO_SPARE_SANDBOXES)
    derived, path = _memory_image(daemon)
    memory, size = derived.snapshot.memory, derived.snapshot.memory_mib << 20
    assert 4 << 20 < sum(length for _, length in memory.working_set) < size // 2

    # Pick a range that no start touches, so that only reading ahead can bring it into the cache.
    ends = [0, *(offset + length for offset, length in memory.working_set)]
    starts = [*(offset for offset, _ in memory.working_set), size]
    start, end = max(zip(ends, starts, strict=True), key=lambda gap: gap[1] - gap[0])
    untouched = ((start + end) // 2 >> 12 << 12, 256 << 10)
    daemon.stop()
    path.unlink()  # the file is linked to another daemon's, which must not change
    memory = evolve(memory, working_set=(*memory.working_set, untouched))
    path.write_bytes(serialization.encode(evolve(derived, snapshot=evolve(derived.snapshot, memory=memory))))
    daemon.start()
    box = Sandbox.create()
    image = _template_image(daemon)
    box.kill()

    with opened(image) as fd:
        os.fsync(fd)
        os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_DONTNEED)
        assert not cached_bytes(fd, *untouched)
        time.sleep(2.5)  # the daemon skips reading ahead for memory that was in use more recently than this
        Sandbox.create()
        eventually(lambda: cached_bytes(fd, *untouched) == untouched[1])


@pytest.mark.slow
def test_a_template_whose_memory_does_not_load_boots_again(new_daemon, tmp_path):
    daemon = new_daemon(NO_SPARE_SANDBOXES)
    derived, path = _memory_image(daemon)
    daemon.stop()
    (garbage := tmp_path / "state").write_bytes(b"no VMM wrote this" * 1000)
    state = hash_file(garbage).blob
    (stored := daemon.repository / blob_key(state.name)).parent.mkdir(exist_ok=True)
    stored.write_bytes(garbage.read_bytes())
    broken = evolve(derived.snapshot, memory=evolve(derived.snapshot.memory, device_state=state))
    path.unlink()  # the file is linked to another daemon's, which must not change
    path.write_bytes(serialization.encode(evolve(derived, snapshot=broken)))
    daemon.forget_idle()
    daemon.start()

    assert sh(Sandbox.create(), "echo works") == "works"
    replacement = _memory_image(daemon)[0].snapshot
    assert replacement.id != broken.id
    assert sh(Sandbox.create(), "echo still") == "still"
    assert _memory_image(daemon)[0].snapshot == replacement
    assert daemon.log_path.read_text().count("did not load, so it boots again") == 1
