"""The routes that show the inside of a sandbox: its serial and start output, its processes and its ports."""

from quart import Blueprint, Response, jsonify

from aenvd.api.control.context import node
from aenvd.api.control.past import known_sandbox
from aenvd.errors import Conflict
from aenvd.sandbox.history.entries import SERIAL_KEPT, Kind
from aenvd.sandbox.runners.remote_instance import RemoteInstance

routes = Blueprint("inspection", __name__)


@routes.get("/sandboxes/<id>/serial")
async def serial_console(id: str) -> Response:
    _, sandbox = await known_sandbox(id)
    current = await sandbox.catch_up_with_instance() if sandbox else ""
    earlier = "".join(entry.content for entry in await node().history.entries(id, (Kind.SERIAL,)))
    text = (earlier + current)[-SERIAL_KEPT:]
    return Response(text, mimetype="text/plain", headers={"X-Content-Type-Options": "nosniff"})


async def _instance(id: str) -> RemoteInstance:
    """An inspection is not activity, and resumes no sandbox."""
    if not (instance := (await node().get(id)).running_instance):
        raise Conflict(f"sandbox {id} is not running; resume it first")
    return instance


@routes.get("/sandboxes/<id>/start-command")
async def start_command(id: str) -> Response:
    found = await (await _instance(id)).start_output()
    status = found.ending.explanation if found.ending else "running"
    return jsonify({"status": status, "output": found.text, "droppedBytes": found.offset})


@routes.get("/sandboxes/<id>/processes")
async def list_processes(id: str) -> Response:
    found = await (await _instance(id)).processes()
    return jsonify(
        [
            {
                "pid": process.pid,
                "parentPid": process.parent,
                "user": process.user,
                "state": process.state,
                "command": process.command,
                "cpuSeconds": process.cpu_seconds,
                "residentBytes": process.resident_bytes,
            }
            for process in found
        ]
    )


@routes.get("/sandboxes/<id>/ports")
async def list_ports(id: str) -> Response:
    found = await (await _instance(id)).listeners()
    return jsonify(
        [
            {
                "port": listener.port,
                "address": listener.address,
                "pid": listener.process and listener.process.pid,
                "command": listener.process and listener.process.command,
            }
            for listener in found
        ]
    )
