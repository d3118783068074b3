"""The lab's one disk: copies of the project, of Python and of the guest kit, and room to work in."""

import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

from aenvd._util.mkfs import make_filesystem
from tests.support.prepare import CACHE, DEPS, FIRECRACKER

PROJECT = Path(__file__).resolve().parents[2]
# The lab reads these from the host as it runs.
SHARES = [Path("/usr"), Path("/etc"), Path("/var/lib/dpkg"), CACHE]

_SIZE = 40 << 30
_PYTHON = [Path(sysconfig.get_path("stdlib")), Path(sys.prefix)]
_NOT_THE_PROJECT = shutil.ignore_patterns(".git", ".venv", ".*cache", ".hypothesis")


def _link_or_copy(source, target):
    try:
        os.link(source, target)
    except OSError:
        shutil.copy2(source, target)


def _add(source, target):
    shutil.copytree(source, target, symlinks=True, copy_function=_link_or_copy, dirs_exist_ok=True)


def _add_programs(root):
    """Copy the project and Python under `root`, each at the path that it has on the host.

    The bytecode is compiled here, which is many times faster than in the lab.
    """
    shutil.copytree(PROJECT, root / PROJECT.relative_to("/"), symlinks=True, ignore=_NOT_THE_PROJECT)
    for folder in _PYTHON:
        _add(folder, root / folder.relative_to("/"))
    # The virtual environment may have been made for another checkout.
    Path(root, sysconfig.get_path("purelib").lstrip("/"), "project.pth").write_text(f"{PROJECT}\n")
    if (PROJECT / ".git").exists():  # test_releases.py reads the history
        clone = ["git", "clone", "--quiet", "--no-checkout", "--no-hardlinks", PROJECT, root / "clone"]
        subprocess.run(clone, check=True)
        (root / "clone/.git").rename(root / PROJECT.relative_to("/") / ".git")
    compiler = [sys.executable, "-m", "compileall", "-qq", "-s", root, "-p", "/", root]
    subprocess.run(compiler, check=False)  # some packages carry files for other versions of Python


def _add_deps(deps):
    # Copy earlier releases' kits too. They are mostly hard links to the same files, which one `cp` preserves.
    parts = [part for pattern in ("kit-*", "debian-*", "console") for part in DEPS.glob(pattern)]
    as_links = ["--link"] if deps.stat().st_dev == DEPS.stat().st_dev else []
    whole = [part for part in parts if part.suffix != ".draft"]
    subprocess.run(["cp", "--archive", *as_links, *whole, deps], check=True)
    for layer in DEPS.glob("*.tar"):
        (deps / layer.name).symlink_to(layer)


def make_disk(folder, script, variables):
    """Build the lab's disk.

    tests/lab/init mounts it at /scratch, and reads its files `shares`, `copies` and `job`.
    """
    tree = folder / "tree"
    shutil.rmtree(tree, ignore_errors=True)
    for name in ("tmp", "cache/deps"):
        (tree / name).mkdir(parents=True)
    _add_programs(tree / "root")
    _add_deps(tree / "cache/deps")
    for part in CACHE.iterdir():
        if part.is_dir() and part != DEPS:
            (tree / "cache" / part.name).symlink_to(part)
    shutil.copytree(FIRECRACKER, tree / "firecracker")
    (tree / "shares").write_text("".join(f"{path}\n" for path in SHARES))
    (tree / "copies").write_text("".join(f"{path}\n" for path in (PROJECT, *_PYTHON)))
    variables = {
        # Pass on the tests' own variables, such as AENVD_TEST_SEED.
        **{name: value for name, value in os.environ.items() if name.startswith("AENVD_TEST_")},
        "HOME": "/root",
        "LANG": "C.UTF-8",
        "PATH": "/usr/sbin:/usr/bin",
        "PYTHONPATH": str(PROJECT),
        "TMPDIR": "/scratch/tmp",
        "AENVD_TEST_IN_LAB": "1",
        "AENVD_TEST_CACHE": "/scratch/cache",
        "AENVD_TEST_FIRECRACKER": "/scratch/firecracker",
        **variables,
    }
    exports = "".join(f"export {name}={shlex.quote(value)}\n" for name, value in variables.items())
    ticking = shlex.join([sys.executable, "-S", "tests/lab/tick.py"])
    (tree / "job").write_text(f"{exports}cd {shlex.quote(str(PROJECT))}\n({ticking} &)\n{script}\n")
    (disk := folder / "scratch.img").unlink(missing_ok=True)
    make_filesystem(disk, _SIZE, "-d", tree)
    shutil.rmtree(tree)
    return disk
