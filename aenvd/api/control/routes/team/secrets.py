"""E2B's routes for a team's secrets. No reply holds a secret's value."""

from quart import Blueprint, Response, request
from quart.typing import ResponseReturnValue

from aenvd._util.tasks import in_thread
from aenvd.api.control.access import for_teams
from aenvd.api.control.context import caller, no_content, node
from aenvd.api.control.idempotency import idempotent
from aenvd.api.control.paging import page, page_size, page_start
from aenvd.api.control.query import query_choice
from aenvd.api.formatting import timestamp
from aenvd.api.schema.parsing import parse_confidential
from aenvd.api.schema.secret_bodies import NewSecret, UpdateSecret
from aenvd.errors import Forbidden
from aenvd.proxy.exchange import parse_json
from aenvd.vault.secret_store import ID_PREFIX, Secret, SecretStore

routes = Blueprint("secrets", __name__)


async def _store() -> SecretStore:
    return await node().host.vault.secrets(caller().team)


def _described(secret: Secret) -> dict[str, object]:
    return {
        "secretID": secret.id,
        "name": secret.name,
        "currentVersion": secret.version,
        "metadata": dict(secret.metadata),
        "randomizedPlaceholder": secret.is_randomized,
        "createdAt": timestamp(secret.created_at),
        "updatedAt": timestamp(secret.updated_at),
    }


def _with_placeholder(store: SecretStore, secret: Secret) -> dict[str, object]:
    """A randomized placeholder is a credential, so a read-only key gets no placeholder."""
    placeholder = {} if caller().is_read_only else {"placeholder": store.placeholder(secret)}
    return {**_described(secret), **placeholder}


@routes.post("/secrets")
@for_teams
@idempotent
async def create() -> ResponseReturnValue:
    asked, store = parse_confidential(NewSecret, parse_json(await request.get_data())), await _store()
    secret = await in_thread(
        store.create, asked.name.lower(), asked.value, asked.metadata, is_randomized=asked.is_randomized
    )
    return _with_placeholder(store, secret), 201


@routes.get("/secrets")
@for_teams
async def list_all() -> Response:
    size, after, store = page_size(), page_start(ID_PREFIX), await _store()
    found = await in_thread(store.page, after, size + 1)
    return page([(secret.id, _with_placeholder(store, secret)) for secret in found], size)


@routes.get("/secrets/<id>")
@for_teams
async def describe(id: str) -> ResponseReturnValue:
    wants_placeholder = query_choice("includePlaceholder", ("true", "false")) == "true"
    secret = await in_thread((store := await _store()).get, id)
    if request.args.get("includePlaceholder") == "true" and caller().is_read_only:
        raise Forbidden("a read-only key cannot read a secret's placeholder")
    return _with_placeholder(store, secret) if wants_placeholder else _described(secret)


@routes.post("/secrets/<id>")
@for_teams
async def update(id: str) -> ResponseReturnValue:
    asked = parse_confidential(UpdateSecret, parse_json(await request.get_data()))
    return _described(await in_thread((await _store()).update, id, asked.value, asked.metadata))


@routes.delete("/secrets/<id>")
@for_teams
async def delete(id: str) -> Response:
    await in_thread((await _store()).delete, id)
    return no_content()
