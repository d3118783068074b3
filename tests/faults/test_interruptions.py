"""Each transition is cancelled at each of its awaits, and is refused each resource that it takes.

Afterwards the sandbox is in the state that the reply implies, it works, and nothing has leaked.
"""

import json
import time
from contextlib import contextmanager

import httpx
import pytest

from tests.e2e.conftest import own_daemon
from tests.support.daemon import NO_POOLS, SMALL_GUESTS, eventually
from tests.support.faults import marks
from tests.support.faults.interruptions import Interrupter
from tests.support.faults.transitions import (
    Transition,
    assert_works,
    check_outcome,
    either,
    states,
    stored_records,
    try_points,
)


def _assert_logged(daemon, message):
    last = [line for line in daemon.log_path.read_text().splitlines() if "create failed" in line][-1]
    assert json.loads(last)["error"] in message


class Create(Transition):
    def prepare(self):
        pass

    def act(self):
        return self.api.post("/sandboxes", json={"templateID": "base", "timeout": 3600})

    def check(self, succeeded, reply):
        assert list(states(self.daemon).values()) in either(succeeded, [], ["running"])
        if succeeded is False:
            _assert_logged(self.daemon, reply.json()["message"])
        id = next(iter(states(self.daemon)), None) or marks.create(self.daemon)
        marks.run(self.daemon, id, ":")


class PooledCreate(Create):
    """A create that takes a spare. The injected shortages also hit the pool's refill that follows."""

    def prepare(self):
        for _ in range(2):
            marks.kill(self.daemon, marks.create(self.daemon))
        eventually(lambda: self.daemon.api.get("/pools").json()["sandboxes"]["spares"])

    def act(self):
        reply = super().act()
        time.sleep(0.5)
        return reply


class Pause(Transition):
    after = "paused"

    def act(self):
        return self.post("pause")


class Resume(Transition):
    before = "paused"

    def act(self):
        return self.post("connect", timeout=3600)


class AutoResume(Transition):
    before, options = "paused", {"autoPause": True, "autoResume": {"enabled": True}}

    def prepare(self):
        super().prepare()
        self.headers = marks.headers_for(self.daemon, self.id)

    def act(self):
        return self.api.get("/envs", headers=self.headers)


class Snapshot(Transition):
    def act(self):
        return self.post("snapshots", name="taken")

    def check(self, succeeded, reply):
        super().check(succeeded, reply)
        # If only the commit's last flush fails, the snapshot exists despite the error.
        if succeeded or self.daemon.api.get("/snapshots").json():
            assert marks.mark_of(self.daemon, "taken") == self.mark


class Checkpoint(Transition):
    def act(self):
        return self.post("checkpoints")

    def check(self, succeeded, reply):
        super().check(succeeded, reply)
        taken = self.daemon.api.get(f"/sandboxes/{self.id}/checkpoints").json()
        assert len(taken) in either(succeeded, 0, 1)
        for each in taken:
            marks.ask(self.daemon, self.id, "rollback", checkpointID=each["checkpointID"])
            assert marks.read_mark(self.daemon, self.id) == self.mark


class Fork(Transition):
    def act(self):
        return self.post("fork", timeout=3600)

    def check(self, succeeded, reply):
        if succeeded and (error := reply.json()[0].get("error")):
            succeeded = False
            _assert_logged(self.daemon, error["message"])
        children = states(self.daemon).keys() - {self.id}
        assert len(children) in either(succeeded, 0, 1)
        for child in children:
            assert marks.read_mark(self.daemon, child) == self.mark
        super().check(succeeded, reply)


class Rollback(Transition):
    def prepare(self):
        super().prepare()
        self.checkpoint = marks.ask(self.daemon, self.id, "checkpoints")["checkpointID"]
        self.later_mark = marks.set_mark(self.daemon, self.id)

    def act(self):
        return self.post("rollback", checkpointID=self.checkpoint)

    def check(self, succeeded, reply):
        assert states(self.daemon) == {self.id: "running"}
        assert_works(self.daemon, self.id, *either(succeeded, self.later_mark, self.mark))


