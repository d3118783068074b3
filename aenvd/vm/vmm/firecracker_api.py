"""A client for Firecracker's HTTP API.

httpx would not do: it opens a new connection after a cancelled request, which `FirecrackerApi` must never do,
and its requests take three times as long.
"""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

import h11
import trio

from aenvd._util.files import MIB
from aenvd._util.tasks import deadline, despite_cancellation
from aenvd.errors import DiskFull, VmError

REQUEST_SECONDS = 300


class FirecrackerApi:
    """The daemon's only connection to one Firecracker's API socket.

    The connection is made before the guest runs and is never made again, because a VMM that its guest has
    taken over could replace the socket. A caller may cancel a request. Firecracker still carries that request
    out, before any later one.
    """

    def __init__(self, stream: trio.SocketStream) -> None:
        self.stream, self._http, self._lock = stream, h11.Connection(h11.CLIENT), trio.Lock()

    @classmethod
    async def connect(cls, path: Path) -> "FirecrackerApi":
        """Connect to the socket at `path`, retrying until Firecracker listens."""
        while True:
            with suppress(FileNotFoundError, ConnectionRefusedError):
                return cls(await trio.open_unix_socket(path))
            await trio.sleep(0.002)

    async def request(self, method: str, path: str, **fields: object) -> Any:
        return await self.request_within(REQUEST_SECONDS, method, path, **fields)

    async def request_within(self, seconds: float, method: str, path: str, **fields: object) -> Any:
        body = json.dumps(fields).encode() if fields else b""
        headers = [("Host", "firecracker")]
        if body:
            headers.append(("Content-Length", str(len(body))))
        events = (
            h11.Request(method=method, target=path, headers=headers),
            h11.Data(body),
            h11.EndOfMessage(),
        )
        async with self._lock:
            try:
                with deadline(seconds, VmError(f"Firecracker did not answer {method} {path}")):
                    if self._http.our_state is not h11.IDLE:
                        # Discard the response to an earlier request that was cancelled.
                        await self._response()
                    # Send the request whole, even if cancelled. It is far smaller than the socket's buffer,
                    # so the send never waits.
                    message = b"".join(self._http.send(event) or b"" for event in events)
                    await despite_cancellation(self.stream.send_all(message))
                    status, content = await self._response()
            except (trio.BrokenResourceError, trio.ClosedResourceError, h11.ProtocolError):
                raise VmError(f"Firecracker stopped during {method} {path}") from None
        reply = json.loads(content or b"{}")
        if status >= 300:
            fault = str(reply.get("fault_message"))
            error_type = DiskFull if "No space left" in fault else VmError
            raise error_type(f"Firecracker refused {method} {path}: {fault}")
        return reply

    async def _response(self) -> tuple[int, bytes]:
        status, content = 0, b""
        while not isinstance(event := self._http.next_event(), h11.EndOfMessage):
            if event is h11.NEED_DATA:
                self._http.receive_data(await self.stream.receive_some())
            elif isinstance(event, h11.Response):
                status = event.status_code
            elif isinstance(event, h11.Data) and len(content) < MIB:
                content += event.data
            else:
                raise trio.BrokenResourceError
        self._http.start_next_cycle()
        return status, content
