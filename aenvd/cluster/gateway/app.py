"""The gateway's router: it sends each request to the sandbox's owner, to any node, or to all nodes.

A gateway holds only caches, so it can be restarted or replicated freely.
"""

import re
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import trio

from aenvd._util.tasks import background, keep_running
from aenvd.api import service_offers, volume_content
from aenvd.api.build_uploads import FILES_PATH
from aenvd.api.control.app import KEYLESS_PATHS
from aenvd.api.failures import answering_failures
from aenvd.api.schema.parsing import BODY_LIMIT
from aenvd.callers import Caller
from aenvd.cluster.gateway import services
from aenvd.cluster.gateway.aggregate import Aggregator
from aenvd.cluster.gateway.create import CreateRouter
from aenvd.cluster.gateway.history import HistoryRouter
from aenvd.cluster.metrics_route import expose_metrics
from aenvd.cluster.rpc.auth import ClusterCredentials
from aenvd.cluster.rpc.buffered_request import BufferedRequest
from aenvd.cluster.rpc.client import NoAnswer, Unreachable, open_rpc_client
from aenvd.cluster.rpc.fleet import Fleet, no_node
from aenvd.cluster.rpc.messages import decode
from aenvd.cluster.rpc.paths import sandbox_in_history_path, sandbox_in_path
from aenvd.config.schema import Config
from aenvd.errors import AenvError, Unavailable
from aenvd.log import log
from aenvd.proxy.exchange import Exchange, Handler
from aenvd.proxy.routing import find_route
from aenvd.snap.repo.catalog import is_id
from aenvd.teams.authenticator import Authenticator
from aenvd.teams.model import Roster

_BUILD = re.compile(r"/builds/([-0-9a-f]+)")
_VOLUME = re.compile(r"[0-9a-f]{24}")
_MAX_ATTEMPTS = 4
_ROSTER_TIMEOUT = 2  # for each node


