"""Running the programs that set-up needs, and showing its progress."""

import subprocess
import sys
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from aenvd.errors import SetupError


def say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


@contextmanager
def step(title: str) -> Iterator[None]:
    say(f"==> {title}")
    began = time.monotonic()
    yield
    say(f"    done in {time.monotonic() - began:.0f} s")


def run(*command: str | Path, progress_prefix: str | None = None) -> None:
    """Lines of output that start with `progress_prefix` are shown as they come; the last few, on failure."""
    last_lines: deque[str] = deque(maxlen=4)
    try:
        with subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
        ) as process:
            for line in process.stdout or ():
                last_lines.append(line.strip())
                if progress_prefix and line.startswith(progress_prefix):
                    say("    " + line.removeprefix(progress_prefix).strip())
    except FileNotFoundError:
        raise SetupError(f"{command[0]} is not installed; run scripts/setup") from None
    if process.returncode:
        raise SetupError(f"{command[0]} failed: {' | '.join(last_lines)}")


def filter_through(data: bytes, *command: str, cwd: Path | None = None) -> bytes:
    try:
        return subprocess.run(command, input=data, capture_output=True, check=True, cwd=cwd).stdout
    except FileNotFoundError:
        raise SetupError(f"{command[0]} is not installed; run scripts/setup") from None
    except subprocess.CalledProcessError as error:
        raise SetupError(f"{command[0]} failed: {error.stderr.decode(errors='replace').strip()}") from None
