"""A sandbox as E2B's clients expect to read it."""

from aenvd.api.requests import node, timestamp
from aenvd.files import MIB
from aenvd.sandbox.lifecycle import State
from aenvd.sandbox.records import Record, Stop

# Clients turn features on by this number.
ENVD_VERSION = "0.6.13"


def _identity(record: Record) -> dict[str, object]:
    alias = {"alias": record.options.template_name} if record.options.template_name else {}
    return {
        "sandboxID": record.id,
        "templateID": record.options.template_id,
        "clientID": node().host.claim.node_id,
        "envdVersion": ENVD_VERSION,
        **alias,
    }


def handle(record: Record) -> dict[str, object]:
    return {**_identity(record), "envdAccessToken": record.access_token}


def listed(record: Record) -> dict[str, object]:
    by_default = record.options.on_expiry == "default" and (record.state is State.RUNNING or record.delete_at)
    return {
        **_identity(record),
        "state": record.state,
        "startedAt": timestamp(record.started_at),
        "endAt": timestamp(record.end_at),
        "cpuCount": record.snapshot.vcpus,
        "memoryMB": record.snapshot.memory_mib,
        "diskSizeMB": record.snapshot.disks[0].size // MIB,
        "metadata": dict(record.options.metadata),
        "pausedRetentionSeconds": node().host.config.orchestrator.expired_retention_secs
        if by_default
        else None,
        "expiresAt": record.delete_at and timestamp(record.delete_at),
    }


def detail(record: Record) -> dict[str, object]:
    on_timeout = "kill" if record.options.on_expiry == "kill" else "pause"
    shape = {**listed(record), **handle(record), "lifecycle": {"onTimeout": on_timeout, "autoResume": False}}
    if record.state is State.PAUSED:
        shape["pauseMode"] = "full" if record.snapshot.memory else "filesystem"
    if record.last_stop:
        shape["lastStop"] = stop(record.last_stop)
    return shape


def stop(stop: Stop) -> dict[str, object]:
    return {"cause": stop.cause, "outcome": stop.outcome, "detail": stop.detail, "at": timestamp(stop.at)}
