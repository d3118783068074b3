"""The core scenario on real Firecracker with real ublk."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from tests.lab.lab import PROJECT, run_in_lab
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


def _has_kvm_and_ublk():
    """/dev/kvm alone proves nothing: some hosts offer one that cannot run a stock kernel."""
    if not Path("/dev/kvm").exists() or not re.search(r"\b(vmx|svm)\b", Path("/proc/cpuinfo").read_text()):
        return False
    subprocess.run(["modprobe", "--quiet", "ublk_drv"], check=False, capture_output=True)
    return Path("/dev/ublk-control").exists()


@pytest.mark.skipif(not IS_X86, reason="this host is not x86-64, which the lab and its Firecracker need")
@pytest.mark.timeout(_SECONDS + 120)
def test_core_scenario_on_firecracker_and_ublk(tmp_path):
    if _has_kvm_and_ublk():
        subprocess.run([*_PYTEST, *_TESTS], env=os.environ | _VARIABLES, cwd=PROJECT, check=True)
        return
    settings = [f"{name}={value}" for name, value in _VARIABLES.items()]
    console = run_in_lab(shlex.join(["env", *settings, *_PYTEST, *_TESTS_IN_LAB]), tmp_path, _SECONDS)
    assert "lab status 0" in console
    assert re.search(r"= \d+ passed in ", console)
