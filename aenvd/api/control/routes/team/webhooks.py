"""The routes for a team's webhooks, and for what has been sent to them."""

from collections.abc import Iterator
from datetime import timedelta
from typing import Annotated

import httpx
from attrs import field, frozen
from quart import Blueprint, Response, jsonify
from quart.typing import ResponseReturnValue

from aenvd._util.clock import now
from aenvd._util.tasks import in_thread
from aenvd._util.validation import shown
from aenvd.api.control import attempts
from aenvd.api.control.access import for_teams
from aenvd.api.control.context import body, caller, node
from aenvd.api.control.paging import PAGE_LIMIT, page_start
from aenvd.api.control.past import time_range
from aenvd.api.control.query import bounded_query, query_flag, query_list, query_time
from aenvd.api.control.routes.team.events import checked_types
from aenvd.api.formatting import timestamp
from aenvd.errors import InvalidRequest
from aenvd.node.webhooks.registry import Webhook, WebhookRegistry, seal_secret
from aenvd.node.webhooks.request import check_url, closed_message
from aenvd.sandbox.history.entries import Kind, microseconds
from aenvd.vm.net.policy import ipv4_network

routes = Blueprint("webhooks", __name__)

_MAX_TEXT = 256


def _check_text(text: str) -> None:
    if not 1 <= len(text) <= _MAX_TEXT:
        raise ValueError(f"must have 1 to {_MAX_TEXT} characters")


def _check_not_empty(events: tuple[str, ...]) -> None:
    if not events:
        raise ValueError("must name at least one type of event")


_Text = Annotated[str, _check_text]
_Url = Annotated[str, check_url]
_Events = Annotated[tuple[str, ...], _check_not_empty]


@frozen
class CreateWebhook:
    name: _Text
    url: _Url
    events: _Events
    secret: _Text = field(alias="signatureSecret", repr=False)
    enabled: bool = True


@frozen
class UpdateWebhook:
    name: _Text | None = None
    url: _Url | None = None
    events: _Events | None = None
    secret: _Text | None = field(alias="signatureSecret", default=None, repr=False)
    enabled: bool | None = None


def _registry() -> WebhookRegistry:
    return WebhookRegistry(node().host.store.sources.objects)


async def _sealed(secret: str) -> str:
    return await seal_secret(node().host.vault, caller().team, secret)


def _reachable(url: str) -> str:
    """Refuse an address that the node would never call. A name's addresses are checked at each attempt."""
    if ipv4_network(host := httpx.URL(url).host) and node().host.vms.network.policy.refuses(host):
        raise InvalidRequest(f"url cannot be reached: {closed_message(host)}")
    return url


def _detail(webhook: Webhook) -> dict[str, object]:
    return {
        "id": webhook.id,
        "teamId": webhook.team,
        "name": webhook.name,
        "createdAt": timestamp(webhook.created_at),
        "url": webhook.url,
        "enabled": webhook.enabled,
        "events": list(webhook.events),
    }


@routes.post("/events/webhooks")
@for_teams
async def create() -> ResponseReturnValue:
    asked = await body(CreateWebhook)
    url, events = _reachable(asked.url), checked_types(asked.events, "events")
    webhook = Webhook(caller().team, asked.name, url, events, asked.enabled, await _sealed(asked.secret))
    await in_thread(_registry().add, webhook)
    return _detail(webhook), 201


@routes.get("/events/webhooks")
@for_teams
async def list_webhooks() -> Response:
    return jsonify(list(map(_detail, await in_thread(_registry().of_team, caller().team))))


@routes.get("/events/webhooks/<webhook_id>")
@for_teams
async def describe(webhook_id: str) -> ResponseReturnValue:
    return _detail(await in_thread(_registry().get, caller().team, webhook_id))


@routes.patch("/events/webhooks/<webhook_id>")
@for_teams
async def update(webhook_id: str) -> ResponseReturnValue:
    asked = await body(UpdateWebhook)
    given = {
        "name": asked.name,
        "url": asked.url and _reachable(asked.url),
        "events": asked.events and checked_types(asked.events, "events"),
        "sealed_secret": asked.secret and await _sealed(asked.secret),
        "enabled": asked.enabled,
    }
    changes = {name: value for name, value in given.items() if value is not None}
    return _detail(await in_thread(_registry().update, caller().team, webhook_id, **changes))


@routes.delete("/events/webhooks/<webhook_id>")
@for_teams
async def delete(webhook_id: str) -> Response:
    await in_thread(_registry().delete, caller().team, webhook_id)
    return Response(b"", status=200)


async def _attempts(webhook_id: str, start: int, end: int) -> Iterator[attempts.Json]:
    """There may be thousands, so use the result in a thread."""
    await in_thread(_registry().get, caller().team, webhook_id)
    entries = await node().history.entries(webhook_id, (Kind.ATTEMPT,))
    return (attempts.described(entry) for entry in entries if start <= entry.at < end)


@routes.get("/events/webhooks/<webhook_id>/deliveries")
@for_teams
async def deliveries(webhook_id: str) -> ResponseReturnValue:
    limit, oldest_first = bounded_query("limit", PAGE_LIMIT, attempts.DEFAULT_GROUPS), query_flag("orderAsc")
    cursor, types = (
        page_start(attempts.CURSOR_PREFIX, "cursor"),
        checked_types(query_list("eventType"), "eventType"),
    )
    statuses = set(query_list("deliveryStatus"))
    if unknown := statuses - {"success", "failed"}:
        raise InvalidRequest(f"deliveryStatus must be success or failed, not {shown(min(unknown))}")

    def is_wanted(attempt: attempts.Json) -> bool:
        return (not statuses or attempt["status"] in statuses) and (
            not types or attempt["eventType"] in types
        )

    def is_past_cursor(group: attempts.Json) -> bool:
        place = attempts.position(group)
        return not cursor or (place > cursor if oldest_first else place < cursor)

    groups = await in_thread(attempts.grouped, filter(is_wanted, await _attempts(webhook_id, *time_range())))
    return attempts.first_groups(filter(is_past_cursor, groups), limit, oldest_first=oldest_first)


@routes.get("/events/webhooks/<webhook_id>/stats")
@for_teams
async def statistics(webhook_id: str) -> ResponseReturnValue:
    start = microseconds(query_time("start") or now() - timedelta(days=1))
    found = await _attempts(webhook_id, start, time_range()[1])
    return await in_thread(attempts.statistics, map(attempts.bucket_of, found))
