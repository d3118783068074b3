"""Pools, admission, and what the node does when memory runs short."""

import os
import re
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import pytest
from e2b import RateLimitException, Sandbox

from aenvd._util.files import opened
from aenvd.vm.net.namespaces import FORWARDING, inside
from tests.support import leaks
from tests.support.daemon import TIMEOUT, eventually, replacing_file
from tests.support.guest.actions import assert_counting, sh, start_counter, write_random


@pytest.fixture
def on_idle_host(new_daemon, tmp_path):
    """Like `new_daemon`, but the daemon reads that all the host's memory is available.

    The watermarks apply to the host too, so other programs could hold a node below a high one for good.
    """
    text = Path("/proc/meminfo").read_text()
    total = re.search(r"MemTotal:(.*)", text)[1]
    (meminfo := tmp_path / "meminfo").write_text(re.sub(r"(?<=MemAvailable:).*", total, text))
    return partial(new_daemon, prefix=replacing_file("/proc/meminfo", meminfo))


def _spares(daemon):
    return daemon.api.get("/pools").json()["sandboxes"]["spares"]


def _metric(daemon, series):
    lines = daemon.api.get("/metrics").text.splitlines()
    return sum(float(line.split()[-1]) for line in lines if line.startswith(series))


def _vmms_with_guests(daemon):
    return {pid for pid in leaks.descendants(daemon.process.pid) if Path(f"/proc/{pid}/root/drive0").exists()}


def _cpu_ticks(pid):
    return sum(map(int, Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:13]))


def _forwards(pid):
    with opened(Path(f"/proc/{pid}/ns/net")) as namespace, inside(namespace):
        return FORWARDING.read_text().strip() == "1"


def _create_from_a_dead_spare(daemon, template):
    """The runner is stopped, so that it cannot report the spares' deaths before the create has taken one."""
    [runner] = daemon.runner_pids()
    with ThreadPoolExecutor(1) as pool:
        os.kill(runner, signal.SIGSTOP)
        try:
            for pid in _vmms_with_guests(daemon):
                os.kill(pid, signal.SIGKILL)
            # Not through the SDK, whose connection is with the runner since its last command.
            created = pool.submit(daemon.api.post, "/sandboxes", json={"templateID": template})
            eventually(lambda: daemon.api.get("/nodes").json()[0]["sandboxStartingCount"])
        finally:
            os.kill(runner, signal.SIGCONT)
    assert created.result().status_code == 201, created.result().text
    return Sandbox.connect(created.result().json()["sandboxID"])


def test_a_spare_stands_still_and_cut_off_and_is_handed_out_once(new_daemon):
    daemon = new_daemon({"pool.sandboxes.per_template": 2, "pool.sandboxes.high_watermark": 32})
    busy = Sandbox.create()
    busy.commands.run("while :; do :; done", background=True, timeout=0)
    template = busy.create_snapshot().snapshot_id
    busy.kill()
    assert _spares(daemon) == 0  # a single create does not make the pool keep a spare
    for _ in range(3):
        Sandbox.create(template).kill()
    eventually(lambda: _spares(daemon) == 2)
    waiting = _vmms_with_guests(daemon)
    ticks = sum(map(_cpu_ticks, waiting))
    time.sleep(2)
    assert sum(map(_cpu_ticks, waiting)) - ticks < 10
    assert (len(waiting), _spares(daemon), any(map(_forwards, waiting))) == (2, 2, False)

    hits = 'aenvd_pool_takes_total{outcome="hit",pool="sandboxes"}'
    before = _metric(daemon, hits)
    boxes = [Sandbox.create(template, envs={"MINE": str(number)}) for number in range(2)]
    assert _metric(daemon, hits) == before + 2
    assert all(map(_forwards, waiting))
    noise = set()
    for number, box in enumerate(boxes):
        asked = time.time()
        id, mine, clock, random = sh(
            box, "cat /run/aenv/sandbox-id; echo $MINE $EPOCHSECONDS $SRANDOM"
        ).split()
        assert (id, mine) == (box.sandbox_id, str(number))
        assert int(clock) >= int(asked) - 1
        noise.add(random)
        box.kill()
    assert len(noise) == 2
    assert not any(map(leaks.is_alive, waiting))

    eventually(lambda: _spares(daemon) == 2)
    assert sh(_create_from_a_dead_spare(daemon, template), "echo alive") == "alive"
    assert _metric(daemon, hits) == before + 3
    for phase in ("berth", "disks", "load", "hello", "record"):
        assert _metric(daemon, f'aenvd_phase_seconds_count{{operation="create",phase="{phase}"}}')
    assert _metric(daemon, 'aenvd_phase_seconds_count{operation="snapshot",phase="stall"}') == 1


