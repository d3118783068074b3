"""docs/guides/slime.md, with slime's own sandbox code. No registry has slime, so these need a checkout."""

import os
import re
import tomllib
from pathlib import Path

import pytest

from tests.e2e.guides.harness import NOTHING, Harness, expire_all, guide, left_behind
from tests.support.daemon import TIMEOUT, eventually
from tests.support.images import publish
from tests.support.prepare import OPENAI_AGENTS, PYTHON_IMAGE
from tests.support.servers.internet import MIRROR, PRIVATE, internet

pytestmark = [pytest.mark.slime, pytest.mark.timeout(20 * TIMEOUT)]

ABANDON = """
import asyncio, sys
from slime.agent.sandbox import E2BSandbox

asyncio.run(E2BSandbox(sys.argv[1]).__aenter__())
"""


def _dotted(table, prefix=""):
    for key, value in table.items():
        yield from _dotted(value, f"{prefix}{key}.") if isinstance(value, dict) else [(prefix + key, value)]


@pytest.fixture
def daemon(new_daemon):
    """A node with the guide's settings, whose trainer is at PRIVATE."""
    toml = "".join(re.findall(r"```toml\n(.*?)```", guide("slime.md"), re.DOTALL))
    with internet():
        yield new_daemon(dict(_dotted(tomllib.loads(toml.replace("10.0.0.5", PRIVATE)))))


@pytest.fixture
def slime(daemon, tmp_path):
    checkout = Path(os.environ.get("AENVD_TEST_SLIME", "")).resolve()
    assert (checkout / "slime/agent/sandbox.py").exists(), "set AENVD_TEST_SLIME to a checkout of slime"
    harness = Harness(f"{checkout}:{OPENAI_AGENTS}", daemon, tmp_path)  # the second folder has E2B's SDK
    harness.environment |= dict(re.findall(r"export (SLIME_\w+)=(\S+)", guide("slime.md")))
    return harness


@pytest.fixture
def image(registry):
    return publish(registry, "problem", (PYTHON_IMAGE / "layer.tar").read_bytes(), packer="plain")


def test_an_attempt_reaches_the_trainer_and_is_judged_in_a_clean_sandbox(slime, image, daemon):
    report = slime.report("slime_attempt.py", image, PRIVATE, MIRROR)
    assert report == {"agent": [3, f"agent\nreached {PRIVATE}\n"], "before": 1, "after": 0}
    assert left_behind(daemon) == NOTHING


def test_the_sandbox_of_a_killed_trainer_is_gone_at_its_timeout(slime, image, daemon):
    slime.run("-c", ABANDON, image)
    assert left_behind(daemon)["sandboxes"] == ["running"]
    expire_all(daemon)
    eventually(lambda: left_behind(daemon)["sandboxes"] == [])
