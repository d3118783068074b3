"""The core scenario on real Firecracker with real ublk."""

import os
import re
import shlex
import subprocess
import sys

import pytest

from tests.lab.lab import PROJECT, has_kvm_and_ublk, run_in_lab
from tests.support.prepare import IS_X86

_SECONDS = 1600
_VARIABLES = {"AENVD_TEST_VMM": "firecracker", "AENVD_TEST_DISKS": "ublk"}
_PYTEST = [
    sys.executable,
    "-m",
    "pytest",
    "-v",
    "--durations=0",
    "--color=no",
    "-pno:cacheprovider",
    "--timeout=0",
]
_CORE = ["tests/e2e/test_core.py"]
_TESTS = [*_CORE, "tests/e2e/needs_kvm.py"]
# QEMU with KVM adds five minutes in the lab, so there it runs only on request.
_TESTS_IN_LAB = _TESTS if "AENVD_TEST_QEMU_KVM" in os.environ else _CORE


@pytest.mark.skipif(not IS_X86, reason="this host is not x86-64, which the lab and its Firecracker need")
@pytest.mark.timeout(_SECONDS + 120)
def test_core_scenario_on_firecracker_and_ublk(tmp_path):
    if has_kvm_and_ublk():
        subprocess.run([*_PYTEST, *_TESTS], env=os.environ | _VARIABLES, cwd=PROJECT, check=True)
        return
    settings = [f"{name}={value}" for name, value in _VARIABLES.items()]
    console = run_in_lab(shlex.join(["env", *settings, *_PYTEST, *_TESTS_IN_LAB]), tmp_path, _SECONDS)
    assert "lab status 0" in console
    assert re.search(r"= \d+ passed in ", console)
