"""Starts commands exactly once, and waits for how they end."""

import base64
import math
import time
from collections.abc import Mapping
from datetime import datetime
from typing import TypedDict, Unpack

from aenvd.client.errors import ApiError, NodeLost, StillPaused
from aenvd.client.operations import sandboxes
from aenvd.client.records import Json, Run, RunSummary, SandboxLike
from aenvd.client.session import LONG_POLL_SECONDS, Pace, Session, id_of, new_key, segment, without_none
from aenvd.client.steps import Steps

MAX_PAUSE_SECONDS = 600


class RunOptions(TypedDict, total=False):
    """The keyword arguments that `run`, `start` and `grade` share."""

    cwd: str | None
    user: str | None
    envs: Mapping[str, str] | None
    stdin: str | bytes | None
    timeout: float | None  # seconds after which the command is killed
    max_output_bytes: int | None  # for each stream
    key: str | None  # the Idempotency-Key, for a caller that may itself be restarted


def run_body(cmd: str, options: RunOptions) -> Json:
    if unknown := options.keys() - RunOptions.__annotations__.keys():
        raise TypeError(f"unexpected keyword argument {min(unknown)!r}")
    stdin = options.get("stdin")
    return without_none(
        cmd=cmd,
        cwd=options.get("cwd"),
        user=options.get("user"),
        envs=sandboxes.as_dict(options.get("envs")),
        timeout=options.get("timeout"),
        maxOutputBytes=options.get("max_output_bytes"),
        **(
            {"stdinBase64": base64.b64encode(stdin).decode()}
            if isinstance(stdin, bytes)
            else {"stdin": stdin}
        ),
    )


def _summary_fields(item: Json) -> Json:
    return {
        "id": item["runID"],
        "sandbox_id": item["sandboxID"],
        "kind": item["kind"],
        "cmd": item["cmd"],
        "state": item["state"],
        "started_at": datetime.fromisoformat(item["startedAt"]),
        "ended_at": item["endedAt"] and datetime.fromisoformat(item["endedAt"]),
        "ended": item["ended"],
        "exit_code": item["exitCode"],
        "pid": item["pid"],
        "signal": item["signal"],
        "cause": item["cause"],
        "truncated": item["truncated"],
        "json": item,
    }


def exact_bytes(text: str, in_base64: str | None) -> bytes:
    """The server sends base64 beside a text only if the bytes are not UTF-8."""
    return text.encode() if in_base64 is None else base64.b64decode(in_base64)


def run_fields(item: Json) -> Json:
    fields = _summary_fields(item)
    for stream in ("stdout", "stderr"):
        fields |= {
            stream: item[stream],
            f"{stream}_bytes": exact_bytes(item[stream], item.get(f"{stream}Base64")),
        }
    return fields


def _start(session: Session, sandbox: SandboxLike, cmd: str, options: RunOptions, wait: int) -> Steps[Run]:
    body, key = run_body(cmd, options), options.get("key") or new_key()
    item = yield from session.call(
        sandbox,
        "POST",
        "/runs",
        query={"wait": wait},
        body=body,
        key=key,
        timeout=wait + session.request_timeout,
    )
    return Run(**run_fields(item))


def start(session: Session, /, sandbox: SandboxLike, cmd: str, **options: Unpack[RunOptions]) -> Steps[Run]:
    """Start shell text exactly once, and return without waiting for its end."""
    return _start(session, sandbox, cmd, options, 0)


def run(
    session: Session,
    /,
    sandbox: SandboxLike,
    cmd: str,
    *,
    max_pause: float | None = MAX_PAUSE_SECONDS,
    **options: Unpack[RunOptions],
) -> Steps[Run]:
    """Start shell text exactly once, and wait for its end as `wait` does. Its failure does not raise."""
    started = yield from _start(session, sandbox, cmd, options, LONG_POLL_SECONDS)
    return (yield from wait(session, started, max_pause=max_pause))


def get_run(session: Session, /, sandbox: SandboxLike, run_id: str, *, wait: float = 0) -> Steps[Run]:
    """Return a run as it is now, or after waiting up to `wait` seconds for its end."""
    return Run(**run_fields((yield from session.poll(sandbox, f"/runs/{segment(run_id)}", wait))))


def wait(session: Session, /, run: RunSummary, *, max_pause: float | None = MAX_PAUSE_SECONDS) -> Steps[Run]:
    """Wait until a run has ended, through pauses, moves and restarts of the daemon.

    Raises NodeLost if its node stays silent, and StillPaused once its sandbox has been paused for `max_pause`
    seconds on end. With None, a pause is waited out however long it lasts.
    """
    if isinstance(run, Run) and run.state == "ended":
        return run
    paused_at, pace = math.inf, Pace()
    while (latest := (yield from _await_change(session, run))).state != "ended":
        now = time.monotonic()
        paused_at = min(paused_at, now) if latest.state == "paused" else math.inf
        if max_pause is not None and now - paused_at >= max_pause:
            raise StillPaused(latest)
        yield from pace.before_next_poll()
    return latest


def _await_change(session: Session, run: RunSummary) -> Steps[Run]:
    try:
        return (yield from get_run(session, run, run.id, wait=LONG_POLL_SECONDS))
    except ApiError as error:
        if error.status == 404 and (yield from _left_no_trace(session, run)):
            message = f"the node of sandbox {run.sandbox_id} is gone, and with it run {run.id}"
            raise NodeLost(error.status, message, "node_lost") from error
        raise


def _left_no_trace(session: Session, sandbox: SandboxLike) -> Steps[bool]:
    """A node keeps a deleted sandbox's stops. If no node has any, the sandbox's own has been forgotten."""
    try:
        yield from sandboxes.stops(session, sandbox)
    except ApiError as error:
        if error.status != 404:
            raise
        return True
    return False


def kill_run(session: Session, /, sandbox: SandboxLike, run_id: str | None = None) -> Steps[None]:
    """Kill a run and all that it started. Give the sandbox and the run's ID, or only the run."""
    if run_id is None:
        if not isinstance(sandbox, RunSummary):
            raise TypeError(f"say which run of sandbox {id_of(sandbox)} to kill")
        run_id = sandbox.id
    yield from session.call(sandbox, "POST", f"/runs/{segment(run_id)}/kill", is_idempotent=True)


def list_all(session: Session, /, sandbox: SandboxLike) -> Steps[list[RunSummary]]:
    """List a sandbox's runs, oldest first, without their output."""
    return [
        RunSummary(**_summary_fields(item)) for item in (yield from session.call(sandbox, "GET", "/runs"))
    ]
