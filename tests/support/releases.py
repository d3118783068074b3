"""Earlier releases, taken from the git history."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

RELEASES = ["0bdc91f"]

# Settings that the tests give their daemons, and that the first release would refuse.
_NEWER_SETTINGS = ("orchestrator.runners", "template.builder_vcpus", "template.builder_memory_mib")
_PROJECT = Path(__file__).parents[2]


def unpack(release, folder):
    """Extract a release's source into `folder`, and return the command that runs its `aenvd`."""
    archive = subprocess.check_output(["git", "archive", release], cwd=_PROJECT)
    subprocess.run(["tar", "-xC", folder], input=archive, check=True)
    (folder / "aenvd/__init__.py").write_text(f"__version__ = {release!r}")
    return ["env", f"--chdir={folder}", f"PYTHONPATH={folder}", sys.executable, "-m", "aenvd"]


def use_release(daemon, release, folder):
    """Have a daemon that has not started run a release, whose source is extracted into `folder`."""
    daemon.command = [*unpack(release, folder), "serve"]
    daemon.settings = {key: value for key, value in daemon.settings.items() if key not in _NEWER_SETTINGS}


def build_kits(deps, releases=RELEASES):
    """Build each release's own guest kit ahead of the tests, which have no network to build one with."""
    for release in releases:
        if subprocess.run(["git", "cat-file", "-e", release], cwd=_PROJECT, capture_output=True).returncode:
            continue  # a checkout with no history can still run the other long tests
        with tempfile.TemporaryDirectory() as folder:
            settings = {"AENV_DEPS_PATH": str(deps), "AENV_HOME_PATH": folder, "AENV_VMM": "qemu-tcg"}
            subprocess.run([*unpack(release, Path(folder)), "setup"], env=os.environ | settings, check=True)
