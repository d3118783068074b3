"""Skips for tests that need Firecracker, or more than an old one can do."""

import pytest

from tests.support.daemon import VMM

needs_firecracker = pytest.mark.skipif(
    VMM != "firecracker", reason="this needs KVM, which `scripts/test --lab` has"
)


def skip_if_disk_waits_block_the_vmm(daemon):
    """For a test that talks to a guest while one of its disk requests waits."""
    if "will stall its guest's network" in daemon.log_path.read_text():
        pytest.skip("before 1.15, Firecracker can use only its Sync engine, which blocks while a disk waits")
