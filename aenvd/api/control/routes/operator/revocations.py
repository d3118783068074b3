"""The routes that revoke a console session, so that the consoles on all nodes and gateways refuse it."""

import re

from quart import Blueprint, Response

from aenvd._util.tasks import in_thread
from aenvd._util.validation import shown
from aenvd.api.control.context import no_content, node
from aenvd.errors import InvalidRequest, NotFound

routes = Blueprint("revocations", __name__)


def _checked(id: str) -> str:
    if not re.fullmatch(r"[0-9a-f]{32}", id):
        raise InvalidRequest(f"a session's ID must be 32 hex digits, not {shown(id)}")
    return id


@routes.put("/revoked-sessions/<id>")
async def revoke(id: str) -> Response:
    await in_thread(node().host.store.revocations.add, _checked(id))
    return no_content()


@routes.get("/revoked-sessions/<id>")
async def find(id: str) -> Response:
    if not await in_thread(node().host.store.revocations.has, _checked(id)):
        raise NotFound(f"session {id} has not been revoked")
    return no_content()
