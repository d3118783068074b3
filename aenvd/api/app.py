"""The daemon's top HTTP handler: sends each request to the sandbox that it names, or to the control plane."""

from collections.abc import Awaitable, Callable
from contextlib import ExitStack, suppress

from hypercorn.typing import ASGISendEvent

from aenvd._util.channel import Channel
from aenvd._util.counted import Counted
from aenvd._util.tasks import background
from aenvd.api import sandbox_traffic, service_offers, volume_content
from aenvd.api.build_uploads import ARCHIVES_PATH, FILES_PATH, IMAGES_PATH
from aenvd.api.control.app import KEYLESS_PATHS, ControlPlane, call_quart
from aenvd.api.control.context import with_caller
from aenvd.api.control.hang_ups import with_hang_up_check
from aenvd.api.control.waiting import REPEAT_STATUS
from aenvd.api.envd import app as envd
from aenvd.api.failures import answering_failures, failure_for
from aenvd.api.schema.parsing import BODY_LIMIT
from aenvd.callers import DEFAULT_TEAM, Caller
from aenvd.errors import AenvError, NotFound, Unauthenticated, Unavailable
from aenvd.image.build.builder import Builder
from aenvd.node.node import Node
from aenvd.node.team_usage import check_storage
from aenvd.proxy.exchange import Exchange
from aenvd.proxy.local import RepeatedExchange
from aenvd.proxy.passing import pass_request
from aenvd.proxy.routing import find_route, is_liveness_probe, sandbox_in_host
from aenvd.sandbox.runners.messages import Secrets

# A hook that sees each request before the node routes it. The hook returns True if it has sent the reply.
Intercept = Callable[[Exchange], Awaitable[bool]]


