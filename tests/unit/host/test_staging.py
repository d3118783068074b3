"""Where a memory diff is written, on real filesystems."""

import subprocess
from contextlib import ExitStack

import pytest

from aenvd._util import linux
from aenvd._util.files import MIB
from aenvd.host.staging import IN_MEMORY, ON_DISK, Staging
from tests.support.faults.power import own_mounts


@pytest.fixture
def tmpfs(tmp_path, monkeypatch):
    monkeypatch.setattr(linux, "memory_total", lambda: 16 * 10 * MIB)  # a budget of 10 MiB
    own_mounts()
    with ExitStack() as undo:

        def mount(name, options="huge=never"):
            (folder := tmp_path / name).mkdir()
            subprocess.run(["mount", "-t", "tmpfs", "-o", f"size=100m,{options}", name, folder], check=True)
            undo.callback(subprocess.run, ["umount", folder], check=True)
            return folder

        yield mount


def test_a_diff_is_not_copied_on_a_disk_that_could_not_hold_it_twice(tmpfs):
    staging = Staging(tmpfs("disk"), tmpfs("memory"))
    with ExitStack() as held:
        places = [held.enter_context(staging.reserve(mib * MIB)) for mib in (8, 8, 40, 8)]
    assert places == [(IN_MEMORY, True), (ON_DISK, True), (ON_DISK, True), (ON_DISK, False)]
    with staging.reserve(10 * MIB) as place:
        assert place == (IN_MEMORY, True)


def test_a_diff_is_not_trusted_on_huge_pages(tmpfs):
    with Staging(tmpfs("disk"), tmpfs("memory", "huge=always")).reserve(MIB) as place:
        assert place == (IN_MEMORY, False)
