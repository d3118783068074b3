"""Checkpoints, rollback, forks, recovery, diffs and lineage."""

import math
import time
from collections.abc import Mapping, Sequence
from datetime import datetime

import httpx

from aenvd.client.errors import PlatformError, fork_error
from aenvd.client.operations.sandboxes import as_dict, durability_json
from aenvd.client.records import (
    Change,
    Checkpoint,
    Child,
    Content,
    Diff,
    Durability,
    Json,
    Lineage,
    Moment,
    Point,
    SandboxLike,
)
from aenvd.client.session import (
    LONG_POLL_SECONDS,
    Pace,
    Session,
    decoded,
    new_key,
    route,
    segment,
    without_none,
)
from aenvd.client.steps import Steps


class OwnCheckpoint(str):
    """An ID that must be one of the sandbox's own checkpoints, where any point of its lineage would do."""


def point_id(moment: Moment | None) -> str | None:
    return moment.id if isinstance(moment, Checkpoint) else moment


def _point_field(moment: Moment | None) -> Json:
    return without_none(
        **{"checkpointID" if isinstance(moment, OwnCheckpoint) else "pointID": point_id(moment)}
    )


def _checkpoint_route(checkpoint: Moment) -> str:
    return f"/checkpoints/{segment(point_id(checkpoint) or '')}"


def _point_fields(item: Json) -> tuple[str | None, str | None, datetime, int]:
    """Return a Checkpoint's fields, all but the ID, from the JSON of a checkpoint or a point."""
    return item["name"], item["parentID"], datetime.fromisoformat(item["createdAt"]), item["addedBytes"]


def _checkpoint(item: Json) -> Checkpoint:
    return Checkpoint(
        item["checkpointID"],
        *_point_fields(item),
        durability=item.get("durability", "local"),
        automatic=item.get("automatic", False),
    )


def checkpoint(
    session: Session, /, sandbox: SandboxLike, name: str | None = None, *, durable: bool | None = None
) -> Steps[Checkpoint]:
    """Save a sandbox's memory and files. A durable one is uploaded in the background: see `wait_durable`.

    Unless `durable` is given, the sandbox's policy decides.
    """
    body = without_none(name=name, durable=durable)
    return _checkpoint((yield from session.call(sandbox, "POST", "/checkpoints", body=body, key=new_key())))


def checkpoints(session: Session, /, sandbox: SandboxLike) -> Steps[list[Checkpoint]]:
    """List a sandbox's checkpoints, oldest first."""
    return [_checkpoint(item) for item in (yield from session.call(sandbox, "GET", "/checkpoints"))]


def delete_checkpoint(session: Session, /, sandbox: SandboxLike, checkpoint: Moment) -> Steps[None]:
    """Delete one of a sandbox's checkpoints. Forks that started from it are not affected."""
    yield from session.call(
        sandbox,
        "DELETE",
        _checkpoint_route(checkpoint),
        means_done=lambda error: error.code == "checkpoint_not_found",
    )


def wait_durable(
    session: Session, /, sandbox: SandboxLike, checkpoint: Moment, *, timeout: float | None = 600
) -> Steps[Checkpoint]:
    """Wait until a checkpoint would outlive its node. This starts the upload if none is under way.

    Raises PlatformError, with the code `not_durable`, if the upload fails or goes on past `timeout` seconds.
    """
    path, pace = _checkpoint_route(checkpoint), Pace()
    give_up = math.inf if timeout is None else time.monotonic() + timeout
    item = yield from session.call(sandbox, "GET", path)
    if item["durability"] in ("local", "failed"):
        item = yield from session.call(sandbox, "POST", f"{path}/durable", is_idempotent=True)
    while item["durability"] == "uploading" and (left := give_up - time.monotonic()) > 0:
        item = yield from session.poll(sandbox, path, min(left, LONG_POLL_SECONDS))
        if item["durability"] == "uploading":
            yield from pace.before_next_poll()
    if (state := item["durability"]) != "durable":
        what = f"is still uploading after {timeout} s" if state == "uploading" else "could not be uploaded"
        why = f": {item['durabilityError']}" if item.get("durabilityError") else ""
        raise PlatformError(0, f"checkpoint {item['checkpointID']} {what}{why}", "not_durable")
    return _checkpoint(item)


def recover(
    session: Session,
    /,
    sandbox: SandboxLike,
    checkpoint: Moment | None = None,
    *,
    timeout: int | None = None,
    key: str | None = None,
) -> Steps[str]:
    """Start a new sandbox, on any node, from this one's last durable checkpoint. Returns the new ID."""
    body = without_none(checkpointID=point_id(checkpoint), timeout=timeout)
    item = yield from session.call(sandbox, "POST", "/recover", body=body, key=key or new_key())
    session.remember(item["sandboxID"], session.server(sandbox))
    return str(item["sandboxID"])


def rollback(
    session: Session, /, sandbox: SandboxLike, point: Moment, *, timeout: int | None = None
) -> Steps[None]:
    """Take a sandbox back to a point of its lineage. A paused one resumes, and runs for `timeout` seconds.

    This is never repeated once it has been sent, since a repeat would undo whatever had happened in between.
    """
    yield from session.call(
        sandbox, "POST", "/rollback", body=_point_field(point) | without_none(timeout=timeout)
    )


