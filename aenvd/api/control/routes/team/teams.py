"""The routes for teams, their quotas and usage, and their keys. Only the administrator changes any."""

from collections.abc import Callable
from datetime import UTC, datetime

from attrs import asdict, evolve
from quart import Blueprint, Response, jsonify, request
from quart.typing import ResponseReturnValue

from aenvd._util.tasks import in_abandoned_thread, in_thread
from aenvd._util.validation import shown
from aenvd.api.control.access import for_teams
from aenvd.api.control.context import caller, no_content, node
from aenvd.api.formatting import timestamp
from aenvd.api.schema import team_bodies
from aenvd.api.schema.parsing import Body, parse_request
from aenvd.callers import DEFAULT_TEAM
from aenvd.errors import Conflict, InvalidRequest, NotFound
from aenvd.node.catalog_usage import own_templates
from aenvd.node.team_usage import usage_in_cluster
from aenvd.node.webhooks.registry import WebhookRegistry
from aenvd.proxy.exchange import parse_json
from aenvd.teams.ledger import LIMITS
from aenvd.teams.model import KEY_PREFIX, Key, Quota, Roster, Team, hash_of, new_key_text
from aenvd.vault.secret_store import delete_secrets_of

routes = Blueprint("teams", __name__)

_SHOWN_CHARACTERS = 4


async def _body(kind: type[Body]) -> Body:
    """An ignored key could be a misspelt limit, so any unknown one is refused."""
    return parse_request(kind, parse_json(await request.get_data()), refuse_unknown=True)


async def _update(change: Callable[[Roster], Roster]) -> Roster:
    roster = await in_thread(node().host.roster.update, change)
    await node().quotas.renew()
    await node().cluster.announce_roster()
    return roster


async def _visible_team(id_or_name: str) -> Team:
    team = (await node().host.authenticator.refresh()).find_team(id_or_name)
    if not team or not (caller().is_admin or team.id == caller().team):
        raise NotFound(f"team {shown(id_or_name)} was not found")
    return team


def _team_json(team: Team) -> dict[str, object]:
    return {
        "teamID": team.id,
        "name": team.name,
        "apiKey": "",  # E2B's clients require it, but only a key's hash is stored
        "isDefault": team.id == caller().team,
        "quota": {name: getattr(team.quota, field) for field, (name, _) in LIMITS.items()},
    }


@routes.get("/teams")
@for_teams
async def list_teams() -> Response:
    teams = (await node().host.authenticator.refresh()).teams.values()
    return jsonify([_team_json(team) for team in teams if caller().is_admin or team.id == caller().team])


@routes.post("/teams")
async def create_team() -> ResponseReturnValue:
    params = await _body(team_bodies.NewTeam)
    team = Team(params.name, Quota(**asdict(params.quota)))
    await _update(lambda roster: roster.with_team(team))
    return _team_json(team), 201


@routes.patch("/teams/<id>")
async def update_team(id: str) -> ResponseReturnValue:
    """A limit that is left out stays as it is, and one that is null is removed."""
    limits, given = (await _body(team_bodies.UpdateTeam)).quota, parse_json(await request.get_data())["quota"]
    changes = {field: getattr(limits, field) for field, (name, _) in LIMITS.items() if name in given}

    def change(roster: Roster) -> Roster:
        team = roster.team(id)
        return roster.with_team(evolve(team, quota=evolve(team.quota, **changes)))

    return _team_json((await _update(change)).team(id))


def _delete_settings(team: str) -> None:
    objects = node().host.store.sources.objects
    for webhook in (webhooks := WebhookRegistry(objects)).of_team(team):
        webhooks.delete(team, webhook.id)
    delete_secrets_of(objects, team)
    node().quotas.ledger.delete(team)


@routes.delete("/teams/<id>")
async def delete_team(id: str) -> Response:
    if (team := await _visible_team(id)).id == DEFAULT_TEAM:
        raise InvalidRequest("the default team cannot be deleted")
    seen = node().for_team(team.id)
    use = await usage_in_cluster(seen)
    left = {
        "sandboxes": use.usage.running + use.paused,
        "builds": use.usage.builds,
        "templates and snapshots": len(await in_abandoned_thread(own_templates, seen.host.store.catalog)),
        "volumes": len(await in_thread(seen.host.volumes.all)),
    }
    if kinds := [f"{kind} ({count})" for kind, count in left.items() if count]:
        raise Conflict(
            f"team {team.name} still has {', '.join(kinds)}; delete them first", reason="team_not_empty"
        )
    await in_thread(_delete_settings, team.id)  # first, so that a failure leaves the team to be deleted again
    await _update(lambda roster: roster.without_team(team.id))
    return no_content()


@routes.get("/teams/<id>/usage")
@for_teams
async def describe_usage(id: str) -> ResponseReturnValue:
    team = await _visible_team(id)
    use = await usage_in_cluster(node().for_team(team.id))
    amounts = {
        "running": use.usage.running,
        "paused": use.paused,
        "vcpus": use.usage.vcpus,
        "memoryMB": use.usage.memory_mib,
        "builds": use.usage.builds,
        "storedBytes": use.usage.stored_bytes,
    }
    return {**_team_json(team), "usage": amounts}


def _key_json(key: Key) -> dict[str, object]:
    prefix, _, fixed = KEY_PREFIX.partition("_")
    mask = {
        "prefix": f"{prefix}_",
        "valueLength": len(new_key_text()) - len(prefix) - 1,
        "maskedValuePrefix": fixed,
        "maskedValueSuffix": key.suffix,
    }
    return {
        "id": key.id,
        "teamID": key.team,
        "name": key.name,
        "mask": mask,
        "readOnly": key.is_read_only,
        "createdAt": timestamp(key.created_at),
        "expiresAt": key.expires_at and timestamp(key.expires_at),
    }


@routes.get("/api-keys")
@for_teams
async def list_keys() -> Response:
    keys = (await node().host.authenticator.refresh()).keys_by_team.get(caller().team, [])
    return jsonify(list(map(_key_json, keys)))


@routes.get("/api-keys/current")
@for_teams
async def describe_own_key() -> ResponseReturnValue:
    who = caller()
    return {"id": who.key, "teamID": who.team, "readOnly": who.is_read_only, "isAdmin": who.is_admin}


# A team's key cannot make keys, or its holder could outlast its revocation or its expiry.
@routes.post("/api-keys")
@routes.post("/admin/teams/<team_id>/api-keys")
async def create_key(team_id: str | None = None) -> ResponseReturnValue:
    params, text = await _body(team_bodies.NewKey), new_key_text()
    team = await _visible_team(team_id or caller().team)
    expires_at = datetime.fromisoformat(params.expires_at).astimezone(UTC) if params.expires_at else None
    key = Key(team.id, params.name, hash_of(text), text[-_SHOWN_CHARACTERS:], params.is_read_only, expires_at)
    await _update(lambda roster: roster.with_key(key))
    return {**_key_json(key), "key": text}, 201


@routes.patch("/api-keys/<id>")
async def rename_key(id: str) -> ResponseReturnValue:
    name = (await _body(team_bodies.RenameKey)).name
    return _key_json(
        (await _update(lambda roster: roster.with_key(evolve(roster.key(id), name=name)))).key(id)
    )


@routes.delete("/api-keys/<id>")
@routes.delete("/admin/teams/<team_id>/api-keys/<id>")
async def revoke_key(id: str, team_id: str | None = None) -> Response:
    team = team_id and (await _visible_team(team_id)).id
    await _update(lambda roster: roster.without_key(roster.key(id, team).id))
    return no_content()
