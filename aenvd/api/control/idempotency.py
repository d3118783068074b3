"""The `Idempotency-Key` header, with which a repeated request gets the first reply and has no new effect.

A create's key is stored with its sandbox. For other routes, `ReplyCache` stores the key in the repository.
"""

import base64
import hmac
import json
import re
from collections.abc import Awaitable, Callable
from contextlib import suppress
from datetime import datetime, timedelta
from functools import partial, wraps
from weakref import WeakValueDictionary

import trio
from attrs import Factory, evolve, frozen
from cryptography.fernet import Fernet, InvalidToken
from quart import Response, current_app, request
from quart.typing import ResponseReturnValue

from aenvd._util import serialization
from aenvd._util.clock import now
from aenvd._util.tasks import in_thread
from aenvd._util.validation import shown
from aenvd.api.control.context import caller
from aenvd.callers import scoped
from aenvd.errors import AenvError, Conflict, DataLost, InvalidRequest, StorageError, idempotency_mismatch
from aenvd.log import log
from aenvd.proxy.exchange import parse_json
from aenvd.snap.repo.backends.objects import ObjectStore, SwapAttempts
from aenvd.snap.repo.catalog import random_id
from aenvd.snap.repo.layout import REQUESTS

View = Callable[..., Awaitable[ResponseReturnValue]]

_WAIT_SECONDS, _POLL_SECONDS = 30, 0.25
_MAX_REQUEST_TIME = timedelta(minutes=15)


def request_key() -> str | None:
    key = request.headers.get("Idempotency-Key")
    if key is not None and not re.fullmatch(r"[!-~]{1,255}", key):
        raise InvalidRequest(f"Idempotency-Key must be 1 to 255 printable ASCII characters, not {shown(key)}")
    return key


async def canonical_body() -> str:
    """Return the request's JSON in a form that does not depend on spacing or on the order of keys."""
    return json.dumps(parse_json(await request.get_data()), sort_keys=True)


@frozen
class _Attempt:
    """The stored record of the first request that used a key."""

    request: str  # a digest of the request's path and body
    node: str
    status: int | None = None  # the reply's status; None until the request has succeeded
    reply: bytes = b""  # encrypted, because the reply to a fork holds access tokens
    id: str = Factory(random_id)
    began_at: datetime = Factory(now)


class ReplyCache:
    """Stores the reply for each idempotency key in the repository, where any node can find it for a day."""

    def __init__(self, objects: ObjectStore, node: str, api_key: bytes) -> None:
        self._objects, self._node, self._api_key = objects, node, api_key
        self._locks: WeakValueDictionary[str, trio.Lock] = WeakValueDictionary()
        self._cipher = Fernet(base64.urlsafe_b64encode(bytes.fromhex(self._digest("reply"))))

    def _digest(self, *parts: str) -> str:
        return hmac.new(self._api_key, json.dumps(parts).encode(), "sha256").hexdigest()

    def _first(self, name: str, attempt: _Attempt) -> _Attempt:
        """Store `attempt` as `name` unless another attempt got there first. Return the stored attempt."""
        swaps = SwapAttempts(self._objects, name)
        while not (stored := swaps.read()):
            if self._objects.swap(name, None, serialization.encode(attempt)):
                return attempt
        return serialization.decode(_Attempt, stored.content, name)

    async def _claim(self, name: str, attempt: _Attempt) -> _Attempt:
        """Return `attempt` once it has claimed the key, or return an earlier attempt that succeeded.

        Waits for an attempt that another node is still running. The caller must hold the lock for `name`, so
        any unfinished attempt by this node must have been interrupted.
        """
        deadline = trio.current_time() + _WAIT_SECONDS
        while True:
            first = await in_thread(self._first, name, attempt)
            if first.request != attempt.request:
                raise idempotency_mismatch()
            if first.status or first.id == attempt.id:
                return first
            if first.node == self._node or now() - first.began_at > _MAX_REQUEST_TIME:
                raise Conflict(
                    "the first request with this idempotency key was cut short, and may have taken effect; "
                    "look for its result before you send it with a new key",
                    reason="idempotency_outcome_unknown",
                )
            if trio.current_time() > deadline:
                raise Conflict(
                    f"node {first.node} has not finished the first request with this idempotency key",
                    reason="idempotency_in_progress",
                )
            await trio.sleep(_POLL_SECONDS)

    async def once(
        self, route: str, key: str, content: str, perform: Callable[[], Awaitable[tuple[int, bytes]]]
    ) -> tuple[int, bytes]:
        """Call `perform` at most once for this key, and return the status and body that it gave.

        If `perform` raises an AenvError, the key is released, so that the client can retry with it.
        """
        digest, attempt = self._digest("key", route, key), _Attempt(self._digest("body", content), self._node)
        name = f"{REQUESTS}{digest[:2]}/{digest}"
        async with self._locks.setdefault(name, trio.Lock()):
            if (first := await self._claim(name, attempt)).status:
                try:
                    return first.status, self._cipher.decrypt(first.reply)
                except InvalidToken:
                    raise DataLost("the stored reply for this idempotency key is corrupt") from None
            try:
                status, reply = await perform()
            except AenvError:
                with suppress(StorageError):
                    await in_thread(self._objects.delete, name)
                raise
            done = evolve(attempt, status=status, reply=self._cipher.encrypt(reply))
            try:
                await in_thread(self._objects.put, name, serialization.encode(done))
            except StorageError as error:
                log.warning("could not store the reply for an idempotency key", error=str(error))
            return status, reply


def idempotent(route: View) -> View:
    """Make a route honour `Idempotency-Key`. The route must reply with JSON or with no body.

    `cluster/rpc/paths.py` lists the routes that have this decorator, so add a new route there too.
    """

    async def perform(parameters: dict[str, str]) -> tuple[int, bytes]:
        response = await current_app.make_response(await route(**parameters))
        assert isinstance(response, Response)
        return response.status_code, await response.get_data(as_text=False)

    @wraps(route)
    async def once(**parameters: str) -> ResponseReturnValue:
        if (key := request_key()) is None:
            return await route(**parameters)
        replies: ReplyCache = current_app.extensions["replies"]
        # A reply may hold tokens that are one key's, so another key of the team must not be given it.
        content = (
            "" if caller().is_admin else f"{caller().key} "
        ) + f"{request.path} {await canonical_body()}"
        key = scoped(caller().team, key)
        status, reply = await replies.once(str(request.url_rule), key, content, partial(perform, parameters))
        return Response(reply, status, content_type="application/json" if reply else None)

    return once
