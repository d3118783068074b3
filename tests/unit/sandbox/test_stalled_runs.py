"""Which endings a stall of the node's storage takes off the guest."""

import pytest
import trio

from aenvd.errors import GuestError, InvalidRequest, NodeStalled
from aenvd.sandbox.guest.run_state import STALLED, UNRESPONSIVE, HeadAndTail, RunEnding, RunState
from aenvd.sandbox.guest.saved_output import SavedOutput
from aenvd.snap.block.stalls import Stalls, blaming_stalls

TIMEOUT, FAILED = RunEnding("timeout", signal=9), RunEnding("exited", 1)


def stalled_run(seconds):
    stalls = Stalls(seconds=500)  # from before the run
    run = RunState(100, (HeadAndTail(10), HeadAndTail(10)))
    run.count_stalls(lambda: stalls.seconds)
    stalls.add(seconds)
    return run


@pytest.mark.parametrize(
    ("seconds", "ending", "expected"),
    [
        (9, TIMEOUT, TIMEOUT),
        (11, TIMEOUT, STALLED),
        (5, UNRESPONSIVE, UNRESPONSIVE),
        (7, UNRESPONSIVE, STALLED),
        (50, FAILED, FAILED),
    ],
)
async def test_only_a_missed_limit_after_long_stalls_is_the_platforms(
    autojump_clock, seconds, ending, expected
):
    run = stalled_run(seconds)
    await trio.sleep(60)
    run.end(ending)
    assert run.ending == expected


async def test_stalls_before_and_after_a_pause_add_up():
    _, runs = SavedOutput.of([], {"id": stalled_run(6)}).rebuild(None)
    stalls = Stalls()
    runs["id"].count_stalls(lambda: stalls.seconds)
    stalls.add(6)
    runs["id"].end(TIMEOUT)
    assert runs["id"].ending == STALLED


@pytest.mark.parametrize(
    ("seconds_ago", "raised", "expected"),
    [
        (1, GuestError, NodeStalled),
        (1, InvalidRequest, InvalidRequest),
        (60, GuestError, GuestError),
    ],
)
async def test_only_a_current_stall_takes_the_blame(autojump_clock, seconds_ago, raised, expected):
    (stalls := Stalls()).add(1)
    await trio.sleep(seconds_ago)
    with pytest.raises(expected, match="too late"), blaming_stalls([Stalls(), stalls]):
        raise raised("too late")
