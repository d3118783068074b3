"""`scripts/test --lab`: tests/e2e and tests/faults on Firecracker with ublk. Other arguments go to pytest.

They run on this host if it has KVM and ublk, and otherwise in emulated machines that have both.
"""

import argparse
import itertools
import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
import threading
import time
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from aenvd._util.files import write_atomically
from tests.lab.lab import PROJECT, console_of, has_kvm_and_ublk, lab
from tests.lab.results import Results
from tests.support.prepare import FIRECRACKER, IS_X86

# Room for a guest of more than 3 GiB. The host gives a lab only the memory that it touches.
_MEMORY_MIB = 8192
# How long a whole lab may be silent before it counts as hung. pytest's timeout covers a single hung test.
_SILENCE_SECONDS = 900
# pytest's timeout misses a hang in native code or after the last test, while the heartbeats go on.
_NO_EVENT_SECONDS = 3 * 3600
_PYTEST = [
    *("env", "-u", "PYTHONDONTWRITEBYTECODE", "AENVD_TEST_VMM=firecracker", "AENVD_TEST_DISKS=ublk"),
    *("PYTEST_DISABLE_PLUGIN_AUTOLOAD=1", sys.executable, "-m", "pytest"),
    *("-ppytest_timeout", "-ppytest_trio.plugin", "-ptests.lab.worker", "-pno:cacheprovider"),
    *(
        "--override-ini=testpaths=tests/e2e tests/faults",
        "--color=no",
        "--tb=short",
        "--timeout=1200",
        "--no-summary",
    ),
    # A worker's session fixtures end last of all, when pytest would otherwise have removed their folders.
    "--override-ini=tmp_path_retention_policy=all",
]


def _collect(arguments):
    """List the tests.

    This also fills the test cache and compiles the tests, which would take a lab minutes.
    """
    command = [*_PYTEST, *arguments, "--collect-only", "--verbosity=-1"]
    listing = subprocess.run(command, cwd=PROJECT, stdout=subprocess.PIPE, text=True)
    if listing.returncode:
        sys.exit(listing.stdout)
    return [line for line in listing.stdout.splitlines() if line.startswith("tests/") and "::" in line]


@contextmanager
def _running_worker(arguments, folder):
    """Yields the process of a lab, or on a host that needs none, of pytest."""
    shutil.rmtree(folder, ignore_errors=True)
    (exchange := folder / "results").mkdir(parents=True)
    (exchange / "events").touch()
    with ExitStack() as stack:
        if has_kvm_and_ublk():
            command = [*_PYTEST, *arguments, f"--exchange={exchange}"]
            output = stack.enter_context((folder / "console").open("w"))
            streams = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
        else:
            script = shlex.join([*_PYTEST, *arguments, "--exchange=/results"])
            command = stack.enter_context(lab(script, folder, _MEMORY_MIB, slow_clock=True))
            command = [*command, "-monitor", "stdio"]
            monitor = stack.enter_context((folder / "monitor").open("w"))
            streams = {"stdin": subprocess.PIPE, "stdout": monitor}
        process = stack.enter_context(subprocess.Popen(command, cwd=PROJECT, **streams))
        stack.callback(process.terminate)
        yield process


def _end_hung_lab(process):
    """Have QEMU write to the file `monitor` where its CPU is, since a hung kernel prints nothing."""
    with suppress(subprocess.TimeoutExpired):
        process.communicate(b"info registers\nx/16i $pc - 16\ninfo lapic\nquit\n", timeout=10)


class _Run:
    def __init__(self, tests, arguments, results):
        by_file = itertools.groupby(tests, lambda test: test.partition("::")[0])
        self._batches = deque(list(batch) for _, batch in by_file)
        self._arguments, self._results = arguments, results
        self.stopping = threading.Event()

    def _next_batch(self):
        try:
            return self._batches.popleft()
        except IndexError:
            return []

    def _events(self, process, path):
        """Yield a worker's events until it exits or hangs, or the run is stopped."""
        line, heard_at = "", time.monotonic()
        with path.open() as events:
            while time.monotonic() - heard_at < _NO_EVENT_SECONDS and not self.stopping.wait(0.05):
                has_ended = process.poll() is not None
                while (line := line + events.readline()).endswith("\n"):
                    yield json.loads(line)
                    line, heard_at = "", time.monotonic()
                if has_ended:
                    return
                if time.time() - path.stat().st_mtime > _SILENCE_SECONDS:
                    if process.stdin:
                        _end_hung_lab(process)
                    return

    def _feed_worker(self, folder):
        """Feed one worker until it ends. Returns whether it ended in the middle of a test."""
        batch, began = None, time.monotonic()
        with _running_worker(self._arguments, folder) as process:
            for event in self._events(process, folder / "results/events"):
                if event["event"] == "idle":
                    batch = self._next_batch()
                    write_atomically(folder / f"results/batch-{event['batch']}", json.dumps(batch).encode())
                else:
                    batch.remove(event["test"])
                    self._results.add(
                        event["test"], event["outcome"], time.monotonic() - began, event["output"]
                    )
                began = time.monotonic()
        if self.stopping.is_set():
            return False
        if batch is None or (not batch and "Traceback" in console_of(folder)):
            raise RuntimeError(f"pytest failed outside any test:\n{console_of(folder)}")
        if batch:
            output = f"The lab ended or hung in this test. Its console:\n{console_of(folder)}"
            self._results.add(batch[0], "failed", time.monotonic() - began, output)
            if batch[1:]:
                self._batches.appendleft(batch[1:])
        return bool(batch)

    def work(self, folder):
        while self._batches and self._feed_worker(folder):
            pass


def _parse():
    parser = argparse.ArgumentParser(prog="scripts/test --lab", description=__doc__, allow_abbrev=False)
    cores = len(os.sched_getaffinity(0))
    parser.add_argument(
        "--labs", type=int, default=cores, help="how many run at once; default: one for each core"
    )
    parser.add_argument(
        "--carry-on", action="store_true", help="leave out the tests that have passed already"
    )
    results = PROJECT / ".cache/lab" / FIRECRACKER.name
    parser.add_argument("--results", type=Path, default=results, metavar="FOLDER", help=f"default: {results}")
    return parser.parse_known_args()


def main():
    options, arguments = _parse()
    if not IS_X86:
        sys.exit("the lab and its Firecracker need an x86-64 host")
    tests, folder = _collect(arguments), options.results.resolve()
    results = Results(folder, carry_on=options.carry_on)
    for earlier in [] if options.carry_on else folder.glob("lab-*"):
        shutil.rmtree(earlier)
    passed = results.passed()
    run = _Run([test for test in tests if test not in passed], arguments, results)
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: run.stopping.set())
    # The check for leaked ublk devices looks at the whole host, so workers cannot share one.
    workers = 1 if has_kvm_and_ublk() else options.labs
    print(f"{len(tests)} tests on {FIRECRACKER / 'firecracker'}, with results in {folder}", flush=True)
    with ThreadPoolExecutor(workers) as pool:
        jobs = [pool.submit(run.work, folder / f"lab-{os.getpid()}-{number}") for number in range(workers)]
    is_good = results.summarize(tests)
    for job in jobs:
        job.result()
    sys.exit(0 if is_good else 1)


if __name__ == "__main__":
    main()
