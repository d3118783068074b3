"""A running guest's volumes: each is a FUSE mount there, relayed over the link and answered here."""

from collections.abc import Mapping, Sequence
from contextlib import closing

import trio
from attrs import frozen

from aenvd.errors import AenvError, GuestError, InvalidRequest
from aenvd.log import log
from aenvd.tasks import in_thread
from aenvd.vm.link import Call, GuestOsError, Link, patience
from aenvd.vm.wire import Request, encode_fields
from aenvd.volume.fuse import MOUNT_OPTIONS, Session
from aenvd.volume.inodes import MOST_INODES, Inodes
from aenvd.volume.store import Volumes

MOST_MOUNTS = 16

_QUIET_SECONDS = 10
_LONGEST_ROW = 512


@frozen
class VolumeMount:
    id: str
    name: str
    quota: int
    path: str


async def _saved_rows(call: Call) -> list[tuple[int, bytes]]:
    rows: list[tuple[int, bytes]] = []
    while True:
        item = await call.first_item()
        number, row = item.number(), item.data()
        if not row:
            return rows
        rows.append((number, row))
        if len(rows) > MOST_INODES or len(row) > _LONGEST_ROW:
            raise GuestError("the guest's record of a volume's files is too large")


class Mounts:
    def __init__(self, link: Link, volumes: Volumes, wanted: Sequence[VolumeMount]) -> None:
        self.ids_by_path = {mount.path: mount.id for mount in wanted}
        self._link, self._volumes, self._wanted = link, volumes, wanted
        self._answering: list[trio.Semaphore] = []
        self._held: list[trio.Semaphore] = []

    async def start(self, mounted: Mapping[str, str], tasks: trio.Nursery) -> None:
        """`mounted` is what the guest had when it was captured. A sandbox made from that may want others."""
        for path in sorted(mounted, reverse=True):
            if self.ids_by_path.get(path) != mounted[path]:
                await self._link.ask(Request.UNRELAY, path)
        for mount in self._wanted:
            try:
                await tasks.start(self._serve, mount)
            except GuestOsError as error:
                raise InvalidRequest(str(error)) from None

    async def hold(self) -> None:
        """Finish the requests in hand, and begin none until `release`. So none runs twice after a restore."""
        with trio.move_on_after(_QUIET_SECONDS):  # a guest cannot put off its own capture
            for turn in self._answering:
                await turn.acquire()
                self._held.append(turn)

    def release(self) -> None:
        while self._held:
            self._held.pop().release()

    async def _serve(self, mount: VolumeMount, task_status: trio.TaskStatus[None]) -> None:
        subject = f"cannot mount volume {mount.name} at {mount.path}"
        async with self._link.call(Request.RELAY, mount.path, MOUNT_OPTIONS, subject=subject) as call:
            inodes = await in_thread(Inodes, await _saved_rows(call))
            with closing(Session(self._volumes.tree(mount.id, mount.quota), inodes)) as session:
                self._answering.append(answering := trio.Semaphore(1))
                task_status.started()
                try:
                    await self._answer_requests(call, session, answering)
                except AenvError as error:
                    if not self._link.closed:
                        log.warning("stopped serving a volume", volume=mount.id, error=str(error))

    async def _answer_requests(self, call: Call, session: Session, answering: trio.Semaphore) -> None:
        while request := await call.item():
            request.number()
            async with answering:
                reply, changes = await in_thread(session.answer, request.data())
                with patience():
                    await call.send(Request.RELAY_REPLY, encode_fields((reply, changes)))
                await call.first_item()