class App:
    """Routes every request that reaches a daemon. It answers 503 before `open` and after `close`.

    Requests wait while `holds` has a count. Once `successor` is set, they are passed to another daemon.
    A liveness probe never waits, because a gateway cuts all of its streams to a node that stays silent.
    """

    def __init__(self, secrets: Secrets) -> None:
        self.handle = answering_failures(self._route)
        self.holds = Counted()
        self.using_node = Counted()  # the requests that would fail if the node were closed
        self.successor: Callable[[], Awaitable[Channel]] | None = None
        self._secrets, self._api_key = secrets, secrets.api_key.encode()
        self._intercept: Intercept | None = None
        self._control: ControlPlane | None = None
        self._closed = False
        self._operations = Counted()

    def open(self, node: Node, builder: Builder, intercept: Intercept | None = None) -> None:
        self._intercept = intercept
        self._control = ControlPlane(node, builder, self._api_key)

    async def close(self) -> None:
        """Refuse new requests, and wait until the control plane has finished those in progress."""
        self._closed = True
        await self._operations.wait_for_none()

    def _ready(self) -> ControlPlane:
        if self._control is None or self._closed:
            raise Unavailable("the node is shutting down" if self._closed else "the node is starting")
        return self._control

    @property
    def _open_node(self) -> Node | None:
        is_open = not (self._closed or self.holds.count or self.successor)
        return self._control.node if self._control and is_open else None

    def _runner_of(self, sandbox_id: str | None) -> Channel | None:
        sandbox = node.find(sandbox_id) if (node := self._open_node) and sandbox_id else None
        return instance.channel if sandbox and (instance := sandbox.serving_instance) else None

    async def _authenticate(self, exchange: Exchange, node: Node) -> Caller:
        return await node.host.authenticator.authenticate(exchange.headers, self._secrets.api_key)

    async def _authenticate_writer(self, exchange: Exchange, node: Node) -> Caller:
        caller = await self._authenticate(exchange, node)
        caller.check_may_write()
        return caller

    async def _runner_with(self, ticket: str, exchange: Exchange, node: Node) -> Channel:
        """The runner in which a guest's connection to a service waits. That runner checks the team."""
        await self._authenticate_writer(exchange, node)
        if not (runner := node.runners.channel_to(ticket.partition(".")[0])):
            raise NotFound("no connection is waiting with this ticket")
        return runner

    def owner_of_host(self, host: str) -> Channel | None:
        return self._runner_of(sandbox_in_host(host))

    async def owner_of_request(self, exchange: Exchange) -> Channel | None:
        if is_liveness_probe(exchange):
            return None
        await self.holds.wait_for_none()
        if self.successor:
            return await self.successor()
        if not (node := self._open_node) or not self._secrets.accepts_seal(exchange.headers):
            return None
        with suppress(AenvError):  # `_route` meets the error again, and answers with it
            if route := find_route(exchange):
                return self._runner_of(route.sandbox_id)
            if volume_content.is_for_volume(exchange):
                return node.runners.least_busy().channel
            if ticket := service_offers.ticket_in(exchange):
                return await self._runner_with(ticket, exchange, node)
        return None

    async def _route(self, exchange: Exchange) -> None:
        if is_liveness_probe(exchange):
            await exchange.reply(204)
            return
        await self.holds.wait_for_none()
        if self.successor:
            with exchange.while_connected:
                await pass_request(exchange, await self.successor())
            return
        with ExitStack() as using_node:
            using_node.enter_context(self.using_node.one())
            if self._intercept and await self._intercept(exchange):
                return
            node = self._ready().node
            # Check whether the request names a sandbox before routing by path: a sandbox has its own
            # /health, and a guest's server may use the same paths as the node.
            if route := find_route(exchange) or await envd.route_by_signature(exchange, node.token_search):
                with exchange.while_connected:
                    if destination := await sandbox_traffic.find_destination(exchange, node, route):
                        using_node.close()
                        await pass_request(exchange, destination[0].channel, destination[1])
            elif volume_content.is_for_volume(exchange):
                runner = node.runners.least_busy().channel
                using_node.close()
                with exchange.while_connected:
                    await pass_request(exchange, runner)
            elif ticket := service_offers.ticket_in(exchange):
                runner = await self._runner_with(ticket, exchange, node)
                using_node.close()
                with exchange.while_connected:
                    await pass_request(exchange, runner)
            elif name := service_offers.service_offered(exchange):
                caller = await self._authenticate_writer(exchange, node)
                using_node.close()  # a restart ends the offer, and its caller reconnects
                with exchange.while_connected:
                    async with node.host.authenticator.while_valid(caller.key):
                        await service_offers.serve_offer(exchange, caller.team, name, node.runners.offers)
            elif repeated := await self._serve_control(exchange):
                using_node.close()
                await self._route(repeated)

    async def _serve_control(self, exchange: Exchange) -> Exchange | None:
        """Returns the request again if a restart interrupted it, and it must be routed anew."""
        control = self._ready()
        if exchange.path == "/health" and exchange.method in ("GET", "HEAD"):
            await control.node.runners.recheck_troubled()
            control.node.check_health()
            await exchange.reply(204)
        elif exchange.method == "PUT" and exchange.path.startswith(FILES_PATH):
            await control.archives.receive_files(exchange)
        elif exchange.method == "POST" and exchange.path in (IMAGES_PATH, ARCHIVES_PATH):
            writer, archives = await self._authenticate_writer(exchange, control.node), control.archives
            receive = (
                archives.receive_image if exchange.path == IMAGES_PATH else archives.receive_hidden_files
            )
            async with control.node.host.authenticator.while_valid(writer.key):
                await check_storage(seen := control.node.for_team(writer.team))
                await receive(exchange, seen.host.store.uploads)
        else:
            caller = None
            with suppress(*([AenvError] if exchange.path in KEYLESS_PATHS else [])):
                caller = await self._authenticate(exchange, control.node)
            return await self._perform(exchange, caller, await exchange.body(BODY_LIMIT))
        return None

    async def _hang_up_once_revoked(self, exchange: Exchange, node: Node, key_id: str) -> None:
        """An operation is never cut short. It goes on as if its client had hung up, and its reply is lost."""
        try:
            await node.host.authenticator.raise_once_revoked(key_id)
        except Unauthenticated as error:
            await exchange.reply(401, failure_for(error).as_http(), {"Connection": "close"})
            exchange.while_connected.cancel()

    async def _call(self, exchange: Exchange, caller: Caller | None, body: bytes) -> list[ASGISendEvent]:
        control = self._ready()
        node = control.node.for_team(caller.team if caller else DEFAULT_TEAM)
        scope = with_caller(with_hang_up_check(exchange), caller, node)
        if not caller or caller.is_admin:
            response = await call_quart(control.app, scope, body)
        else:
            await node.host.authenticator.check(caller.key)  # its body may have come long after its head
            async with background() as tasks:
                tasks.start_soon(self._hang_up_once_revoked, exchange, node, caller.key)
                response = await call_quart(control.app, scope, body)
        if exchange.method != "GET":  # the client may at once ask another node for what this has freed
            await node.quotas.publish(node.team)
        return response

    async def _perform(self, exchange: Exchange, caller: Caller | None, body: bytes) -> Exchange | None:
        """Run a request in the control plane. It counts as in progress, so `close` waits for it."""
        with self._operations.one():
            response = await self._call(exchange, caller, body)
        if exchange.started:
            return None
        if response[0].get("status") == REPEAT_STATUS:
            return RepeatedExchange(exchange, body)
        for message in response:
            await exchange.send(message)
        return None
