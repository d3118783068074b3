"""The lab loses its power in the middle of a commit, on Firecracker and ublk."""

import re
import subprocess
import sys

import pytest

from tests.lab.lab import console_of, lab
from tests.support.daemon import eventually

_SECONDS = 1800


@pytest.mark.timeout(2 * _SECONDS)
@pytest.mark.long
def test_every_acknowledged_snapshot_is_whole(tmp_path):
    script = f"AENVD_TEST_VMM=firecracker AENVD_TEST_DISKS=ublk {sys.executable} -m tests.lab.committer"
    with lab(script, tmp_path, slow_clock=True) as command:
        with subprocess.Popen(command, stdin=subprocess.DEVNULL) as machine:
            try:
                eventually(
                    lambda: machine.poll() is not None or "in the middle" in console_of(tmp_path), _SECONDS
                )
            finally:
                machine.kill()
        print(before := console_of(tmp_path))
        assert re.findall(r"acknowledged (\w+)", before) == ["snapshot0", "snapshot1"]
        subprocess.run(command, check=True, timeout=_SECONDS, stdin=subprocess.DEVNULL)
    print(after := console_of(tmp_path))
    assert "lab status 0" in after
    assert {"snapshot0", "snapshot1"} <= set(re.findall(r"whole (\w+)", after))
    assert re.findall(r"rolled back (\w+)", after) == re.findall(r"running (\w+)", before)
