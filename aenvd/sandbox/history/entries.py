"""The entries that the history is made of, and how many of each kind one subject keeps.

These records are stored, and are sent between nodes, so their keys must not change.
"""

import json
from collections.abc import Iterable, Mapping
from datetime import UTC, datetime, timedelta
from enum import StrEnum, auto
from typing import Any

from attrs import frozen

from aenvd._util.files import MIB
from aenvd.sandbox.model import EVENTS_KEPT, Record
from aenvd.sandbox.states import State
from aenvd.vm.net.decisions import EGRESS_ALLOWED, EGRESS_DENIED, EGRESS_FAILED

SERIAL_KEPT = 64 << 10  # in characters
EPOCH, _MICROSECOND = datetime.fromtimestamp(0, UTC), timedelta(microseconds=1)


class Kind(StrEnum):
    """Each kind has its own limit, so that what a guest causes never pushes out what its node recorded."""

    EVENT = auto()  # a lifecycle event, unless it is an UPDATE
    UPDATE = auto()  # a lifecycle event for a new timeout alone; some clients cause one every few seconds
    STOP = auto()
    NODE_LOG = auto()  # a line of a sandbox's log that the daemon wrote
    GUEST_LOG = auto()  # a line about its commands, services or volumes
    ALLOWED = auto()  # an egress decision
    DENIED = auto()  # likewise
    FAILED = auto()  # a line of its log about egress that was allowed, and failed
    SAMPLE = auto()
    SERIAL = auto()  # what one instance printed; this is text, and not JSON
    ATTEMPT = auto()  # one request to a webhook
    ACT = auto()  # an administrative act


LIFECYCLE = (Kind.EVENT, Kind.UPDATE)
LOGS = (Kind.NODE_LOG, Kind.GUEST_LOG, Kind.FAILED)
FROM_GUESTS = (Kind.GUEST_LOG, Kind.ALLOWED, Kind.DENIED, Kind.FAILED, Kind.SAMPLE, Kind.SERIAL)
KEPT = {
    Kind.EVENT: 2000,
    Kind.UPDATE: 200,
    Kind.STOP: 1000,
    Kind.NODE_LOG: EVENTS_KEPT,
    Kind.GUEST_LOG: EVENTS_KEPT,
    Kind.ALLOWED: EVENTS_KEPT,
    Kind.DENIED: EVENTS_KEPT,
    Kind.FAILED: EVENTS_KEPT,
    Kind.SAMPLE: 720,
    Kind.SERIAL: 16,
    Kind.ATTEMPT: 10_000,
    Kind.ACT: 100_000,
}
UNDELIVERED_KEPT = 10_000  # replaces KEPT for the lifecycle events that a webhook is yet to take
OF_A_SANDBOX = tuple(kind for kind in Kind if kind not in (Kind.ATTEMPT, Kind.ACT))
_KINDS_BY_MESSAGE = {EGRESS_ALLOWED: Kind.ALLOWED, EGRESS_DENIED: Kind.DENIED, EGRESS_FAILED: Kind.FAILED}


def kind_of_message(message: str) -> Kind:
    """The kind of entry that an event from a runner becomes."""
    return _KINDS_BY_MESSAGE.get(message, Kind.GUEST_LOG)


def microseconds(time: datetime) -> int:
    return (time - EPOCH) // _MICROSECOND


@frozen
class Entry:
    """An entry replaces any with the same subject, kind and time, so adding one twice is harmless."""

    subject: str  # the ID of a sandbox, of a webhook, or of the key that did an act
    team: str
    kind: Kind
    at: int  # in microseconds since the epoch
    content: str
    is_copy: bool = False  # it came with its sandbox from another node, which calls the webhooks for it

    @classmethod
    def of(cls, subject: str, team: str, kind: Kind, time: datetime, fields: Mapping[str, object]) -> "Entry":
        return cls(subject, team, kind, microseconds(time), json.dumps(fields, separators=(",", ":")))

    @property
    def key(self) -> tuple[int, str, Kind]:
        """Identifies the entry, and sorts in the order of time."""
        return self.at, self.subject, self.kind

    @property
    def time(self) -> datetime:
        return EPOCH + self.at * _MICROSECOND

    @property
    def fields(self) -> Any:
        return json.loads(self.content)


def in_order(entries: Iterable[Entry]) -> list[Entry]:
    """Sort oldest first. Of two entries with one key, the later in `entries` stays."""
    return [entry for _, entry in sorted({entry.key: entry for entry in entries}.items())]


@frozen
class Summary:
    """What the history keeps of a sandbox's record, for as long as the sandbox has any entry."""

    id: str
    team: str
    template_id: str
    template_name: str | None
    metadata: Mapping[str, str]
    vcpus: int
    memory_mib: int
    disk_mib: int
    state: State
    started_at: datetime
    stopped_at: datetime | None
    moves: int

    @classmethod
    def of(cls, record: Record) -> "Summary":
        options, snapshot, state = record.options, record.snapshot, record.state
        return cls(
            record.id,
            options.team,
            options.template_id,
            options.template_name,
            options.metadata,
            snapshot.vcpus or 0,
            snapshot.memory_mib or 0,
            sum(disk.size for disk in snapshot.disks[:1]) // MIB,
            state,
            record.started_at,
            record.last_stop.at if record.last_stop and state is not State.RUNNING else None,
            record.moves,
        )