class Gateway:
    def __init__(self, fleet: Fleet, api_key: str, room_wait: float) -> None:
        self._fleet, self._rpc, self._api_key = fleet, fleet.rpc, api_key
        self._authenticator = Authenticator(self._read_roster)
        self._aggregator, self._history = Aggregator(fleet), HistoryRouter(fleet)
        self._create_router = CreateRouter(fleet, self._authenticator, room_wait)

    async def _read_roster(self) -> Roster:
        if not self._fleet.ranked_members():
            await self._fleet.all_members()
        failure: AenvError = no_node()
        for node in self._fleet.ranked_members()[:_MAX_ATTEMPTS]:
            try:
                with trio.move_on_after(_ROSTER_TIMEOUT):
                    return decode(Roster, await self._rpc.call_node(node, "GET /cluster/roster"))
            except AenvError as error:
                failure = error
        raise failure

    async def keep_keys_fresh(self) -> None:
        await self._authenticator.keep_fresh()

    async def keep_refreshing(self) -> None:
        """Keep the list of nodes current. A failure is logged once, not at every attempt."""
        failure = ""
        while True:
            try:
                await self._fleet.refresh()
                failure = ""
            except Unavailable as error:
                if str(error) != failure:
                    failure = str(error)
                    log.warning("routing by what is known already", error=failure)
            await trio.sleep(1 if self._fleet.has_full_roster else 0.2)

    async def _to_any_node(self, exchange: Exchange) -> None:
        """Relay a request that any node can serve, such as one about the shared repository."""
        if not self._fleet.ranked_members():
            await self._fleet.all_members()
        failure, build = no_node(), _BUILD.search(exchange.path)
        # All requests about a build go to one node, which has the build's latest log lines. Requests with the
        # same idempotency key go to one node too, where a retry waits for the first attempt.
        affinity = build[1] if build else exchange.headers.get("idempotency-key")
        for node in self._fleet.ranked_members(affinity)[:_MAX_ATTEMPTS]:
            try:
                return await self._rpc.relay(exchange, node, fresh=exchange.method != "GET")
            except NoAnswer as error:
                if exchange.started or not (isinstance(error, Unreachable) or exchange.method == "GET"):
                    raise
                failure = error
        raise failure

    async def _to_owner(self, exchange: Exchange, id: str) -> None:
        """Relay a request to the node that owns sandbox `id`.

        If the sandbox has no owner, any node is asked, so that the client gets the route's usual error.
        """
        fleet, tried, failure = self._fleet, None, no_node()
        if is_id(id) and (tried := fleet.known_owner(id)):
            try:
                return await self._rpc.relay(exchange, tried, fresh=tried.status == "unhealthy")
            except Unreachable as error:
                failure = error  # the cached owner may have been drained and stopped, so ask again
        owner = await fleet.look_up(id) if is_id(id) else None
        if owner is None and sandbox_in_history_path(exchange.path) and not find_route(exchange):
            owner = await self._history.holder(id)
        if owner is None:
            await self._to_any_node(exchange)
        elif tried and (tried.id, tried.url) == (owner.id, owner.url):
            raise failure
        else:
            await self._rpc.relay(exchange, owner, fresh=owner.status == "unhealthy")

    async def _lineage(self, exchange: Exchange, id: str) -> None:
        await self._to_owner(owner_reply := BufferedRequest(exchange.scope), id)
        await (
            self._aggregator.lineage(exchange, owner_reply)
            if owner_reply.status == 200
            else owner_reply.copy_response_to(exchange)
        )

    async def _delete_volume(self, exchange: Exchange, id: str) -> None:
        """The volume is looked up first, so that another team learns nothing of where it is mounted."""
        await self._to_any_node(found := BufferedRequest({**exchange.scope, "method": "GET"}))
        if found.status != 200:
            return await found.copy_response_to(exchange)
        await self._aggregator.check_unmounted(id)
        await self._to_any_node(exchange)

    async def _control(self, exchange: Exchange, caller: Caller) -> None:
        """Route a control-plane request. A node checks the caller's rights again, for all that it is sent."""
        aggregator, id = self._aggregator, sandbox_in_path(exchange.path)
        match exchange.method, exchange.path.split("/")[1:]:
            case "POST", ["sandboxes"] | ["v2", "sandboxes"] | ["sandboxes-cold"] | [
                "sandboxes",
                _,
                "recover",
            ]:
                await self._create_router.create(exchange, caller.team, await exchange.body(BODY_LIMIT))
            case "GET", ["sandboxes"] | ["v2", "sandboxes"]:
                await aggregator.sandboxes(exchange)
            case "GET", ["sandboxes", "metrics"]:
                await aggregator.samples(exchange)
            case "GET", ["sandboxes", "groups"]:
                await aggregator.groups(exchange)
            case "GET", ["sandboxes", _, "lineage"] if id:
                await self._lineage(exchange, id)
            case _ if id:
                await self._to_owner(exchange, id)
            case "GET", ["events", "sandboxes"] | ["audit-log"]:
                await self._history.rows(exchange)
            case "GET", ["events", "webhooks", _, "deliveries" | "stats"]:
                await self._history.attempts(exchange)
            case "GET", ["services"]:
                await aggregator.services(exchange)
            case _ if service_offers.service_offered(exchange) and "node" not in exchange.query:
                caller.check_may_write()
                await services.list_nodes(exchange, self._fleet)
            case "GET", ["services", _, "offer"] | ["service-connections", _]:
                caller.check_may_write()
                await services.relay_to_named_node(exchange, self._fleet)
            case "GET" | "DELETE", ["pools"]:
                caller.check_administrator()
                await aggregator.pools(exchange)
            case "GET", ["nodes"]:
                caller.check_administrator()
                await aggregator.nodes(exchange)
            case ("GET", ["nodes", node]) | ("PUT" | "DELETE", ["nodes", node, "drain"]):
                caller.check_administrator()
                await aggregator.node(exchange, node)
            case "DELETE", ["volumes", volume] if _VOLUME.fullmatch(volume):
                caller.check_may_write()
                await self._delete_volume(exchange, volume)
            case _:
                await self._to_any_node(exchange)

    async def _route(self, exchange: Exchange) -> None:
        path = exchange.path
        if route := find_route(exchange):
            await self._to_owner(exchange, route.sandbox_id)
        elif path == "/files" and "signature" in exchange.query:
            await self._to_owner(exchange, await self._aggregator.signer(exchange) or "")
        elif path == "/health" and exchange.method in ("GET", "HEAD"):
            # A draining node counts as healthy here. Otherwise a load balancer could drop the gateway, and
            # cut clients off from the sandboxes that are still on that node.
            if not (self._fleet.has_full_roster and self._fleet.ranked_members()):
                raise no_node()
            await exchange.reply(204)
        elif path == "/metrics":
            await expose_metrics(exchange)
        elif path in KEYLESS_PATHS or path.startswith((volume_content.PREFIX, FILES_PATH)):
            await self._to_any_node(exchange)
        else:
            caller = await self._authenticator.authenticate(exchange.headers, self._api_key)
            async with self._authenticator.while_valid(caller.key):
                await self._control(exchange, caller)

    async def handle(self, exchange: Exchange) -> None:
        # Relaying can safely stop when the client hangs up: a node finishes an operation that it has begun.
        with exchange.while_connected:
            await self._route(exchange)


@asynccontextmanager
async def open_gateway(config: Config, credentials: ClusterCredentials) -> AsyncIterator[Handler]:
    async with open_rpc_client(config, credentials) as rpc, background() as tasks:
        gateway = Gateway(Fleet(config, rpc, tasks), credentials.api_key, config.orchestrator.room_wait_secs)
        tasks.start_soon(keep_running, gateway.keep_refreshing)
        tasks.start_soon(keep_running, gateway.keep_keys_fresh)
        yield answering_failures(gateway.handle)
