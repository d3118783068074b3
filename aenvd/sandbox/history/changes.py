"""Turns a change of a sandbox's record into entries of the history.

A change is first written to the `changes` table, in the transaction that stores the record. So the history
has every change that took effect and no other, though its own database is written later and in batches.
"""

import json
import secrets
from collections.abc import Mapping
from datetime import datetime

from attrs import Factory, fields, frozen

from aenvd._util import serialization
from aenvd._util.clock import now
from aenvd.errors import DataLost
from aenvd.log import log
from aenvd.sandbox.database import Database, Statement
from aenvd.sandbox.history.entries import Entry, Kind, Summary, microseconds
from aenvd.sandbox.model import Options, Record, Stop
from aenvd.sandbox.states import Cause, Status

# E2B's types of event, each with the label that it also has.
EVENT_LABELS = {
    "sandbox.lifecycle.created": "create",
    "sandbox.lifecycle.paused": "pause",
    "sandbox.lifecycle.resumed": "resume",
    "sandbox.lifecycle.updated": "update",
    "sandbox.lifecycle.checkpointed": "checkpoint",
    "sandbox.lifecycle.killed": "kill",
}
_KILL_REASONS = {Cause.KILLED: "request", Cause.EXPIRED: "timeout", Cause.RETENTION: "timeout"}


@frozen
class Change:
    summary: Summary
    entries: tuple[Entry, ...]
    id: int = Factory(lambda: secrets.randbits(63))

    def insertion(self) -> Statement:
        return "INSERT INTO changes VALUES (?, ?)", (self.id, serialization.encode(self))


def deletion(*change_ids: int) -> Statement:
    """This scans the table, which is short. An index would be one more page for each create to write."""
    return "DELETE FROM changes WHERE id IN (SELECT value FROM json_each(?))", (json.dumps(change_ids),)


def load_changes(database: Database) -> list[Change]:
    """The changes that the last daemon may not have written to the history, oldest first. This blocks."""
    changes = []
    for id, stored in database.query("SELECT id, record FROM changes ORDER BY rowid"):
        try:
            changes.append(serialization.decode(Change, stored, "a change of a sandbox"))
        except DataLost as error:
            log.error("a part of the history is lost", error=str(error))
            database.save(None, None, {}, [deletion(id)])
    return changes


def lifecycle_event(record: Record, name: str, data: Mapping[str, object], at: datetime) -> Entry:
    """`record` gives the execution that the event belongs to: one run, from a create or a resume."""
    content = {
        "type": f"sandbox.lifecycle.{name}",
        "started": microseconds(record.started_at),
        "build": record.snapshot.id,
        "data": data,
    }
    kind = Kind.UPDATE if data.keys() == {"set_timeout"} else Kind.EVENT
    return Entry.of(record.id, record.options.team, kind, at, content)


def log_line(record: Record, message: str, at: datetime, **details: object) -> Entry:
    content = {"message": message, "fields": {name: str(value)[:200] for name, value in details.items()}}
    return Entry.of(record.id, record.options.team, Kind.NODE_LOG, at, content)


def _stop_entries(before: Record, after: Record, stop: Stop) -> list[Entry]:
    content = {"cause": stop.cause, "outcome": stop.outcome, "detail": stop.detail}
    entries = [
        Entry.of(after.id, after.options.team, Kind.STOP, stop.at, content),
        log_line(after, "Sandbox stopped", stop.at, cause=stop.cause, detail=stop.detail),
    ]
    data: dict[str, object] = {"cause": stop.cause}
    if stop.key:
        data["key_id"] = stop.key
    if before.status is Status.RUNNING:
        data["execution"] = {
            "started_at": f"{before.started_at:%FT%TZ}",
            "vcpu_count": before.snapshot.vcpus,
            "memory_mb": before.snapshot.memory_mib,
            "execution_time": int(1000 * (stop.at - before.started_at).total_seconds()),
        }
    if after.status is Status.GONE:
        data["kill_reason"] = _KILL_REASONS.get(stop.cause, "unknown")
        entries.append(lifecycle_event(before, "killed", data, stop.at))
    elif before.status is Status.RUNNING:
        entries.append(lifecycle_event(before, "paused", data, stop.at))
    return entries


def _updates(before: Record, after: Record) -> dict[str, object]:
    """Settings are only named, since their values may hold credentials."""
    data: dict[str, object] = {}
    if after.status is Status.RUNNING and after.end_at != before.end_at:
        data["set_timeout"] = f"{after.end_at:%FT%TZ}"
    if after.options is not before.options:
        names = (field.name for field in fields(Options))
        old, new = before.options, after.options
        if changed := [name for name in names if getattr(old, name) != getattr(new, name)]:
            data["changed"] = changed
    return data


def describe_change(before: Record, after: Record, stop: Stop | None) -> Change | None:
    """Returns None if the change is of no interest to a user."""
    if stop:
        entries = _stop_entries(before, after, stop)
    elif after.status is Status.RUNNING and before.status is not Status.RUNNING:
        name = "created" if before.status is Status.GONE else "resumed"
        at = after.started_at
        entries = [lifecycle_event(after, name, {}, at), log_line(after, f"Sandbox {name}", at)]
    elif after.status is Status.GONE and after.handoff:
        entries = [log_line(after, "Sandbox left for another node", now(), node=after.handoff.node)]
    elif data := _updates(before, after):
        entries = [lifecycle_event(after, "updated", data, now())]
    else:
        return None
    return Change(Summary.of(after), tuple(entries))
