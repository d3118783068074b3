"""The forms that act on sandboxes: pause, resume, extend, kill, fork, checkpoint, snapshot and others."""

from collections import Counter
from collections.abc import Awaitable, Callable, Collection, Mapping
from typing import NamedTuple

import trio
from quart import Blueprint, Response

from aenvd._util.tasks import task_group
from aenvd.console.auth.rights import current_rights
from aenvd.console.client.api import segment
from aenvd.console.client.envd import envd_for
from aenvd.console.client.transport import CallError
from aenvd.console.client.wording import for_people
from aenvd.console.context import api, form_reply
from aenvd.console.forms import Form, submitted
from aenvd.console.render.formatting import counted, seconds_until
from aenvd.errors import InvalidRequest

routes = Blueprint("actions", __name__)

_MAX_CONCURRENT, _MAX_SELECTED, _MAX_FAILURES_SHOWN = 8, 1000, 3


async def _pause(path: str, form: Form) -> None:
    await api().post(f"{path}/pause")


async def _resume(path: str, form: Form) -> None:
    timeout = max(form.lifetime(), (await api().get(path)).get("timeLeftSeconds", 0))
    await api().post(f"{path}/resume", {"timeout": timeout, "memory": not form.flag("reboot")})


async def _extend(path: str, form: Form) -> None:
    left = max(seconds_until((await api().get(path))["endAt"]), 0)
    # A refresh never shortens, so it cannot undo a longer timeout that was set since the line above.
    await api().post(f"{path}/refreshes", {"duration": min(round(left) + form.lifetime(), 2**31 - 1)})


async def _kill(path: str, form: Form) -> None:
    await api().send("DELETE", path)


class _Action(NamedTuple):
    run: Callable[[str, Form], Awaitable[None]]
    past_tense: str
    skips: Mapping[str, str]  # why an action on many sandboxes leaves one out, by the API's `error_code`


_ACTIONS = {
    "pause": _Action(_pause, "Paused", {"sandbox_paused": "paused already"}),
    "resume": _Action(_resume, "Resumed", {"sandbox_running": "running already"}),
    "extend": _Action(_extend, "Extended", {"sandbox_paused": "paused, and so not extended"}),
    "kill": _Action(_kill, "Killed", {}),
}
ANY_ACTION = f"<any({','.join(_ACTIONS)}):name>"


@routes.post(f"/sandboxes/<id:id>/{ANY_ACTION}")
async def act_on_one(id: str, name: str) -> Response:
    await _ACTIONS[name].run(f"/sandboxes/{id}", await submitted())
    return form_reply(f"{_ACTIONS[name].past_tense} {id}.", "/console/sandboxes" if name == "kill" else "")


async def act_on_all(name: str, ids: Collection[str], form: Form) -> str:
    """Do an action to each sandbox that it applies to, and say what came of it. Raises if any failed."""
    action = _ACTIONS[name]
    limiter, failures, skipped = trio.CapacityLimiter(_MAX_CONCURRENT), [], Counter[str]()
    form.lifetime()  # refuse an invalid timeout before acting on any sandbox
    current_rights.get().check_may_write()

    async def act(id: str) -> None:
        async with limiter:
            try:
                await action.run(f"/sandboxes/{segment(id)}", form)
            except CallError as error:
                if why := action.skips.get(error.reason or "") or (error.status == 404 and "no longer there"):
                    skipped[why] += 1
                else:
                    failures.append(str(error) if id in str(error) else f"{id}: {error}")

    async with task_group() as tasks:
        for id in ids:
            tasks.start_soon(act, id)
    done = len(ids) - len(failures) - skipped.total()
    parts = [f"{action.past_tense} {counted(done, 'sandbox')}."]
    parts += [f"{count:,} {'was' if count == 1 else 'were'} {why}." for why, count in skipped.items()]
    if failures:
        parts.append(f"{len(failures):,} failed: {'; '.join(failures[:_MAX_FAILURES_SHOWN])}")
    if failures or not done:
        raise CallError(409, " ".join(parts))
    return " ".join(parts)


@routes.post(f"/sandboxes/{ANY_ACTION}")
async def act_on_selected(name: str) -> Response:
    form = await submitted()
    ids = set(filter(None, form.fields.getlist("id")))
    if not 0 < len(ids) <= _MAX_SELECTED:
        raise InvalidRequest(f"select between 1 and {_MAX_SELECTED} sandboxes")
    return form_reply(await act_on_all(name, ids, form))


@routes.post("/sandboxes/<id:id>/fork")
async def fork(id: str) -> Response:
    form = await submitted()
    body = {
        "count": form.number("count", "Copies", 1, 100),
        "timeout": form.lifetime(),
        "pointID": form.text("point"),
    }
    results = await api().post(f"/sandboxes/{id}/fork", body)
    children = [result["sandbox"]["sandboxID"] for result in results if "sandbox" in result]
    causes = [result["error"] for result in results if "error" in result]
    if causes:
        cause = for_people(causes[0]["message"], causes[0].get("error_code"))
        raise CallError(409, f"{len(children)} of {len(results)} forks started: {cause}")
    if len(children) == 1:
        return form_reply(f"This is a new fork of {id}.", f"/console/sandboxes/{children[0]}")
    return form_reply(f"Started {len(children)} forks.", f"/console/sandboxes/{id}/lineage")


@routes.post("/sandboxes/<id:id>/checkpoint")
async def checkpoint(id: str) -> Response:
    point = await api().post(f"/sandboxes/{id}/checkpoints", {"name": (await submitted()).text("name")})
    return form_reply(f"Took checkpoint {point['name'] or point['checkpointID']}.")


@routes.post("/sandboxes/<id:id>/snapshot")
async def snapshot(id: str) -> Response:
    form = await submitted()
    body = {
        "name": form.text("name"),
        "memory": form.flag("memory"),
        "checkpointID": form.text("checkpoint"),
    }
    saved = await api().post(f"/sandboxes/{id}/snapshots", body)
    return form_reply(f"Saved snapshot {saved['snapshotID']}.")


@routes.post("/sandboxes/<id:id>/processes/<int(min=2):pid>/<any(TERM,KILL):signal>")
async def send_signal(id: str, pid: int, signal: str) -> Response:
    # Run `kill` in the guest, because the agent can signal only the processes that it started itself.
    command = {"cmd": "/bin/sh", "args": ["-c", f"kill -{signal} {pid}"], "cwd": "/"}
    async with (await envd_for(api(), id)).events("Start", {"process": command}, "root") as events:
        while "end" not in (event := await events.next()):
            pass
    if event["end"]["exitCode"]:
        raise CallError(409, f"process {pid} has ended already")
    return form_reply(f"Sent SIG{signal} to process {pid}.")
