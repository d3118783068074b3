"""Each guest's limits. A limit gives the least time that some work takes, so no slow host fails these."""

import threading
import time
from contextlib import ExitStack, suppress

import pytest
from e2b import Sandbox

from tests.support.daemon import NO_SPARE_SANDBOXES, SMALL_GUESTS, eventually
from tests.support.guest.actions import sh
from tests.support.servers.internet import PUBLIC, empty_internet

_READ = "dd if=/dev/vda of=/dev/null iflag=direct status=none"


def _seconds(box, command):
    began = time.monotonic()
    sh(box, command, user="root")
    return time.monotonic() - began


@pytest.fixture
def port():
    """A server on the tests' internet. It reads until "end", or answers "get" with 3 MiB."""

    def attend(client):
        with client, suppress(OSError):
            while (data := client.recv(1 << 20)) and not data.endswith(b"d"):
                if data == b"get":
                    client.sendall(bytes(3 << 20))
                    return

    def serve():
        with suppress(OSError):
            while True:
                threading.Thread(target=attend, args=listener.accept()[:1], daemon=True).start()

    with ExitStack() as undo:
        listener = undo.enter_context(undo.enter_context(empty_internet())())
        listener.bind(("", 0))
        listener.listen(64)
        threading.Thread(target=serve, daemon=True).start()
        yield listener.getsockname()[1]


def test_a_guests_bandwidth_and_connections_are_limited(new_daemon, port):
    limits = {"disk_mib_per_sec": 16, "network_mib_per_sec": 1, "connections": 5, "connections_per_sec": 10}
    settings = {f"limits.{name}": value for name, value in limits.items()}
    daemon = new_daemon({**SMALL_GUESTS, **settings, "limits.burst_secs": 1})
    box, server = Sandbox.create(), f"/dev/tcp/{PUBLIC}/{port}"
    assert _seconds(box, f"{_READ} bs=1M count=40") > 1
    assert _seconds(box, f"exec 3<>{server}; printf get >&3; test $(wc -c <&3) = {3 << 20}") > 1.5
    assert _seconds(box, f"exec 3<>{server}; head -c 3M /dev/zero >&3; printf end >&3; cat <&3") > 1.5
    assert _seconds(box, f"for n in $(seq 30); do : <>{server}; done 2>/dev/null; true") > 0.9
    hold = f"for n in $(seq 9); do exec {{fd}}<>{server} && echo open; done 2>/dev/null; true"
    eventually(lambda: sh(box, hold).split() == ["open"] * 5)
    record = f"/unstable/sandboxes/{box.sandbox_id}/record"
    eventually(lambda: "limit" in [each.get("by") for each in daemon.api.get(record).json()["egress"]])


@pytest.mark.long
def test_disk_limits_bind_a_guest_that_was_saved_without_them_and_hold_up_no_capture(new_daemon):
    unlimited = {"limits.disk_mib_per_sec": 0, "limits.disk_ops_per_sec": 0, "limits.burst_secs": 1}
    daemon = new_daemon({**SMALL_GUESTS, **unlimited, **NO_SPARE_SANDBOXES})
    box, reads = Sandbox.create(timeout=36000), (f"{_READ} bs=256k count=32", f"{_READ} bs=512 count=1200")
    print("with no limits:", [_seconds(box, read) for read in reads])
    # Most of this stays in the guest's page cache. At the limit, writing it would outlast a request.
    cached_mib = 100
    sh(box, "cd /proc/sys/vm; echo 0 > dirty_writeback_centisecs; echo 90 | tee dirty_*ratio", user="root")
    sh(box, f"dd if=/dev/zero of=cached bs=1M count={cached_mib}")
    box.pause()
    daemon.stop()
    daemon.settings |= {"limits.disk_mib_per_sec": 1, "limits.disk_ops_per_sec": 200}
    daemon.start()
    box.connect()
    print("with limits:", seconds := [_seconds(box, read) for read in reads])
    # Firecracker refills a bucket only once it is empty, so after an idle spell it allows two bursts.
    assert seconds[0] > 5.5
    assert seconds[1] > 3.5

    assert int(sh(box, "grep Dirty /proc/meminfo").split()[1]) > 700 * cached_mib
    daemon.api.post(f"/sandboxes/{box.sandbox_id}/snapshots", json={"memory": False}).raise_for_status()
    print("after a capture:", again := _seconds(box, reads[0]))
    assert again > 5.5

    # These readers keep requests waiting at the limiter through a pause and a kill.
    sh(box, f"for n in $(seq 4); do {_READ} bs=1M skip=${{n}}000 & done >/dev/null 2>&1", user="root")
    box.pause()
    box.connect()
    box.kill()
