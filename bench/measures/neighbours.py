"""A command beside a sandbox that floods its disk, its network and its output, and beside one that spins."""

import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack

from bench.harness.client import Box, Client, milliseconds
from bench.harness.environment import Bench
from bench.harness.rows import Row
from tests.support.daemon import KEY, NO_SPARE_SANDBOXES, TIMEOUT
from tests.support.servers.internet import PUBLIC, empty_internet

_SPIN = "for cpu in $(seq $(nproc)); do while :; do :; done & done; wait"
_FLOOD = """
while :; do dd if=/dev/zero of=flood bs=1M count=256 oflag=direct conv=notrunc status=none || kill $$; done &
(cat /dev/zero > /dev/tcp/{address}/{port}; kill $$) &
yes
"""


def _start(undo: ExitStack, command: list[str], **streams: int) -> subprocess.Popen[bytes]:
    streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.DEVNULL, **streams}
    process = undo.enter_context(subprocess.Popen(command, **streams))
    undo.callback(process.kill)
    return process


def _times_beside(bench: Bench, client: Client, box: Box, *, floods: bool) -> list[float]:
    """The floods are read by other processes, so that they do not compete for this one's interpreter."""
    with ExitStack() as undo:
        listener = undo.enter_context(undo.enter_context(empty_internet())())
        listener.bind(("", 0))
        listener.listen()
        listener.settimeout(TIMEOUT)
        undo.callback(client.kill, neighbour := client.create())
        script = _FLOOD.format(address=PUBLIC, port=listener.getsockname()[1]) if floods else _SPIN
        aenv = [sys.executable, "-m", "aenvd.cli", "--url", client.daemon.url, "--api-key", KEY]
        running = _start(undo, [*aenv, "exec", neighbour.id, "--", "bash", "-c", script])
        if floods:
            _start(undo, ["cat"], stdin=undo.enter_context(listener.accept()[0]).fileno())
        time.sleep(bench.scaled(10, 3))  # for the neighbour to use up its bursts
        times = [milliseconds(client.run, box, "/bin/true") for _ in range(bench.scaled(200, 20))]
        if running.poll() is not None:
            raise RuntimeError(f"the neighbour's command ended early, with {running.returncode}")
        return times


def neighbours(bench: Bench) -> Iterator[Row]:
    with bench.shared_node(NO_SPARE_SANDBOXES) as client:
        box, ours, baseline = client.create(), [], []
        for _ in range(bench.scaled(30)):
            client.run(box, "/bin/true")
        for _ in range(bench.scaled(3)):
            baseline += _times_beside(bench, client, box, floods=False)
            ours += _times_beside(bench, client, box, floods=True)
    yield Row("A command, beside a flood of disk, network and output", "ms", ours, baseline, "at most", 2)
