"""The state table: every state of a sandbox, the states that may follow it, and the actions it refuses."""

from collections.abc import Mapping
from enum import StrEnum, auto
from typing import NamedTuple

from aenvd.errors import AenvError, Conflict, NotFound, Unavailable


class State(StrEnum):
    RUNNING = auto()
    PAUSED = auto()  # by its user, its timeout, a shutdown or a nearly full disk
    SUSPENDED = auto()  # paused by the node, to free memory or for a move; any use resumes it
    MEMORY_LOST = auto()  # its instance died, and only its disks remain
    REWOUND = auto()  # the host went down, and all that it did since its last flushed point is lost
    MOVING = auto()  # offered to another node, which has not answered yet
    MOVED = auto()  # another node accepted it
    GONE = auto()  # deleted, or not yet created


STOPPED_STATES = (State.PAUSED, State.MEMORY_LOST, State.REWOUND)  # it runs again only if a client asks


class Status(StrEnum):
    """The coarse state, which the API shows and a record stores. `Record.state` gives the exact one."""

    RUNNING = auto()
    PAUSED = auto()
    GONE = auto()


class Action(StrEnum):
    """What a user asks of a sandbox."""

    CONNECT = auto()
    RESUME = auto()
    PAUSE = auto()
    KILL = auto()
    CAPTURE = auto()  # a snapshot, or a call to the operator's extension
    BRANCH = auto()  # a fork, a checkpoint, a rollback or a diff
    USE_MEMORY = auto()  # part of a fork, a checkpoint, and a resume that does not reboot
    USE_DISKS = auto()  # part of a diff
    ADJUST = auto()  # a setting that needs the sandbox running: its timeout or its balloon
    CONFIGURE = auto()  # a setting that also applies while it is paused, such as its egress policy
    RUN = auto()  # the start of a run, or its kill
    MOVE = auto()


class Cause(StrEnum):
    """Why a sandbox stopped. docs/api.md explains each value."""

    PAUSED = auto()
    KILLED = auto()
    EXPIRED = auto()
    RETENTION = auto()
    SHUTDOWN = auto()
    MEMORY_PRESSURE = auto()
    DISK_PRESSURE = auto()
    MOVED = auto()
    GUEST_PANIC = auto()
    GUEST_SHUTDOWN = auto()
    HOST_OOM = auto()
    VMM_CRASH = auto()
    STORAGE = auto()
    NODE_LOST = auto()
    POWER_LOSS = auto()


# A pause for one of these causes leaves the sandbox SUSPENDED instead of PAUSED.
SUSPENDING_CAUSES = (Cause.MEMORY_PRESSURE, Cause.MOVED)


class Refusal(NamedTuple):
    error: type[AenvError]
    text: str  # the message after "sandbox <ID>"; `Record.check` fills in its fields
    reason: str | None = None  # the API's `error_code`


class Row(NamedTuple):
    next_states: set[State]
    refusals: Mapping[Action, Refusal]  # any other action is allowed


_WHILE_PAUSED = {
    Action.PAUSE: Refusal(Conflict, "is already paused", "sandbox_paused"),
    Action.CAPTURE: Refusal(Conflict, "is paused; connect to it first", "sandbox_paused"),
    Action.RUN: Refusal(Conflict, "is paused; resume it first", "sandbox_paused"),
    Action.ADJUST: Refusal(NotFound, "is paused; connect to it first", "sandbox_paused"),
}
_ALREADY_RUNNING = Refusal(Conflict, "is already running", "sandbox_running")
_NO_MEMORY = Refusal(
    Conflict,
    "lost its memory ({cause}), and with it its processes. "
    "Send memory=false (on_resume='reboot' in the SDK, or reboot=True) to boot it from its disk",
    "sandbox_memory_lost",
)
_REWOUND = Refusal(
    Conflict,
    "lost all that it did after {end_at:%FT%TZ}, when its host went down (power_loss). "
    "Roll it back to checkpoint {checkpoint} to go on from there",
    "sandbox_rewound",
)
_MOVING = Refusal(Unavailable, "is moving to node {node}, and waits for that node's answer", "sandbox_moving")

TABLE = {
    State.RUNNING: Row(
        {State.PAUSED, State.SUSPENDED, State.MEMORY_LOST, State.REWOUND, State.GONE},
        {Action.RESUME: _ALREADY_RUNNING},
    ),
    State.PAUSED: Row(
        {State.RUNNING, State.REWOUND, State.MOVING, State.GONE},
        _WHILE_PAUSED,
    ),
    # Its user did not pause it, so nothing is refused: an action that needs it running resumes it first.
    State.SUSPENDED: Row(
        {State.RUNNING, State.PAUSED, State.REWOUND, State.MOVING, State.GONE},
        {},
    ),
    # It runs again after a reboot from its disks, or a rollback.
    State.MEMORY_LOST: Row(
        {State.RUNNING, State.REWOUND, State.MOVING, State.GONE},
        _WHILE_PAUSED | dict.fromkeys([Action.USE_MEMORY, Action.RUN], _NO_MEMORY),
    ),
    # It runs again only after a rollback. Even a reboot is refused, since its disks have gone back too.
    State.REWOUND: Row(
        {State.RUNNING, State.MOVING, State.GONE},
        _WHILE_PAUSED
        | dict.fromkeys(
            [Action.CONNECT, Action.RESUME, Action.USE_MEMORY, Action.USE_DISKS, Action.RUN], _REWOUND
        ),
    ),
    # If the other node refuses it, it returns to the state that it came from.
    State.MOVING: Row(
        {State.MOVED, *STOPPED_STATES, State.SUSPENDED, State.GONE},
        dict.fromkeys(Action, _MOVING),
    ),
    # A request already waiting on this node is told to try again, and will then reach the other node.
    State.MOVED: Row(
        set(),
        dict.fromkeys(Action, _MOVING),
    ),
    # A create starts from this state, and so does the arrival of a sandbox from another node.
    State.GONE: Row(
        {State.RUNNING, *STOPPED_STATES, State.SUSPENDED},
        dict.fromkeys(Action, Refusal(NotFound, "was not found")),
    ),
}


def check_transition(before: State, after: State) -> None:
    """A transition that the table lacks is a bug in aenvd, and never a user's mistake."""
    if after is not before and after not in TABLE[before].next_states:
        raise AssertionError(f"a sandbox cannot go from {before} to {after}")
