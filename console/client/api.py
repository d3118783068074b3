"""The console's client for the control plane: JSON requests and paginated lists."""

import json
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress
from typing import Any, NamedTuple
from urllib.parse import quote, urlencode

from aenvd.console.client.transport import CallError, LocalReply, LocalTransport
from aenvd.console.client.wording import for_people
from aenvd.proxy.exchange import BodySource, encode_json

Json = Any
Query = Mapping[str, object]

ID_PATTERN = "[a-z0-9]{20}"  # of a sandbox, a template or a point

_MAX_ERROR_BYTES = 64 << 10


class Page(NamedTuple):
    """One page of a list. `missing_nodes` are those that did not answer the gateway."""

    rows: list[Json]
    next_token: str
    missing_nodes: list[str]


def segment(text: str) -> str:
    """Quote text as one segment of a URL's path."""
    return quote(text, safe="")


def missing_nodes(reply: LocalReply) -> list[str]:
    """The IDs of the nodes that did not answer the gateway."""
    return [id.strip() for id in reply.headers.get("x-missing-nodes", "").split(",") if id]


class ApiClient:
    """Sends requests with `credentials` as headers, and omits empty query values. Methods raise CallError."""

    def __init__(self, transport: LocalTransport, credentials: Mapping[str, str]) -> None:
        self.transport, self._credentials = transport, credentials

    def with_credentials(self, credentials: Mapping[str, str]) -> "ApiClient":
        return ApiClient(self.transport, {**self._credentials, **credentials})

    def _reword(self, message: str, reason: str | None) -> str:
        return for_people(message, reason)

    async def _error(self, reply: LocalReply) -> CallError:
        with suppress(ValueError, LookupError, TypeError):
            body = json.loads(await reply.read(_MAX_ERROR_BYTES))
            message, reason = body["message"], body.get("error_code")
            return CallError(reply.status, self._reword(message, reason), reason)
        return CallError(reply.status, f"the server answered with status {reply.status}")

    @asynccontextmanager
    async def open(
        self,
        method: str,
        path: str,
        query: Query | None = None,
        body: bytes | BodySource = b"",
        headers: Mapping[str, str] | None = None,
    ) -> AsyncIterator[LocalReply]:
        query_string = urlencode({name: value for name, value in (query or {}).items() if value})
        all_headers = {**self._credentials, **(headers or {})}
        async with self.transport.open(method, f"{path}?{query_string}", all_headers, body) as reply:
            if reply.status >= 400:
                raise await self._error(reply)
            yield reply

    async def get(self, path: str, query: Query | None = None) -> Json:
        async with self.open("GET", path, query) as reply:
            return json.loads(await reply.read())

    async def get_if_any(self, path: str, query: Query | None = None) -> Json:
        """Return None for what is not found."""
        try:
            return await self.get(path, query)
        except CallError as error:
            if error.status != 404:
                raise
            return None

    async def page(self, path: str, query: Query) -> Page:
        async with self.open("GET", path, query) as reply:
            return Page(
                json.loads(await reply.read()), reply.headers.get("x-next-token", ""), missing_nodes(reply)
            )

    async def all_pages(self, path: str, query: Query | None = None) -> Page:
        """Fetch a whole list, as one page."""
        rows, missing, token = [], set(), ""
        while True:
            page = await self.page(path, {**(query or {}), "nextToken": token})
            rows += page.rows
            missing.update(page.missing_nodes)
            if not (token := page.next_token):
                return Page(rows, "", sorted(missing))

    async def send(self, method: str, path: str, value: Mapping[str, object] | None = None) -> Json:
        """Send `value` as JSON, without the keys whose value is None, and return the decoded reply."""
        body = encode_json({key: field for key, field in (value or {}).items() if field is not None})
        async with self.open(method, path, None, body, {"content-type": "application/json"}) as reply:
            return json.loads(await reply.read() or b"null")

    async def post(self, path: str, value: Mapping[str, object] | None = None) -> Json:
        return await self.send("POST", path, value)
