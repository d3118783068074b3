"""The daemon's workarounds that only Firecracker needs."""

import hashlib
import random
import shutil
import socket
from contextlib import suppress
from pathlib import Path

import pytest
from e2b import Sandbox

from aenvd._util.files import opened
from aenvd.client import Branches
from aenvd.vm.net.addresses import PUBLIC_NIC
from aenvd.vm.net.namespaces import inside
from tests.support.daemon import NO_POOLS, eventually
from tests.support.guest.actions import assert_counting, count, sh, start_counter
from tests.support.prepare import FIRECRACKER, firecracker_version
from tests.support.skips import needs_firecracker

pytestmark = needs_firecracker

_DATAGRAMS = [random.Random(number).randbytes(1400) for number in range(40)]
_RECEIVER = f"""
import hashlib, os, socket, time
receiver = socket.socket(type=socket.SOCK_DGRAM)
receiver.bind(("", 7000))
open("bound", "w")
while not os.path.exists("go"):
    time.sleep(1)
data = b"".join(receiver.recv(2000, socket.MSG_DONTWAIT) for _ in range({len(_DATAGRAMS)}))
print(hashlib.sha256(data).hexdigest())
"""


def _kernel_threads():
    for pid in Path("/proc/2/task/2/children").read_text().split():
        with suppress(FileNotFoundError):
            yield Path(f"/proc/{pid}/comm").read_text().strip(), pid


def test_its_timer_thread_is_in_its_cgroup_and_it_may_map_every_page(daemon, box):
    [pid] = daemon.vmm_pids()
    timer = dict(_kernel_threads())[f"kvm-pit/{pid}"]
    eventually(lambda: Path(f"/proc/{timer}/cgroup").read_text() == Path(f"/proc/{pid}/cgroup").read_text())
    assert int(Path("/proc/sys/vm/max_map_count").read_text()) > box.get_info().memory_mb * 256 + 60_000


def test_a_second_capture_has_the_packets_that_came_since_the_first(daemon, box):
    """The packets land in buffers that the guest offered before the first capture.

    The guest's CPUs have not written to those buffers since, so only Firecracker can know that they changed.
    """
    box.files.write("receive.py", _RECEIVER)
    box.commands.run("python3 -I -S receive.py > result 2>&1", background=True, timeout=0)
    eventually(lambda: box.files.exists("bound"))
    [pid] = daemon.vmm_pids()
    with opened(Path(f"/proc/{pid}/ns/net")) as namespace, inside(namespace):
        sender = socket.socket(type=socket.SOCK_DGRAM)
    with sender:
        sender.sendto(b"so that Firecracker takes the buffers", (PUBLIC_NIC.guest, 7001))
        sh(box, "true")
        Branches(box).checkpoint()
        for datagram in _DATAGRAMS:
            sender.sendto(datagram, (PUBLIC_NIC.guest, 7000))
    sh(box, "true")
    box.pause()
    box.connect(timeout=3600).files.write("go", "")
    result = eventually(lambda: box.files.read("result"))
    assert result.strip() == hashlib.sha256(b"".join(_DATAGRAMS)).hexdigest()


def test_memory_resumes_under_the_firecracker_that_saved_it(new_daemon, tmp_path):
    if firecracker_version() < (1, 13):
        pytest.skip("Firecracker 1.12 cannot imitate 1.13, whose request for a load differs")
    installed = shutil.copytree(FIRECRACKER, tmp_path / "installed")
    # With no spare, which would have been launched before the upgrade.
    daemon = new_daemon({"firecracker.binary_path": str(installed / "firecracker"), **NO_POOLS})
    series = daemon.api.get("/nodes").json()[0]["vmm"]

    # Imitate an upgrade in place: patch the same program so that it reports the next minor version.
    version = next((daemon.home / "vmms").iterdir()).name.partition("-v")[2].encode()
    newer = b"1.%d.%s" % (int(version.split(b".")[1]) + 1, version.split(b".")[2])
    program = (installed / "firecracker").read_bytes()
    (installed / "firecracker").write_bytes(program.replace(version, newer))
    # Until its restart, the daemon must keep to the version that it records with the memory.
    start_counter(box := Sandbox.create(timeout=3600))
    reached = count(box)
    [pid] = daemon.vmm_pids()
    assert Path(f"/proc/{pid}/exe").read_bytes() == program
    daemon.forget_idle()
    daemon.restart()
    assert daemon.api.get("/nodes").json()[0]["vmm"] != series

    for _ in range(2):  # twice, since the pause after a resume is also saved by the old Firecracker
        assert_counting(box.connect(timeout=3600), reached)
        [pid] = daemon.vmm_pids()
        assert Path(f"/proc/{pid}/exe").read_bytes() == program
        box.pause()
    assert sh(Sandbox.create(), "echo new") == "new"
    [pid] = daemon.vmm_pids()
    assert Path(f"/proc/{pid}/exe").read_bytes() != program
