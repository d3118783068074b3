"""What every benchmark stands in: a scratch folder, no route out, and real daemons."""

import os
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from statistics import median

from tests.support import prepare
from tests.support.daemon import KEY, Daemon


@contextmanager
def workplace() -> Iterator[Callable[[], Path]]:
    """Yields a maker of empty folders."""
    prepare.everything()
    prepare.isolate()
    with tempfile.TemporaryDirectory(prefix="aenvd-bench-") as top:
        yield lambda: Path(tempfile.mkdtemp(dir=top))


@contextmanager
def node(home: Path, settings: Mapping[str, object] | None = None) -> Iterator[Daemon]:
    """The SDK points at it."""
    daemon = Daemon(home, settings)
    try:
        daemon.start()
        os.environ.update(E2B_API_URL=daemon.url, E2B_SANDBOX_URL=daemon.url, E2B_API_KEY=KEY)
        yield daemon
    finally:
        if daemon.running:
            daemon.stop()


def seconds(action: Callable[[], object], times: int = 1) -> float:
    """The median."""
    taken = []
    for _ in range(times):
        began = time.perf_counter()
        action()
        taken.append(time.perf_counter() - began)
    return median(taken)