class Kill(Transition):
    after = None

    def act(self):
        return self.api.delete(f"/sandboxes/{self.id}")


class Timeout(Transition):
    """No client can retry an expiry, so the sandbox must end up paused whatever fails."""

    target, after, options = "expiry", "paused", {"autoPause": True}

    def prepare(self):
        super().prepare()
        marks.ask(self.daemon, self.id, "timeout", timeout=1)

    def act(self):
        eventually(lambda: self.api.get(f"/sandboxes/{self.id}").json().get("state") == "paused")
        return httpx.Response(204)


TRANSITIONS = [Create, Pause, Resume, AutoResume, Snapshot, Checkpoint, Fork, Rollback, Kill, Timeout]
# The points of one transition can take a lab hours. In parts, a run that was stopped can carry on.
_PARTS = 4


@contextmanager
def _instrumented(shared_daemon, tmp_path_factory, settings):
    with own_daemon(shared_daemon, tmp_path_factory, {**SMALL_GUESTS, **settings}, start=False) as daemon:
        interrupter = Interrupter(daemon, tmp_path_factory.mktemp("instruments"))
        marks.kill(daemon, marks.create(daemon.start()))  # warm up: the first create does extra work
        yield interrupter


@pytest.fixture(scope="module")
def interrupter(shared_daemon, tmp_path_factory):
    with _instrumented(shared_daemon, tmp_path_factory, NO_POOLS) as running:
        yield running


@pytest.mark.parametrize("kind", TRANSITIONS)
@pytest.mark.slow
def test_a_sample_of_interruptions(interrupter, kind):
    try_points(interrupter, kind, 1)


def test_a_hang_up_just_as_an_auto_resume_is_recorded(interrupter):
    daemon = interrupter.daemon
    transition = AutoResume(daemon, interrupter.api)
    _, points = interrupter.list_points(transition.act, "request")
    for point in [point for point in points if point.fault == "cancel"][-12:]:
        marks.ask(daemon, transition.id, "pause")
        interrupter.interrupt(transition.act, "request", point)
        assert marks.read_mark(daemon, transition.id) == transition.mark
    check_outcome(transition, transition.act(), daemon.worker_pids())


@pytest.mark.long
@pytest.mark.timeout(7200)
@pytest.mark.parametrize("part", range(_PARTS))
@pytest.mark.parametrize("kind", TRANSITIONS)
def test_every_interruption(interrupter, kind, part):
    try_points(interrupter, kind, part=part, parts=_PARTS)


@pytest.mark.long
@pytest.mark.timeout(7200)
@pytest.mark.parametrize("part", range(_PARTS))
def test_every_interruption_of_a_pooled_create(shared_daemon, tmp_path_factory, part):
    with _instrumented(shared_daemon, tmp_path_factory, {}) as pooled:
        try_points(pooled, PooledCreate, part=part, parts=_PARTS)


def _paused_after(daemon, commands):
    id = marks.create(daemon)
    marks.run(daemon, id, f"seq 1000001 {1000000 + 200 * commands} > /dev/ttyS0")
    for _ in range(commands - 1):
        marks.run(daemon, id, ": " + "x" * 200)
    marks.ask(daemon, id, "pause")
    eventually(lambda: not daemon.vmm_pids() and stored_records(daemon)[id].unflushed_in is None)
    return id


def test_a_paused_sandbox_takes_little_of_the_daemons_memory(interrupter):
    daemon = interrupter.daemon
    brief, busy = _paused_after(daemon, 1), _paused_after(daemon, 30)
    assert "1005000" in daemon.api.get(f"/sandboxes/{busy}/serial").text
    assert len(daemon.api.get(f"/v2/sandboxes/{busy}/logs").json()["logs"]) > 30
    print(sizes := interrupter.sandbox_sizes())
    assert all(2 << 10 < sizes[id] < 30 << 10 for id in (brief, busy))
    marks.kill(daemon, brief, busy)
    daemon.assert_nothing_leaked()
