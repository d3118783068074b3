"""Only that the benchmark works. Its figures mean nothing at this size."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.timeout(600)
def test_a_tiny_run_gives_its_rows(tmp_path):
    command = [sys.executable, "-m", "bench.suite", "--tiny", "--json", tmp_path / "rows.json"]
    command += ["--only", "creates", "checkpoints", "disks", "proxies", "idle"]
    environment = os.environ | {"AENV_VMM": "qemu-tcg"}
    table = subprocess.check_output(command, env=environment, cwd=Path(__file__).parents[2], text=True)
    rows = json.loads((tmp_path / "rows.json").read_text())
    assert len(rows) == 12
    for row in rows:
        assert {"name", "ours", "baseline", "ratio", "target", "met"} <= row.keys()
        assert row["ratio"] == row["ours"] / row["baseline"]
        assert row["name"] in table
    assert table.startswith("qemu-tcg") and "emulated" in table
