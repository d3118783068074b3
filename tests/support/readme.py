"""The README's example, run as it is written."""

import re
from pathlib import Path

from tests.support.daemon import eventually

_README = Path(__file__).parents[2] / "README.md"
EXAMPLE = re.search(r"```python\n(.*?)```", _README.read_text(), re.DOTALL)[1]


def run_example(template=None):
    """Run the README's Python example, and return its global variables."""
    source = EXAMPLE.replace("Sandbox.create()", f"Sandbox.create({template!r})") if template else EXAMPLE
    exec(source, names := {})
    return names


def _counted(sandbox):
    return len(sandbox.files.read("count").split()) if sandbox.files.exists("count") else 0


def assert_example_worked(names):
    assert len(names["children"]) == 16
    for sandbox in (names["box"], names["copy"], *names["children"]):
        assert sandbox.files.read("app/counter.py") == names["SOURCE"]
        before = _counted(sandbox)
        eventually(lambda: _counted(sandbox) > before)  # noqa: B023
        numbers = sandbox.files.read("count").split()
        assert numbers == [str(number) for number in range(len(numbers))]
        sandbox.kill()
