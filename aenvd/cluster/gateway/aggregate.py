"""The routes for which the gateway asks every node and merges the answers, such as the list of sandboxes."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from datetime import UTC, datetime
from typing import Any

from aenvd._util.validation import shown
from aenvd.api.control.listing import first_page, merge_rows
from aenvd.api.control.paging import NEXT_TOKEN_HEADER
from aenvd.api.control.routes.sandbox.branching import MAX_LINEAGE_POINTS
from aenvd.api.control.routes.sandbox.groups import merge_groups
from aenvd.api.control.routes.sandbox.telemetry import merge_latest
from aenvd.api.envd.signatures import is_well_formed
from aenvd.api.formatting import timestamp
from aenvd.cluster.rpc.buffered_request import BufferedRequest
from aenvd.cluster.rpc.fleet import Fleet
from aenvd.cluster.rpc.messages import Member
from aenvd.errors import Conflict, NotFound, Unavailable
from aenvd.proxy.exchange import Exchange

MISSING_HEADER, PARTIAL_HEADER = "X-Missing-Nodes", "X-Allow-Partial"

_MAX_IDS_IN_HEADER = 100


def _missing_nodes_header(members: Iterable[Member]) -> dict[str, str]:
    """The header that names the nodes that did not answer. Unhealthy nodes with no sandboxes are left out."""
    ids = [each.id for each in members if each.sandboxes or each.status != "unhealthy"]
    return {MISSING_HEADER: ",".join(ids[:_MAX_IDS_IN_HEADER])} if ids else {}


def _describe_unreachable(member: Member) -> dict[str, object]:
    """The entry in `GET /nodes` for a node that cannot describe itself."""
    seen = timestamp(datetime.fromtimestamp(member.last_seen, UTC))
    return {"id": member.id, "status": "unhealthy", "url": member.url, "lastSeen": seen}


class Aggregator:
    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet

    async def _relay_to(self, exchange: Exchange, member: Member) -> BufferedRequest:
        """Send a copy of the client's request to one node.

        Raises the node's error, if it answers with one.
        """
        await self._fleet.rpc.relay(buffered := BufferedRequest(exchange.scope), member)
        if buffered.status >= 300:
            buffered.result()
        return buffered

    async def _relay_to_all(self, exchange: Exchange) -> tuple[dict[str, BufferedRequest], list[Member]]:
        """Return the nodes' responses by node ID, and the nodes that gave none.

        If a node finds fault with the request, as with a 400, that error is raised.
        """
        everyone = await self._fleet.all_members()
        return await self._fleet.fan_out(everyone, lambda member: self._relay_to(exchange, member))

    async def sandboxes(self, exchange: Exchange) -> None:
        """List the cluster's sandboxes.

        Every node returns a page that starts at the same position, so those pages hold every row of the
        merged page.
        """
        pages, missing = await self._relay_to_all(exchange)
        headers, query = _missing_nodes_header(missing), exchange.query
        if headers and exchange.headers.get(PARTIAL_HEADER.lower()) != "true":
            # E2B's clients ignore X-Missing-Nodes, and would conclude that the unlisted sandboxes had ended.
            raise Unavailable(
                f"node {headers[MISSING_HEADER]} does not answer, so the list would be incomplete. Bring it "
                f"back or forget it, or send {PARTIAL_HEADER}: true for the other nodes' sandboxes",
                reason="node_unreachable",
            )
        rows = merge_rows((row for page in pages.values() for row in page.result()), query)
        if exchange.path.startswith("/v2/") and rows:
            more = any(page.response_header(NEXT_TOKEN_HEADER) for page in pages.values())
            rows, token = first_page(rows, query, more=more)
            headers |= {NEXT_TOKEN_HEADER: token} if token else {}
        await exchange.reply(200, rows, headers)

    async def samples(self, exchange: Exchange) -> None:
        """Answer `GET /sandboxes/metrics`, with the latest sample of each sandbox."""
        replies, missing = await self._relay_to_all(exchange)
        await exchange.reply(
            200, merge_latest(each.result() for each in replies.values()), _missing_nodes_header(missing)
        )

    async def groups(self, exchange: Exchange) -> None:
        """Answer `GET /sandboxes/groups`, with the sums of the nodes' counts."""
        replies, missing = await self._relay_to_all(exchange)
        await exchange.reply(
            200, merge_groups(each.result() for each in replies.values()), _missing_nodes_header(missing)
        )

    async def pools(self, exchange: Exchange) -> None:
        """Answer `GET /pools` with the sums of the nodes' counts, or pass `DELETE /pools` to every node."""
        replies, missing = await self._relay_to_all(exchange)
        sums: defaultdict[str, Counter[str]] = defaultdict(Counter)
        for reply in replies.values():
            for name, counts in (reply.result() or {}).items():
                sums[name].update(counts)
        is_read = exchange.method == "GET"
        await exchange.reply(
            200 if is_read else 204, sums if is_read else None, _missing_nodes_header(missing)
        )

    async def services(self, exchange: Exchange) -> None:
        """List the services that are on offer at any node, each with its earliest time."""
        replies, missing = await self._relay_to_all(exchange)
        offers = [offer for reply in replies.values() for offer in reply.result()]
        earliest: dict[str, object] = {}
        for offer in sorted(offers, key=lambda offer: (offer["name"], offer["offeredAt"])):
            earliest.setdefault(offer["name"], offer)
        await exchange.reply(200, list(earliest.values()), _missing_nodes_header(missing))

    async def nodes(self, exchange: Exchange) -> None:
        replies, missing = await self._relay_to_all(exchange)
        described = [node for reply in replies.values() for node in reply.result()]
        await exchange.reply(
            200, sorted([*described, *map(_describe_unreachable, missing)], key=lambda node: str(node["id"]))
        )

    async def node(self, exchange: Exchange, id: str) -> None:
        """Answer a request about one node. A GET succeeds even if the node is unreachable."""
        member = next((each for each in await self._fleet.all_members() if each.id == id), None)
        if member is None:
            raise NotFound(f"node {shown(id)} was not found")
        if exchange.method != "GET":
            await self._fleet.rpc.relay(exchange, member)
            return
        replies, _ = await self._fleet.fan_out([member], lambda each: self._relay_to(exchange, each))
        await exchange.reply(200, replies[id].result() if replies else _describe_unreachable(member))

    async def lineage(self, exchange: Exchange, owner_reply: BufferedRequest) -> None:
        """Add the relatives on other nodes to the lineage tree that the sandbox's owner returned.

        A node imports a sandbox's ancestor points under their original IDs, so the trees merge by ID.
        The durable points of the sandboxes that no node lists come from the repository.
        """
        tree, fleet = owner_reply.result(), self._fleet
        path = f"/cluster/trees/{tree['nodes'][0]['id']}"
        parts, missing = await fleet.fan_out(
            await fleet.all_members(), lambda each: fleet.rpc.call_node(each, f"GET {path}")
        )
        nodes: dict[str, Any] = {}
        for part in (tree["nodes"], *parts.values()):
            for node in part:
                first = nodes.setdefault(node["id"], node)
                if "content" in node:  # any node that holds a point can lend it
                    first.setdefault("content", node["content"])
        listed = [id for id, node in nodes.items() if node["kind"] == "sandbox"]
        durable, silent = await fleet.fan_out(
            [each for each in fleet.ranked_members() if each.id in parts][:1],
            lambda each: fleet.rpc.call_node(each, f"POST {path}/durable", listed),
        )
        for node in (node for part in durable.values() for node in part):
            nodes.setdefault(node["id"], node)
        tree |= {
            "nodes": list(nodes.values())[:MAX_LINEAGE_POINTS],
            "truncated": tree["truncated"] or len(nodes) > MAX_LINEAGE_POINTS,
        }
        await exchange.reply(200, tree, _missing_nodes_header(missing + silent))

    async def check_unmounted(self, volume_id: str) -> None:
        """Raise unless it is certain that no sandbox on any node has the volume mounted."""
        fleet, request = self._fleet, f"GET /cluster/mounts/{volume_id}"
        users, missing = await fleet.fan_out(
            await fleet.all_members(), lambda each: fleet.rpc.call_node(each, request)
        )
        for ids in users.values():
            if ids:
                raise Conflict(f"volume {volume_id} is mounted in sandbox {ids[0]}; kill that first")
        if silent := _missing_nodes_header(missing).get(MISSING_HEADER):
            raise Unavailable(f"node {silent} does not answer, and may have the volume mounted")

    async def signer(self, exchange: Exchange) -> str | None:
        """For a signed file URL that names no sandbox, find the ID of the sandbox whose token signed it."""
        if not is_well_formed(exchange.query):
            return None
        fleet, asked = self._fleet, {"method": exchange.method, "query": exchange.query}
        found, missing = await fleet.fan_out(
            await fleet.all_members(), lambda each: fleet.rpc.call_node(each, "POST /cluster/signers", asked)
        )
        signer: str | None = next((id for ids in found.values() for id in ids), None)
        if not signer and (silent := _missing_nodes_header(missing).get(MISSING_HEADER)):
            raise Unavailable(
                f"node {silent} does not answer, and may have the sandbox", reason="node_unreachable"
            )
        return signer
