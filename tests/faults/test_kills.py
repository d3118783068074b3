"""Injects faults at random moments of every operation. AENVD_TEST_KILLS and AENVD_TEST_SEED vary the run."""

import itertools
import os
import random
import shutil
import signal
import subprocess
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import httpx
import pytest

from tests.support import leaks
from tests.support.daemon import AENVD, NO_POOLS, SMALL_GUESTS, Daemon, eventually
from tests.support.faults import marks
from tests.support.faults.marks import Mark
from tests.support.faults.power import power_supply
from tests.support.images import start_build

KILLS, SEED = (
    int(os.environ.get(f"AENVD_TEST_{name}", usual)) for name, usual in (("KILLS", 7), ("SEED", 1))
)
FAULTS = ("daemon", "runner", "whole node", "vmm", "worker", "frozen worker", "power")
OPERATIONS = ("create", "pause", "resume", "snapshot", "fork", "rollback", "build", "collect")
# The faults that may cost a running sandbox its memory, with the cause that is then reported.
CAUSES = {"runner": "node_lost", "whole node": "node_lost", "vmm": "vmm_crash"}
_IS_VICTIM = {"daemon": leaks.is_daemon, "runner": leaks.is_runner, "vmm": leaks.is_vmm}


class Trial:
    """One operation under a fault. It tracks the acknowledged state, all of which must survive."""

    def __init__(self, daemon, kept):
        self.daemon, self.snapshots = daemon, dict(kept)
        self.id = marks.create(daemon)
        self.possible = {self.id: {marks.set_mark(daemon, self.id)}}  # each sandbox's acceptable marks
        self.earlier = {Mark(None, None), self.mark}  # those that a power loss may go back to
        self.paused, self.checkpoint, self.template = False, None, None

    @property
    def mark(self):
        [mark] = self.possible[self.id]
        return mark

    def prepare(self, operation):
        if operation == "resume":
            marks.ask(self.daemon, self.id, "pause")
        elif operation == "rollback":
            self.checkpoint = marks.ask(self.daemon, self.id, "checkpoints")["checkpointID"], self.mark
            self.possible[self.id] = {marks.set_mark(self.daemon, self.id)}
        elif operation == "collect":
            marks.ask(self.daemon, self.id, "snapshots", name="garbage")

    def create(self):
        self.possible[marks.create(self.daemon, "kept")] = {self.snapshots["kept"]}

    def pause(self):
        marks.ask(self.daemon, self.id, "pause")
        self.paused = True

    def resume(self):
        marks.resume(self.daemon, self.id)

    def snapshot(self):
        marks.ask(self.daemon, self.id, "snapshots", name="new")
        self.snapshots["new"] = self.mark

    def fork(self):
        self.possible[marks.fork(self.daemon, self.id)] = {self.mark}

    def rollback(self):
        self.possible[self.id].add(self.checkpoint[1])
        marks.ask(self.daemon, self.id, "rollback", checkpointID=self.checkpoint[0])
        self.possible[self.id] = {self.checkpoint[1]}

    def build(self):
        text = os.urandom(8).hex()
        step = {"type": "RUN", "args": [f"printf {text} > /home/user/mark"]}
        route = start_build(self.daemon, "built", fromTemplate="base", steps=[step])
        self.template = Mark(None, text.encode())

        def status():
            return self.daemon.api.get(route).raise_for_status().json()["status"]

        eventually(lambda: status() != "building")
        if status() == "ready":
            self.snapshots["built"] = self.template

    def collect(self):
        self.daemon.api.delete("/templates/garbage").raise_for_status()
        time.sleep(0.1)  # the collector runs after the reply

    def _check_sandbox(self, id, possible, fault):
        """Check that the sandbox has one of the `possible` marks, and return its outcome for the tally."""
        api = self.daemon.api
        described = api.get(f"/sandboxes/{id}")
        if described.status_code == 404:
            assert fault == "power", described.text
            # A power cut can lose the newest records, and then the sandbox has no stops either.
            stops = api.get(f"/sandboxes/{id}/stops")
            assert stops.status_code == 404 or stops.json()[0]["cause"] == "power_loss"
            return "lost with the power"
        outcome = "ran on"
        if described.json()["state"] == "paused":
            reply, outcome = api.post(f"/sandboxes/{id}/connect", json={"timeout": 3600}), "resumed"
            if reply.status_code == 409 and fault == "power":
                assert reply.json()["error_code"] == "sandbox_rewound"
                checkpoint = api.get(f"/sandboxes/{id}/checkpoints").json()[-1]["checkpointID"]
                marks.ask(self.daemon, id, "rollback", checkpointID=checkpoint)
                possible, outcome = possible | self.earlier, "rewound"
            elif reply.status_code == 409:
                assert not (id == self.id and self.paused), "an acknowledged pause lost its memory"
                assert reply.json()["error_code"] == "sandbox_memory_lost"
                assert described.json()["lastStop"]["cause"] == CAUSES.get(fault), described.text
                marks.resume(self.daemon, id, memory=False)
                possible, outcome = {Mark(None, each.disk) for each in possible}, "rebooted"
        assert marks.read_mark(self.daemon, id) in possible
        return outcome

    def check(self, fault):
        daemon, outcomes = self.daemon, []
        listed = {each["sandboxID"] for each in daemon.api.get("/v2/sandboxes").json()}
        # An unacknowledged sandbox or snapshot may exist too, but it must be intact.
        anything = {*self.possible[self.id], self.snapshots["kept"]}
        for id in listed | self.possible.keys():
            outcomes.append(self._check_sandbox(id, self.possible.get(id, anything), fault))
        if self.checkpoint and fault != "power":
            marks.ask(daemon, self.id, "rollback", checkpointID=self.checkpoint[0])
            assert marks.read_mark(daemon, self.id) == self.checkpoint[1]
        for name in ("kept", "new", "built", "garbage"):
            if name in self.snapshots or daemon.api.get(f"/templates/{name}").is_success:
                possible = {self.snapshots[name]} if name in self.snapshots else {*anything, self.template}
                assert marks.mark_of(daemon, name) in possible
                if name != "kept":
                    daemon.api.delete(f"/templates/{name}").raise_for_status()
        marks.kill(daemon, *listed)
        return outcomes


