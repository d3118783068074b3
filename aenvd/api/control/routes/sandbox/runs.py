"""The routes for runs: commands that start exactly once, and whose results can be fetched later."""

import base64
import hashlib
from typing import Literal

from quart import Blueprint, Response, jsonify, request
from quart.typing import ResponseReturnValue

from aenvd._util.tasks import in_thread
from aenvd.api.control.context import no_content, node
from aenvd.api.control.idempotency import canonical_body, request_key
from aenvd.api.control.query import bounded_query
from aenvd.api.control.waiting import wait_seconds, waiting
from aenvd.api.formatting import timestamp
from aenvd.api.schema.parsing import parse_request
from aenvd.api.schema.run_bodies import StartRun
from aenvd.node.runs import is_paused, run_result, start_once, wait_for_run
from aenvd.proxy.exchange import parse_json
from aenvd.sandbox.guest.run_state import cut_marker
from aenvd.sandbox.operations.run import kill_run
from aenvd.sandbox.runs.model import TITLE_LENGTH, Run, RunResult
from aenvd.sandbox.runs.store import KEPT_PER_SANDBOX
from aenvd.sandbox.runs.tracker import OpenRun

routes = Blueprint("runs", __name__)


def _summary(run: Run) -> dict[str, object]:
    progress, ending = run.progress, run.progress.ending
    state, cause = ("ended", ending.cause) if ending else ("running", None)
    if not ending and (sandbox := node().find(run.sandbox)) and is_paused(node(), run.sandbox):
        state, cause = "paused", stop.cause if (stop := sandbox.record.last_stop) else None
    return {
        "runID": run.id,
        "sandboxID": run.sandbox,
        "kind": run.kind,
        "cmd": run.title,
        "pid": progress.pid,
        "state": state,
        "startedAt": timestamp(run.started_at),
        "endedAt": run.ended_at and timestamp(run.ended_at),
        "ended": ending and ending.kind,
        "exitCode": ending and ending.exit_code,
        "signal": ending and ending.signal,
        "cause": cause,
        "stdoutBytes": progress.sizes[0],
        "stderrBytes": progress.sizes[1],
        "truncated": progress.truncated,
    }


def _stream(name: str, data: bytes) -> dict[str, str]:
    try:
        return {name: data.decode()}
    except UnicodeDecodeError:
        return {name: data.decode(errors="replace"), f"{name}Base64": base64.b64encode(data).decode()}


def run_reply(result: RunResult) -> dict[str, object]:
    fields, sizes = _summary(result.run), result.run.progress.sizes
    if content := result.content:
        stdout, stderr = base64.b64decode(content.output.stdout), base64.b64decode(content.output.stderr)
        fields |= content.grading
    else:
        stdout, stderr = (cut_marker(size) if size else b"" for size in sizes)
        fields["truncated"] = any(sizes) or result.run.kind == "grade"
    return fields | _stream("stdout", stdout) | _stream("stderr", stderr)


async def requested_run(sandbox_id: str, script: str, kind: Literal["run", "grade"]) -> Run:
    """The record for the run that the current request asks for."""
    key = request_key()
    digest = hashlib.sha256((await canonical_body()).encode()).hexdigest() if key else ""
    return Run(sandbox_id, script[:TITLE_LENGTH], key, digest, kind)


async def _reply_after(seconds: float, sandbox_id: str, id: str, entry: OpenRun | None) -> dict[str, object]:
    if entry and seconds:
        with waiting(seconds):
            await wait_for_run(node(), entry)
    return run_reply(await run_result(node(), sandbox_id, id, entry))


@routes.post("/sandboxes/<id>/runs")
async def start(id: str) -> ResponseReturnValue:
    params = parse_request(StartRun, parse_json(await request.get_data()), refuse_unknown=True)
    seconds, spec = wait_seconds(), params.spec()
    run_id, entry = await start_once(node(), await requested_run(id, spec.script, "run"), spec)
    return await _reply_after(seconds, id, run_id, entry), 201


@routes.get("/sandboxes/<id>/runs/<run_id>")
async def describe(id: str, run_id: str) -> ResponseReturnValue:
    return await _reply_after(wait_seconds(), id, run_id, node().runs.find(id, run_id))


@routes.get("/sandboxes/<id>/runs")
async def list_runs(id: str) -> Response:
    runs = await in_thread(node().runs.store.of_sandbox, id, bounded_query("limit", KEPT_PER_SANDBOX))
    if not runs:
        await node().stops(id)  # raises if the sandbox is unknown
    return jsonify(list(map(_summary, runs)))


@routes.post("/sandboxes/<id>/runs/<run_id>/kill")
async def kill(id: str, run_id: str) -> Response:
    if not node().runs.find(id, run_id):
        await run_result(node(), id, run_id, None)  # raises if the run is unknown
    elif sandbox := node().find(id):
        await kill_run(sandbox, run_id)
    return no_content()
