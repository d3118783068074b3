"""What `scripts/test --lab` does when a whole lab hangs."""

import json
import subprocess
from contextlib import contextmanager

import pytest

from tests.lab import suite
from tests.lab.results import Results
from tests.support.prepare import IS_X86

_TESTS = [f"tests/e2e/test_a.py::test_{name}" for name in ("before", "hangs", "after")]


@pytest.mark.skipif(not IS_X86, reason="this host is not x86-64, which the lab needs")
def test_a_silent_lab_fails_its_test_and_a_new_lab_takes_the_rest(tmp_path, monkeypatch):
    passed = [{"event": "result", "test": test, "outcome": "passed", "output": ""} for test in _TESTS]
    events_of_each_lab, statuses = [[passed[0]], [passed[2]]], []

    @contextmanager
    def hung_lab(_, folder):
        """A real QEMU whose CPU never starts, after the events of one test."""
        (folder / "results").mkdir(parents=True, exist_ok=True)
        events = [{"event": "idle", "batch": 0}, *events_of_each_lab.pop(0)]
        (folder / "results/events").write_text("".join(json.dumps(event) + "\n" for event in events))
        command = ["qemu-system-x86_64", "-S", "-nodefaults", "-display", "none", "-monitor", "stdio"]
        with (
            (folder / "monitor").open("w") as monitor,
            subprocess.Popen(command, stdin=subprocess.PIPE, stdout=monitor) as process,
        ):
            try:
                yield process
                statuses.append(process.poll())
            finally:
                process.kill()

    monkeypatch.setattr(suite, "_running_worker", hung_lab)
    monkeypatch.setattr(suite, "_SILENCE_SECONDS", 0.5)
    results = Results(tmp_path, carry_on=False)
    suite._Run(_TESTS, [], results).work(tmp_path / "lab")

    assert results.passed() == {_TESTS[0], _TESTS[2]}
    [failure] = (tmp_path / "failures").iterdir()
    assert "test_hangs" in failure.name
    assert "hung in this test" in failure.read_text()
    assert statuses == [0, 0]
    assert "EIP=" in (tmp_path / "lab/monitor").read_text()
