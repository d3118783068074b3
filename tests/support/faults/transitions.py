"""Interrupts a transition at one point after another, and checks what each interruption leaves."""

import base64
import json
import math
import os
import random
import re
import sqlite3
import zlib
from contextlib import closing

from aenvd._util import serialization
from aenvd.sandbox.model import Record
from tests.support.daemon import eventually
from tests.support.faults import marks
from tests.support.faults.interruptions import CANCELLED

_SEED = int(os.environ.get("AENVD_TEST_SEED", "0"))
_ONLY = os.environ.get("AENVD_TEST_POINT", "")  # only points whose description has this text are tried


_LINES = 100_000  # more than a spool keeps in memory


def _stream(daemon, id, method, **fields):
    message = json.dumps(fields).encode()
    headers = marks.headers_for(daemon, id) | {"Content-Type": "application/connect+json"}
    content = b"\0" + len(message).to_bytes(4) + message
    return daemon.api.stream("POST", f"/process.Process/{method}", content=content, headers=headers)


def leave_unread_output(daemon, id):
    marks.run(daemon, id, "mkfifo -m 666 /tmp/pipe")
    process = {"cmd": "/bin/cat", "args": ["/tmp/pipe"]}
    with _stream(daemon, id, "Start", process=process, tag="unread", stdin=False) as reply:
        assert b"pid" in next(reply.iter_bytes())
    marks.run(daemon, id, f"seq {_LINES} > /tmp/pipe")


def _assert_output_is_whole(daemon, id):
    with _stream(daemon, id, "Connect", process={"tag": "unread"}) as reply:
        output = b"".join(map(base64.b64decode, re.findall(rb'"stdout":"(.*?)"', reply.read())))
    is_whole = output.split() == [b"%d" % (number + 1) for number in range(_LINES)]
    assert is_whole, reply.content[-300:]


class Transition:
    """An operation to interrupt, with its set-up and its checks. A new instance is made for each attempt.

    `check` is told whether the operation succeeded, or None if the client got no reply.
    """

    target, before, after, options = "request", "running", "running", {}

    def __init__(self, daemon, api):
        self.daemon, self.api = daemon, api
        self.prepare()

    def prepare(self):
        self.id = marks.create(self.daemon, **self.options)
        leave_unread_output(self.daemon, self.id)
        self.mark = marks.set_mark(self.daemon, self.id)
        if self.before == "paused":
            marks.ask(self.daemon, self.id, "pause")

    def post(self, action, **body):
        return self.api.post(f"/sandboxes/{self.id}/{action}", json=body)

    def check(self, succeeded, reply):
        state = states(self.daemon).get(self.id)
        assert state in either(succeeded, self.before, self.after)
        if state:
            assert_works(self.daemon, self.id, self.mark)


def either(succeeded, before, after):
    return [before, after] if succeeded is None else [after if succeeded else before]


def states(daemon):
    return {each["sandboxID"]: each["state"] for each in daemon.api.get("/v2/sandboxes").json()}


def stored_records(daemon):
    with closing(sqlite3.connect(daemon.records)) as database:
        rows = database.execute("SELECT id, record FROM sandboxes")
        return {id: serialization.decode(Record, content, id) for id, content in rows}


def assert_stored_as_listed(daemon):
    eventually(lambda: {id: each.status for id, each in stored_records(daemon).items()} == states(daemon))


def assert_works(daemon, id, *possible):
    """Check that the sandbox runs a command, and that its memory, disk and unread output survive a pause."""
    marks.resume(daemon, id)
    marks.run(daemon, id, ":")
    marks.ask(daemon, id, "pause")
    marks.resume(daemon, id)
    assert marks.read_mark(daemon, id) in possible
    _assert_output_is_whole(daemon, id)


def assert_only_foreseen_errors(daemon):
    """Check that no stack trace was logged, as one marks a bug.

    Trio's trace for a failed accept is allowed.
    """
    assert [line for line in daemon.take_errors() if '"exception":' in line and "accept" not in line] == []


def check_outcome(transition, reply, workers):
    daemon = transition.daemon
    try:
        assert "internal error" not in reply.text
        assert daemon.api.get("/health").status_code == 204
        assert_stored_as_listed(daemon)
        transition.check(None if reply.status_code == CANCELLED else reply.is_success, reply)
        assert daemon.worker_pids() == workers
    finally:
        daemon.remove_everything()
    assert_only_foreseen_errors(daemon)
    daemon.assert_nothing_leaked()


def try_points(interrupter, kind, most=math.inf, *, part=0, parts=1):
    """Interrupt the transition at its points, in a seeded random order.

    It stops after `most` cancellations and twice as many shortages. It tries one `part` of the points.
    A point's description decides its part, since two listings of one transition differ a little.
    """
    daemon, reached = interrupter.daemon, 0
    workers, transition = daemon.worker_pids(), kind(daemon, interrupter.api)
    reply, points = interrupter.list_points(transition.act, kind.target)
    assert reply.is_success
    check_outcome(transition, reply, workers)
    in_part = [point for point in points if zlib.crc32(str(point).encode()) % parts == part]
    chosen = [point for point in in_part if _ONLY in str(point)]
    random.Random(f"{_SEED} {kind.__name__}").shuffle(chosen)
    wanted = {True: most, False: 2 * most}  # attempts left: True for cancellations, False for shortages
    for point in chosen:
        if wanted[point.fault == "cancel"]:
            transition = kind(daemon, interrupter.api)
            reply, was_reached = interrupter.interrupt(transition.act, kind.target, point)
            print(
                f"{kind.__name__}: {point}: {reply.status_code if was_reached else 'not reached'}", flush=True
            )
            wanted[point.fault == "cancel"] -= was_reached
            reached += was_reached
            check_outcome(transition, reply, workers)
    print(f"{kind.__name__}: {reached} of {len(chosen)} points were reached")
    assert reached or _ONLY
