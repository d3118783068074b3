"""The routes that create, list and delete volumes."""

from quart import Blueprint, Response, jsonify
from quart.typing import ResponseReturnValue

from aenvd._util.files import MIB, storage_errors
from aenvd._util.tasks import in_thread
from aenvd.api.control.access import for_teams
from aenvd.api.control.context import body, caller, no_content, node
from aenvd.api.control.domains import sandbox_domain
from aenvd.api.schema import bodies
from aenvd.errors import Conflict
from aenvd.node.team_usage import storing
from aenvd.teams.tokens import token_for
from aenvd.volume.store import Volume

routes = Blueprint("volumes", __name__)


async def _volume_json(volume: Volume) -> dict[str, object]:
    host = node().host
    with storage_errors("read a volume's usage"):
        used = await in_thread(host.volumes.tree(volume.id, volume.quota).used)
    space = {"quotaMB": volume.quota // MIB, "usedBytes": used}
    return {
        "volumeID": volume.id,
        "name": volume.name,
        "token": token_for(caller(), volume.token),
        **space,
        "domain": sandbox_domain(),
    }


@routes.post("/volumes")
@for_teams
async def create() -> ResponseReturnValue:
    params, host = await body(bodies.NewVolume), node().host
    quota = (params.quota_mib or host.config.volume.quota_mib) * MIB
    async with storing(node(), size=quota):
        volume = await in_thread(host.volumes.create, params.name, quota)
    return await _volume_json(volume), 201


@routes.get("/volumes")
@for_teams
async def list_all() -> Response:
    return jsonify(
        [{"volumeID": volume.id, "name": volume.name} for volume in await in_thread(node().host.volumes.all)]
    )


@routes.get("/volumes/<id>")
@for_teams
async def describe(id: str) -> ResponseReturnValue:
    return await _volume_json(await in_thread(node().host.volumes.get, id))


@routes.delete("/volumes/<id>")
@for_teams
async def delete(id: str) -> Response:
    volume = await in_thread(node().host.volumes.get, id)
    for record in node().records():
        if any(mount.id == id for mount in record.options.volumes):
            raise Conflict(f"volume {volume.name} is mounted in sandbox {record.id}; kill that first")
    await in_thread(node().host.volumes.delete, volume)
    return no_content()