def test_short_of_memory_a_node_refuses_creates_and_pauses_the_idlest_until_it_is_used(on_idle_host):
    watermarks = {"balloon_below_percent": 0, "refuse_below_percent": 60, "pause_below_percent": 60}
    daemon = on_idle_host(
        {
            "machine.mem_size_mib": 1024,
            "memory.limit_mib": 600,
            **{f"memory.{key}": value for key, value in watermarks.items()},
        }
    )
    idle = Sandbox.create(timeout=3600)
    [growing] = idle.fork(timeout=3600)
    checksum = write_random(idle, "/dev/shm/kept", 1)
    start_counter(idle)
    sh(growing, "dd if=/dev/zero of=/dev/shm/fill bs=1M count=260 status=none; sleep 1")
    eventually(lambda: daemon.stops(idle) == ["memory_pressure"])
    assert (
        "MiB of memory left" in daemon.api.get(f"/sandboxes/{idle.sandbox_id}").json()["lastStop"]["detail"]
    )
    assert daemon.stops(growing) == []
    with pytest.raises(RateLimitException, match=r"maximum number of concurrent.*MiB of memory"):
        Sandbox.create()

    growing.kill()
    assert sh(idle, "cksum < /dev/shm/kept") == checksum
    assert_counting(idle)
    eventually(lambda: daemon.api.post("/sandboxes").status_code == 201)


@pytest.mark.slow
def test_under_pressure_spares_go_and_balloons_take_guests_caches(on_idle_host):
    settings = {"memory.limit_mib": 1000, "memory.balloon_below_percent": 78, "machine.mem_size_mib": 384}
    daemon = on_idle_host({**settings, "pool.sandboxes.per_template": 1, "pool.firecracker.enabled": False})
    Sandbox.create().kill()
    box = Sandbox.create(timeout=3600)
    eventually(lambda: _spares(daemon))
    sh(box, "dd if=/dev/zero of=cached bs=1M count=220 conv=fsync status=none")
    eventually(lambda: _spares(daemon) == 0 and len(_vmms_with_guests(daemon)) == 1)
    [pid] = _vmms_with_guests(daemon)
    eventually(lambda: _metric(daemon, "aenvd_ballooned_bytes"))
    eventually(lambda: leaks.memory_bytes(pid, "RssAnon") < 200 << 20, 4 * TIMEOUT)
    # A guest that is in use gets its memory back.
    attached = box.commands.run("sleep 1000", background=True, timeout=0)
    eventually(lambda: daemon.api.get(f"/sandboxes/{box.sandbox_id}/balloon").json() == {"actualMB": 0})
    assert attached.kill()
    assert sh(box, "stat -c %s cached") == str(220 << 20)


def test_a_node_refuses_a_sandbox_that_its_disk_could_not_pause(daemon):
    as_the_daemon = ["nsenter", "--mount", f"--target={daemon.pid}"]
    subprocess.run(
        [*as_the_daemon, "mount", "-t", "tmpfs", "-o", "size=300m", "small", daemon.layers], check=True
    )
    try:
        eventually(lambda: daemon.api.post("/sandboxes", json={"templateID": "none"}).status_code != 404)
        reply = daemon.api.post("/sandboxes")
    finally:
        subprocess.run([*as_the_daemon, "umount", daemon.layers], check=True)
    assert (reply.status_code, reply.json()["error_code"]) == (429, "node_disk_exhausted")
    eventually(lambda: daemon.api.post("/sandboxes").status_code == 201)


def test_the_manuals_alert_has_its_series_before_the_first_failure(daemon):
    manual = (Path(__file__).parents[3] / "docs/operations.md").read_text()
    causes = re.search(r'aenvd_stops_total\{cause=~"(.*?)"', manual)[1].split("|")
    exported = re.findall(r'aenvd_stops_total\{cause="(\w+)"', daemon.api.get("/metrics").text)
    assert set(causes) <= set(exported)
