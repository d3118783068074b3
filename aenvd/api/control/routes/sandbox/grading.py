"""The route that grades a sandbox."""

import base64
from functools import partial
from typing import cast

import trio
from attrs import evolve
from quart import Blueprint, current_app, request
from quart.typing import ResponseReturnValue

from aenvd._util.clock import now
from aenvd._util.tasks import background, in_thread
from aenvd.api.control.context import node
from aenvd.api.control.hang_ups import abandonment_check
from aenvd.api.control.routes.sandbox.branching import change_entry
from aenvd.api.control.routes.sandbox.runs import requested_run, run_reply
from aenvd.api.control.waiting import REPEAT_STATUS
from aenvd.api.formatting import printable
from aenvd.api.schema import run_bodies
from aenvd.api.schema.parsing import parse_request
from aenvd.errors import InvalidRequest, OutputDropped, Unavailable
from aenvd.grading.grader import Grader, GradeSpec, Verdict
from aenvd.grading.scope import Scope
from aenvd.node.create import IsAbandoned
from aenvd.node.runs import earlier_run, key_lock, run_result
from aenvd.proxy.exchange import parse_json
from aenvd.sandbox.runs.model import Run, RunContent, RunResult

routes = Blueprint("grading", __name__)

_HANG_UP_POLL_SECONDS = 1


def _grading_fields(verdict: Verdict) -> dict[str, object]:
    texts: dict[str, str | None] = dict.fromkeys(verdict.collected)
    binary = {}
    for path, encoded in verdict.collected.items():
        if encoded is not None:
            texts[path] = text = (data := base64.b64decode(encoded)).decode(errors="replace")
            if text.encode() != data:
                binary[path] = encoded
    return {
        "changes": list(map(change_entry, verdict.carried.changes)),
        "skipped": [
            {"path": printable(path), "reason": why} for path, why in sorted(verdict.carried.skipped.items())
        ],
        "memoryLost": verdict.memory_lost_to,
        "files": texts,
        "filesBase64": binary,
    }


async def _raise_once_abandoned(is_abandoned: IsAbandoned) -> None:
    while not is_abandoned():  # noqa: ASYNC110
        await trio.sleep(_HANG_UP_POLL_SECONDS)
    raise InvalidRequest("the client hung up before its grade had ended")


async def _grade_once(run: Run, spec: GradeSpec) -> RunResult:
    grader = cast(Grader, current_app.extensions["grader"])
    async with key_lock(node(), run):
        if earlier := await earlier_run(node(), run):
            if (result := await run_result(node(), run.sandbox, earlier.id, None)).content:
                return result
            raise OutputDropped(f"the node no longer keeps the output of grade {earlier.id}; use a new key")
        async with background() as tasks:
            tasks.start_soon(partial(_raise_once_abandoned, abandonment_check()))
            verdict = await grader.grade(await node().get(run.sandbox), spec)
        report = verdict.report()
        run = evolve(run, progress=evolve(report.progress, pid=None), ended_at=now())
        content = RunContent(report.output, _grading_fields(verdict))
        await in_thread(node().runs.store.add, run, content)
        return RunResult(run, content)


@routes.post("/sandboxes/<id>/grade")
async def grade(id: str) -> ResponseReturnValue:
    params = parse_request(run_bodies.Grade, parse_json(await request.get_data()), refuse_unknown=True)
    run, archive = await requested_run(id, params.script, "grade"), params.archive
    spec = GradeSpec(
        run.id,
        evolve(params.spec(), timeout=params.timeout or run_bodies.DEFAULT_GRADE_SECONDS),
        params.from_,
        Scope(params.paths, params.exclude),
        params.files,
        (archive.id, archive.path) if archive else None,
        params.collect,
    )
    with node().long_requests.interruptible():
        return run_reply(await _grade_once(run, spec))
    if node().shutting_down.is_set():
        raise Unavailable("the node is shutting down")
    return "", REPEAT_STATUS
