"""Sandboxes outlive the daemon. AENVD_TEST_KILLS and AENVD_TEST_SEED vary the random run."""

import os
import random
import signal
import time
from collections import Counter
from contextlib import suppress

import httpx
import pytest
from e2b import Sandbox

from tests.faults.test_kills import KILLS, SEED
from tests.support import leaks
from tests.support.daemon import KEY, NO_SPARE_SANDBOXES, SMALL_GUESTS, TIMEOUT, eventually
from tests.support.faults import marks
from tests.support.faults.load import Writer, under_load
from tests.support.faults.transitions import states
from tests.support.guest.actions import numbers, start_unread


def _kill_one(pids, chance):
    with suppress(ProcessLookupError):
        os.kill(chance.choice(pids), signal.SIGKILL)


@pytest.mark.timeout(300 + 30 * KILLS)
def test_random_kills_of_daemons_and_block_workers_under_load_lose_nothing(new_daemon):
    daemon, chance, tally = new_daemon(SMALL_GUESTS), random.Random(SEED), Counter()
    with under_load(daemon, SEED, may_be_cut=True) as wait_for_progress:
        for number in range(KILLS):
            victim = ("daemon", "worker")[number % 2]
            time.sleep(chance.uniform(0, 0.5))
            _kill_one(eventually(daemon.daemon_pids if victim == "daemon" else daemon.worker_pids), chance)
            tally[victim] += 1
            if chance.random() < 0.8:  # otherwise the next kill may fall within the recovery from this one
                wait_for_progress()
        wait_for_progress()
    print(dict(tally))
    assert [line for line in daemon.take_errors() if "Traceback" in line] == []


@pytest.mark.slow
def test_the_next_daemon_keeps_output_and_applies_the_timeouts_that_passed(new_daemon):
    daemon = new_daemon(SMALL_GUESTS)
    box = Sandbox.create(timeout=3600)
    paused, killed = marks.create(daemon, autoPause=True), marks.create(daemon, autoPause=False)
    mark, pid = marks.set_mark(daemon, paused), start_unread(box, "sleep 1; seq 100000")
    for id in (paused, killed):
        marks.ask(daemon, id, "timeout", timeout=2)
    daemon.process.send_signal(signal.SIGSTOP)  # so that the node has no daemon for a while
    os.kill(daemon.pid, signal.SIGKILL)
    time.sleep(3)
    with httpx.Client(base_url=daemon.url, timeout=0.2) as impatient, pytest.raises(httpx.ReadTimeout):
        impatient.get("/health")  # it waits, and is not refused
    daemon.process.send_signal(signal.SIGCONT)

    eventually(lambda: states(daemon) == {box.sandbox_id: "running", paused: "paused"})
    is_whole = box.commands.connect(pid).wait().stdout == numbers(100000)
    assert is_whole
    marks.resume(daemon, paused)
    assert marks.read_mark(daemon, paused) == mark
    [error] = daemon.take_errors()
    assert "the last daemon failed" in error


@pytest.mark.slow
def test_a_killed_serve_leaves_sandboxes_for_the_next_and_a_stop_then_leaves_nothing(new_daemon):
    daemon = new_daemon(SMALL_GUESTS)
    writer, [runner], first = Writer(), daemon.runner_pids(), daemon.pid
    daemon.process.kill()
    daemon.process.wait()
    eventually(lambda: not leaks.is_alive(first))
    writer.wait_for_more()

    daemon.start()
    writer.finish()
    left = [runner, *leaks.descendants(runner)]
    daemon.stop()
    eventually(lambda: not any(map(leaks.is_alive, left)))
    assert list(daemon.home.glob("processes/*")) == []
    assert daemon.start().stops(writer.box) == ["shutdown"]


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
@pytest.mark.slow
def test_a_lost_runner_costs_only_the_memory_of_its_own_sandboxes(new_daemon, number):
    settings = {"orchestrator.runners": 2, "orchestrator.runner_stall_limit_secs": TIMEOUT // 10}
    daemon = new_daemon({**SMALL_GUESTS, **settings, **NO_SPARE_SANDBOXES})
    written = {(id := marks.create(daemon)): marks.set_mark(daemon, id) for _ in range(2)}
    os.kill(daemon.runner_pids()[0], number)

    eventually(lambda: sorted(states(daemon).values()) == ["paused", "running"])
    spared, lost = sorted(written, key=lambda id: states(daemon)[id] == "paused")
    assert marks.read_mark(daemon, spared) == written[spared]
    assert daemon.api.get(f"/sandboxes/{lost}").json()["lastStop"]["cause"] == "node_lost"
    assert daemon.api.post(f"/sandboxes/{lost}/connect").json()["error_code"] == "sandbox_memory_lost"
    marks.resume(daemon, lost, memory=False)
    assert marks.read_mark(daemon, lost) == marks.Mark(None, written[lost].disk)
    assert "a runner stopped" in "".join(daemon.take_errors())


def test_the_data_path_does_not_need_the_daemon(new_daemon):
    daemon = new_daemon({**SMALL_GUESTS, "orchestrator.runners": 2})
    boxes = [Sandbox.create(timeout=3600) for _ in range(2)]
    with daemon.envd(boxes[0]) as first, daemon.envd(boxes[1]) as second:
        for envd in (first, second):
            assert envd.get("/health").status_code == 204  # the connection now belongs to the runner
        os.kill(pid := daemon.pid, signal.SIGSTOP)
        try:
            for envd in (first, second):
                content, kind = os.urandom(1 << 20), {"Content-Type": "application/octet-stream"}
                envd.post("/files?path=/tmp/file", content=content, headers=kind).raise_for_status()
                assert envd.get("/files?path=/tmp/file").content == content
        finally:
            os.kill(pid, signal.SIGCONT)
        # One connection may still reach the control plane, and a sandbox of another runner.
        assert first.get("/health", headers=second.headers).status_code == 204
        del first.headers["E2b-Sandbox-Id"]
        assert len(first.get("/sandboxes", headers={"X-API-Key": KEY}).json()) == 2
