"""The project as a user gets it."""

import re
import shlex
import shutil
import subprocess
from pathlib import Path

TOP = Path(__file__).parents[2]
DEPLOY = TOP / "deploy"


def run(*command, check=True, **options):
    result = subprocess.run(command, capture_output=True, text=True, **options)
    assert not (check and result.returncode), f"{command}\n{result.stdout[-4000:]}\n{result.stderr[-8000:]}"
    return result


def copy_checkout(folder):
    """Without what git ignores, such as an operator's secrets."""
    listing = ["ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    for name in run("git", "-c", f"safe.directory={TOP}", "-C", TOP, *listing).stdout.split("\0")[:-1]:
        if (TOP / name).exists():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(TOP / name, folder / name, follow_symlinks=False)
    return folder


def read_variables(path):
    return dict(re.findall(r"(?m)^(\w+)=(.*)$", path.read_text()))


def documented(page, start):
    """The words of the first command on a page of docs/deploy that begins so."""
    text = (TOP / "docs/deploy" / page).read_text().replace("\\\n", "")
    return shlex.split(next(line for line in text.splitlines() if line.startswith(start)), comments=True)
