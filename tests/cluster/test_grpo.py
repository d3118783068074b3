"""examples/grpo.py on two nodes. Every rollout passes its own test, and only the honest one is rewarded."""

import importlib.util
import re
import signal
import sys
import threading
from pathlib import Path

import pytest

VERDICTS = [
    "== mends it: its own test says True, reward 1, advantage +2.24",
    *(
        f"== {policy}: its own test says True, reward 0, advantage -0.45"
        for policy in (
            "fits the visible test",
            "replaces the interpreter",
            "plants a hook",
            "edits the test",
            "rewrites the result",
        )
    ),
]


@pytest.fixture
def grpo(monkeypatch):
    spec = importlib.util.spec_from_file_location("grpo", Path(__file__).parents[2] / "examples/grpo.py")
    monkeypatch.setitem(sys.modules, "grpo", module := importlib.util.module_from_spec(spec))
    spec.loader.exec_module(module)
    return module


def test_the_guide_shows_the_examples_own_code_and_output(grpo):
    guide = (Path(__file__).parents[2] / "docs/guides/grpo.md").read_text()
    assert [line for line in guide.splitlines() if line.startswith("==")] == VERDICTS
    quotes, source = re.findall(r"```python\n(.*?)```", guide, re.DOTALL), Path(grpo.__file__).read_text()
    assert quotes
    for quote in quotes:
        assert " ".join(quote.split()) in " ".join(source.split())


@pytest.mark.slow
def test_a_policy_that_wrecks_its_sandbox_costs_only_its_own_reward(cluster, grpo, monkeypatch, capsys):
    policies = {
        "mends it": grpo.POLICIES["mends it"],
        "deletes it": ["cd; rm -rf colors", "ls"],
        "powers off": ["echo o | sudo tee /proc/sysrq-trigger; sleep 60", "ls"],
        "mends it and panics": [
            "sed -i 's/0.95/0.59/' src/colors.py",
            "echo c | sudo tee /proc/sysrq-trigger",
        ],
    }
    monkeypatch.setattr(grpo, "POLICIES", policies)
    grpo.main()
    assert re.findall(r"^== (.*): .* reward (\d)", capsys.readouterr().out, re.MULTILINE) == list(
        zip(policies, "1001", strict=True)
    )
    assert not any(node.sandbox_ids() for node in cluster.nodes)


@pytest.mark.timeout(600)
@pytest.mark.parametrize("kills_a_node", [True, pytest.param(False, marks=pytest.mark.long)])
def test_no_cheat_is_rewarded(cluster, grpo, monkeypatch, capsys, kills_a_node):
    answer, first, nodes_used = grpo.answer, threading.Lock(), set()

    def answer_and_kill(sandbox_id, turn):
        """The honest rollout loses its node in the middle of its second turn, which builds on its first."""
        [node] = [node for node in cluster.nodes if node.running and sandbox_id in node.sandbox_ids()]
        if grpo.policy_of[sandbox_id] == "mends it":
            nodes_used.add(node)
            if kills_a_node and turn == 1 and first.acquire(blocking=False):
                assert all(each.sandbox_ids() for each in cluster.nodes)
                node.stop(signal.SIGKILL)
        return answer(sandbox_id, turn)

    monkeypatch.setattr(grpo, "answer", answer_and_kill)
    grpo.main()
    lines = capsys.readouterr().out.splitlines()
    assert [line for line in lines if line.startswith("==")] == VERDICTS
    assert "+    y = 0.30*r + 0.59*g + 0.11*b" in lines
    assert "+++ b/src/sitecustomize.py" in lines
    assert len(nodes_used) == 1 + kills_a_node
    if not kills_a_node:
        assert not any(node.sandbox_ids() for node in cluster.nodes)