def promote(
    session: Session, /, sandbox: SandboxLike, checkpoint: Moment, name: str | None = None
) -> Steps[str]:
    """Save a checkpoint as a snapshot. Returns the snapshot's ID, which `create` takes."""
    body = without_none(checkpointID=point_id(checkpoint), name=name)
    return str(
        (yield from session.call(sandbox, "POST", "/snapshots", body=body, key=new_key()))["snapshotID"]
    )


def _child_json(child: Child) -> Json:
    if unknown := child.keys() - Child.__annotations__.keys():
        raise ValueError(f"a child takes metadata and envs, not {min(unknown)!r}")
    return without_none(metadata=as_dict(child.get("metadata")), envVars=as_dict(child.get("envs")))


def fork(
    session: Session,
    /,
    sandbox: SandboxLike,
    count: int | None = None,
    point: Moment | None = None,
    *,
    children: Sequence[Child] | None = None,
    envs: Mapping[str, str] | None = None,
    metadata: Mapping[str, str] | None = None,
    durability: Durability | None = None,
    timeout: int | None = None,
    key: str | None = None,
) -> Steps[list[str]]:
    """Start copies of a sandbox, as it is now or at a point of its lineage, and return their IDs.

    `envs` and `metadata` are added to the parent's. `children` has more of both for each copy, in the order
    of the IDs, and can stand in for `count`. Raises ForkError if some copies do not start.
    """
    body = _point_field(point) | without_none(
        count=count,
        children=None if children is None else [_child_json(child) for child in children],
        envVars=as_dict(envs),
        metadata=as_dict(metadata),
        durability=durability_json(durability),
        timeout=timeout,
    )
    outcomes = yield from session.call(sandbox, "POST", "/fork", body=body, key=key or new_key())
    started = [outcome["sandbox"]["sandboxID"] for outcome in outcomes if "sandbox" in outcome]
    for id in started:
        session.remember(id, session.server(sandbox))
    for failure in (outcome["error"] for outcome in outcomes if "error" in outcome):
        raise fork_error(failure, started)
    return started


def change(item: Json) -> Change:
    return Change(item["path"], item["kind"], item["type"], item["size"], item["mode"])


def _compare(
    session: Session, sandbox: SandboxLike, since: Moment | None, until: Moment | None, **query: object
) -> Steps[httpx.Response]:
    names_any_point = any(each and not isinstance(each, OwnCheckpoint) for each in (since, until))
    points = {"from": point_id(since), "to": point_id(until), "scope": "lineage" if names_any_point else None}
    return session.request(
        session.server(sandbox), "GET", route(sandbox, "/diff"), query=without_none(**points, **query)
    )


def _content(response: httpx.Response) -> Content:
    return Content(response.content, response.headers["X-Diff-Truncated"] == "true")


def diff(
    session: Session,
    /,
    sandbox: SandboxLike,
    since: Moment | None = None,
    until: Moment | None = None,
    *,
    path: str | None = None,
    repo: str | None = None,
    limit: int | None = None,
) -> Steps[Diff]:
    """List the paths that changed between two points: by default, the sandbox's start and now.

    `path` narrows that to a file or a tree. `repo` narrows it to a git repository, makes paths relative to
    its root, and leaves out `.git` and what git ignores.
    """
    body = decoded((yield from _compare(session, sandbox, since, until, path=path, repo=repo, limit=limit)))
    return Diff([change(item) for item in body["changes"]], body["truncated"])


def patch(
    session: Session,
    /,
    sandbox: SandboxLike,
    since: Moment | None = None,
    until: Moment | None = None,
    *,
    path: str | None = None,
    repo: str | None = None,
    max_bytes: int | None = None,
    unsafe_paths: bool = False,
) -> Steps[Content]:
    """Return what `diff` lists as a patch. With `repo`, `git apply` takes it as it is.

    `unsafe_paths` includes `.git`, for `git apply --unsafe-paths`.
    """
    query = {"path": path, "repo": repo, "maxBytes": max_bytes, "unsafePaths": unsafe_paths or None}
    return _content((yield from _compare(session, sandbox, since, until, format="patch", **query)))


def tar(
    session: Session,
    /,
    sandbox: SandboxLike,
    since: Moment | None = None,
    until: Moment | None = None,
    *,
    path: str | None = None,
    repo: str | None = None,
    max_bytes: int | None = None,
) -> Steps[Content]:
    """Return a tar of the files that `diff` lists as added or modified."""
    query = {"path": path, "repo": repo, "maxBytes": max_bytes}
    return _content((yield from _compare(session, sandbox, since, until, format="tar", **query)))


def lineage(session: Session, /, sandbox: SandboxLike) -> Steps[Lineage]:
    """Return the tree of templates, checkpoints, snapshots and forks that a sandbox is related to."""
    body = yield from session.call(sandbox, "GET", "/lineage")
    points = [
        Point(node["id"], *_point_fields(node), node["kind"], node["sandboxID"]) for node in body["nodes"]
    ]
    return Lineage(points, body["truncated"])