def _strike(daemon, supply, fault, chance):
    """Inject `fault`, and return the PIDs that must exit before the node has settled."""
    children = leaks.descendants(daemon.process.pid)
    if fault == "power":
        supply.cut_from(daemon)
    elif fault == "whole node":
        daemon.stop(signal.SIGKILL)
    victims = list(filter(_IS_VICTIM.get(fault, leaks.is_worker), children)) if daemon.running else []
    victims = chance.sample(victims, min(len(victims), 1))
    for pid in victims:
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGSTOP if fault == "frozen worker" else signal.SIGKILL)
    return victims


def _is_settled(daemon):
    """Whether every sandbox that is listed as running answers a request."""
    with suppress(httpx.HTTPError):
        return all(marks.read_mark(daemon, each["sandboxID"]) for each in daemon.api.get("/sandboxes").json())


@pytest.fixture
def powered(shared_daemon, tmp_path):
    with power_supply(tmp_path) as supply:
        # With no spares, every VMM is a sandbox's or a build's.
        settings = {
            **NO_POOLS,
            "block.worker_stall_limit_secs": 4,
        }
        daemon = Daemon(supply.home, {**SMALL_GUESTS, **settings})
        daemon.command, daemon.log_path = [*supply.prefix, *daemon.command], tmp_path / "daemon.log"
        shutil.copytree(
            shared_daemon.repository, daemon.repository, ignore=shutil.ignore_patterns("pins", "sweeps", ".*")
        )
        subprocess.run(["sync", "--file-system", supply.home], check=True)
        try:
            yield daemon.start(), supply
        finally:
            if daemon.running:
                daemon.stop(signal.SIGKILL)
            print(daemon.log_path.read_text()[-6000:])


@pytest.mark.timeout(300 + 60 * KILLS)
@pytest.mark.slow
def test_all_that_was_acknowledged_survives(powered):
    (daemon, supply), chance, tally = powered, random.Random(SEED), Counter()
    kept = {"kept": marks.set_mark(daemon, id := marks.create(daemon))}
    marks.ask(daemon, id, "snapshots", name="kept")
    marks.kill(daemon, id)
    # The numbers of faults and operations are coprime, so 56 trials cover every pair.
    plan = zip(
        *(itertools.cycle(chance.sample(each, len(each))) for each in (FAULTS, OPERATIONS)), strict=False
    )
    usual_seconds = {"build": 8}

    for number, (fault, operation) in enumerate(itertools.islice(plan, KILLS)):
        (trial := Trial(daemon, kept)).prepare(operation)
        delay = chance.uniform(0, 1.2) * usual_seconds.setdefault(operation, 0.25)
        print(f"{number}: {fault}, {delay:.3f} s into a {operation}", flush=True)
        with ThreadPoolExecutor() as pool:
            began, attempt = time.monotonic(), pool.submit(getattr(trial, operation))
            with suppress(TimeoutError):
                attempt.result(delay)
                usual_seconds[operation] = time.monotonic() - began
            tally["during" if not attempt.done() else "just after"] += 1
            victims = _strike(daemon, supply, fault, chance)
            with suppress(httpx.HTTPError):
                attempt.result()
        eventually(lambda: not any(map(leaks.is_alive, victims)))  # noqa: B023
        if fault == "power":
            supply.switch_off()
            supply.switch_on()
        daemon.start()
        eventually(lambda: _is_settled(daemon))
        tally.update(trial.check(fault))
        assert [line for line in daemon.take_errors() if "Traceback" in line] == []
        daemon.assert_nothing_leaked()

    print(dict(tally))
    verdict = subprocess.run([*AENVD, "verify"], env=daemon.environment, capture_output=True, text=True)
    assert (verdict.returncode, verdict.stdout[:3]) == (0, "ok:"), verdict
