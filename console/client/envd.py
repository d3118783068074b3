"""The console's client for envd, the API for one sandbox's files and processes."""

import base64
import json
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager

from aenvd.api.envd.connect import END, ENVELOPE
from aenvd.console.client.api import ApiClient, Json
from aenvd.console.client.transport import CallError, LocalReply, ReplyTruncated
from aenvd.proxy.exchange import encode_json
from aenvd.proxy.routing import ENVD_PORT

_KEEPALIVE_SECONDS = 25


class NotRunning(CallError):
    def __init__(self) -> None:
        super().__init__(409, "the sandbox is paused; resume it first", "sandbox_paused")


class ProcessEvents:
    """Reads a process's events from a stream in the Connect protocol."""

    def __init__(self, reply: LocalReply) -> None:
        self._reply, self._pending = reply, bytearray()

    async def _take(self, size: int) -> bytes:
        while len(self._pending) < size:
            if not (piece := await self._reply.receive_some()):
                raise ReplyTruncated
            self._pending += piece
        taken = bytes(self._pending[:size])
        del self._pending[:size]
        return taken

    async def next(self) -> Json:
        """Return the next event. The final event has the key `end`."""
        flags, size = ENVELOPE.unpack(await self._take(ENVELOPE.size))
        message = json.loads(await self._take(size))
        if flags & END:
            raise CallError(400, message["error"]["message"]) if "error" in message else ReplyTruncated()
        return message["event"]


class EnvdClient(ApiClient):
    def __init__(self, api: ApiClient, sandbox: Json) -> None:
        """Raise NotRunning for a paused sandbox, since viewing it must not trigger its auto-resume."""
        if sandbox["state"] != "running":
            raise NotRunning
        if not sandbox["envdAccessToken"]:
            raise CallError(403, "a read-only key cannot look inside a sandbox")
        credentials = {"e2b-sandbox-id": sandbox["sandboxID"], "x-access-token": sandbox["envdAccessToken"]}
        super().__init__(api.transport, {**credentials, "e2b-sandbox-port": str(ENVD_PORT)})
        self._api, self._id = api, sandbox["sandboxID"]

    def _reword(self, message: str, reason: str | None) -> str:
        return message  # it names the guest's files, which can be called anything

    async def _error(self, reply: LocalReply) -> CallError:
        # For E2B's clients, envd reports a sandbox that has just been paused as one that was not found.
        if reply.status == 502 and (await self._api.get(f"/sandboxes/{self._id}"))["state"] == "paused":
            return NotRunning()
        return await super()._error(reply)

    async def processes(self, method: str, **message: object) -> Json:
        return await self.post(f"/process.Process/{method}", message)

    @asynccontextmanager
    async def events(
        self, method: str, message: Mapping[str, object], user: str = ""
    ) -> AsyncIterator[ProcessEvents]:
        content = encode_json(message)
        headers = {
            "content-type": "application/connect+json",
            "keepalive-ping-interval": str(_KEEPALIVE_SECONDS),
            "authorization": f"Basic {base64.b64encode(f'{user}:'.encode()).decode()}",
        }
        body = ENVELOPE.pack(0, len(content)) + content
        async with self.open("POST", f"/process.Process/{method}", None, body, headers) as reply:
            yield ProcessEvents(reply)


async def envd_for(api: ApiClient, id: str) -> EnvdClient:
    """Look up a sandbox, and return a client for its envd. Raises NotRunning if it is paused."""
    return EnvdClient(api, await api.get(f"/sandboxes/{id}"))
