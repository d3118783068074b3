"""What needs the network is built first. The tests then run in a namespace with no route out."""

import os
import subprocess

import pytest

from aenvd import linux
from tests.support import prepare

pytest.register_assert_rewrite("tests.support.daemon", "tests.support.guests")


def pytest_sessionstart(session):
    if os.geteuid() != 0:
        pytest.exit("the tests need root, for namespaces and mounts; run sudo scripts/test")
    if not prepare.IN_LAB:
        prepare.everything()
    for name in list(os.environ):
        if (
            name.upper().endswith("_PROXY")
            or name.startswith(("AENV_", "E2B_", "AWS_"))
            or name == "API_ADDR"
        ):
            del os.environ[name]
    linux.unshare(linux.CLONE_NEWNET)
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
