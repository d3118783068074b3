"""Routes a create or a recovery to the node that the scheduler picks, and to another if that node refuses."""

from contextlib import suppress
from urllib.parse import quote
from weakref import WeakValueDictionary

import trio

from aenvd.api.control.routes.sandbox.create import CREATED_HEADER, ROOM_WAIT_HEADER, template_named
from aenvd.callers import scoped
from aenvd.cluster.rpc.buffered_request import BufferedRequest
from aenvd.cluster.rpc.client import Unreachable
from aenvd.cluster.rpc.fleet import Fleet, no_node
from aenvd.cluster.rpc.messages import Demand, Needs, decode, request_name
from aenvd.errors import AenvError, NodeBusy, QuotaExceeded, Unavailable
from aenvd.proxy.exchange import Exchange
from aenvd.teams.authenticator import Authenticator

_MAX_ATTEMPTS = 8
_SECONDS_IN_EACH_QUEUE = 3
_NEEDS_TTL, _MAX_CACHED_NEEDS, _NEEDS_TIMEOUT = 5, 4096, 2


class CreateRouter:
    def __init__(self, fleet: Fleet, authenticator: Authenticator, room_wait: float) -> None:
        self._fleet, self._authenticator, self._room_wait = fleet, authenticator, room_wait
        self._needs: dict[str, tuple[float, Needs]] = {}  # team and template -> (expiry time, needs)
        self._needs_locks: WeakValueDictionary[str, trio.Lock] = WeakValueDictionary()

    async def _needs_of(self, team: str, template: str) -> Needs:
        """Ask a node what the template's sandboxes need, since only nodes can read the repository.

        If no node answers, the needs are empty: the sandbox still starts, but may be placed less well.
        """
        async with self._needs_locks.setdefault(name := f"{team} {template}", trio.Lock()):
            if self._needs.get(name, (0, None))[0] < trio.current_time():
                needs, request = (
                    Needs(),
                    f"GET /cluster/needs?team={team}&template={quote(template, safe='')}",
                )
                for node in self._fleet.ranked_members()[:2]:
                    with trio.move_on_after(_NEEDS_TIMEOUT), suppress(AenvError):
                        needs = decode(Needs, await self._fleet.rpc.call_node(node, request))
                        break
                if len(self._needs) >= _MAX_CACHED_NEEDS:
                    self._needs.clear()
                self._needs[name] = (trio.current_time() + _NEEDS_TTL, needs)
            return self._needs[name][1]

    async def _teams_queue(self) -> bool:
        with suppress(Unavailable):
            await self._authenticator.recent()
        return self._authenticator.roster.has_several_teams

    async def create(self, exchange: Exchange, team: str, body: bytes) -> None:
        """If every node is full, wait in one node's queue for a while, and then look at them all again."""
        give_up, reply = trio.current_time() + self._room_wait, await self._try_nodes(exchange, team, body, 0)
        while _is_full(reply) and trio.current_time() < give_up and await self._teams_queue():
            began = trio.current_time()
            reply = await self._try_nodes(exchange, team, body, _SECONDS_IN_EACH_QUEUE)
            if _is_full(reply):
                await trio.sleep_until(began + 1)  # a node whose own setting is 0 answers at once
        await reply.copy_response_to(exchange)

    async def _try_nodes(self, exchange: Exchange, team: str, body: bytes, wait: int) -> BufferedRequest:
        """Return the reply for the client. The first node that is asked may `wait` seconds for room."""
        fleet, template, key = self._fleet, template_named(body), exchange.headers.get("idempotency-key")
        needs, request = (
            await self._needs_of(team, template) if template else Needs(),
            key and request_name(scoped(team, key)),
        )
        # Avoid nodes that failed recently, but never all nodes. With an idempotency key avoid none: a retry
        # must reach the node that got the first attempt, even if that node is failing.
        avoid = (
            []
            if key
            else [member.id for member in fleet.ranked_members()[1:] if fleet.rpc.failed_recently(member.url)]
        )
        refusal, failure = None, no_node()
        for _ in range(_MAX_ATTEMPTS):
            placement = await fleet.place(Demand(needs, 1, tuple(avoid), request))
            if not placement.nodes:
                break
            [node], buffered = placement.nodes, BufferedRequest(_with_room_wait(exchange, wait), body)
            avoid.append(node.id)
            wait = 0
            try:
                await fleet.rpc.relay(buffered, node, fresh=True)
            except Unreachable as error:
                if placement.repeated:
                    raise
                failure = error
                continue
            if id := buffered.response_header(CREATED_HEADER):
                fleet.learn_owner(id, node)
            if not _may_try_another(buffered, repeated=placement.repeated):
                return buffered
            refusal = refusal or buffered
        if refusal is None:
            raise failure
        return refusal


def _with_room_wait(exchange: Exchange, seconds: int) -> dict[str, object]:
    name = ROOM_WAIT_HEADER.encode()
    others = [pair for pair in exchange.scope["headers"] if pair[0] != name]
    return {**exchange.scope, "headers": [*others, (name, b"%d" % seconds)]}


def _is_full(reply: BufferedRequest) -> bool:
    return reply.status == 429 and b'_exhausted"' in reply.content


def _may_try_another(reply: BufferedRequest, *, repeated: bool) -> bool:
    """Whether a node's response means that it created nothing, and that another node might succeed."""
    # After a timeout in one node's start queue, the client has no time left to wait in another.
    if f'"{NodeBusy.REASON}"'.encode() in reply.content:
        return False
    if reply.status == 429 and f'"{QuotaExceeded.REASON_PREFIX}'.encode() in reply.content:
        return False
    incompatible = reply.status == 409 and b'"sandbox_memory_incompatible"' in reply.content
    return reply.status in (429, 507) or incompatible or (reply.status == 503 and not repeated)
