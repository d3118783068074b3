"""Whether a guest stays responsive while one of its disk reads waits for a slow registry."""

import itertools
import os
import shutil
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from statistics import median

from aenvd._util.files import MIB, opened
from aenvd._util.mkfs import make_filesystem
from aenvd.snap.format.layer import layer_from_sparse_file
from bench.harness.client import Box, Client, milliseconds
from bench.harness.environment import Bench
from bench.harness.rows import Row
from tests.support.daemon import NO_SPARE_SANDBOXES, TIMEOUT
from tests.support.images import digest, put_image
from tests.support.overlaybd import marks
from tests.support.servers.relay import Relay, serving
from tests.support.servers.services import running_registry

_DELAY_SECONDS = 2
_BLOCK = 4096
# Reads from the registry are this far apart, so that read-ahead has not already fetched the next one.
_STRIDE = MIB


class _SlowRelay(Relay):
    """Once armed, it delays the next request for a range of a blob."""

    def __init__(self, target_port: int) -> None:
        super().__init__(target_port)
        self.armed, self.holding = threading.Event(), threading.Event()

    def meddle(self, data: bytes, is_reply: bool, connection: dict[str, object]) -> bytes:
        if self.armed.is_set() and not is_reply and b"\r\nrange:" in data.lower():
            self.armed.clear()
            self.holding.set()
            time.sleep(_DELAY_SECONDS)
            self.holding.clear()
        return data


def _make_layer(folder: Path, data_size: int) -> bytes:
    """A root filesystem with busybox and /data, in overlaybd's format, which a node reads on demand."""
    (folder / "tree/bin").mkdir(parents=True)
    shutil.copy(shutil.which("busybox") or "busybox", folder / "tree/bin/busybox")
    for applet in ("sh", "dd", "true"):
        (folder / "tree/bin" / applet).symlink_to("busybox")
    (folder / "tree/data").write_bytes(os.urandom(data_size))
    make_filesystem(folder / "image", 64 * MIB, "-d", folder / "tree")
    with opened(folder / "image") as fd:
        layer_from_sparse_file(fd, folder / "layer")
    return (folder / "layer").read_bytes()


def _read(client: Client, box: Box, offset: int) -> None:
    """Read one block of /data with O_DIRECT, so that the disk must answer and not the guest's page cache."""
    block = (f"bs={_BLOCK}", "count=1", f"skip={offset // _BLOCK}")
    client.run(box, "/bin/dd", "if=/data", "of=/dev/null", "iflag=direct", *block)


def _time_while_waiting(relay: _SlowRelay, far_read: Callable[[], None], action: Callable[[], None]) -> float:
    with ThreadPoolExecutor(1) as thread:
        relay.armed.set()
        reading = thread.submit(milliseconds, far_read)
        while not relay.holding.wait(0.1) and not reading.done():
            pass
        time.sleep(0.1)
        was_waiting = relay.holding.is_set() and not reading.done()
        taken = milliseconds(action)
        if reading.result(TIMEOUT) < 1000 * _DELAY_SECONDS or not was_waiting:
            raise RuntimeError("the read that was meant to wait for the registry did not")
    return taken


def _time_with_none_waiting(far_read: Callable[[], None], action: Callable[[], None]) -> float:
    far_read()
    time.sleep(0.1)
    return milliseconds(action)


def waiting_reads(bench: Bench) -> Iterator[Row]:
    rounds = bench.scaled(9, lab=5)
    with (
        bench.shared_node(NO_SPARE_SANDBOXES) as client,
        bench.scratch() as folder,
        running_registry(folder) as registry,
        serving(_SlowRelay(int(registry.host.rpartition(":")[2]))) as relay,
    ):
        # A stride for each read (two rows, each with two sides), and two at each end for what a start reads.
        layer = _make_layer(folder, (4 * rounds + 4) * _STRIDE)
        put_image(registry, "slow", [layer], [digest(layer)], marks=marks)
        box = client.cold_start(f"127.0.0.1:{relay.port}/slow")
        other_client, offsets = Client(client.daemon), itertools.count(2 * _STRIDE, _STRIDE)

        def far_read() -> None:
            _read(other_client, box, next(offsets))

        actions = {
            "A cached read": partial(_read, client, box, 0),
            "A trivial command": partial(client.run, box, "/bin/true"),
        }
        for name, action in actions.items():
            action()
            client.settle()
            ours, baseline = [], []
            for _ in range(rounds):
                baseline.append(_time_with_none_waiting(far_read, action))
                ours.append(_time_while_waiting(relay, far_read, action))
            if median(baseline) > 1000 * _DELAY_SECONDS / 3 and not bench.tiny:
                raise RuntimeError(f"{name} takes {median(baseline):.0f} ms here, which would hide a delay")
            yield Row(f"{name}, while a read waits {_DELAY_SECONDS} s", "ms", ours, baseline, "at most", 2)
