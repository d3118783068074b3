"""The agents of one guest.

A snapshot keeps the agent that booted its guest. If that first agent is from an earlier release and lacks
some requests, the host starts this release's agent beside it. The second agent is called the successor.

A snapshot freezes a successor too, and an agent that has commands cannot be replaced. So if the first agent
cannot listen for services, another is started that does nothing else: the listening agent.
"""

import errno
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

import trio

from aenvd._util.files import storage_errors
from aenvd._util.tasks import despite_cancellation, in_thread
from aenvd.errors import AenvError, GuestError
from aenvd.log import log
from aenvd.vm.agent_client.filesystem import GuestFilesystem, Owner
from aenvd.vm.agent_client.link import GuestOsError, Link, agent_timeout
from aenvd.vm.agent_client.processes import ListedProcess, Output, Processes, ProcessSpec
from aenvd.vm.agent_client.wire import RequestKind
from aenvd.vm.net.addresses import LINK_NIC, LISTENING_AGENT_PORT, SUCCESSOR_PORT

Result = TypeVar("Result")

# Where a newer agent's program is uploaded, by its port. /dev is not on the guest's disk, so no diff shows
# the file. The names are chosen so that `pkill agent` does not match them.
_PROGRAM_PATHS = {SUCCESSOR_PORT: "/dev/.aenv-init", LISTENING_AGENT_PORT: "/dev/.aenv-ports"}
_UPGRADE_SECONDS, _RETRY_SECONDS = 30, 10
_HOLD_SECONDS = 5
_BUSY_SECONDS = 0.02
_QUOTED_OUTPUT_BYTES = 200  # how much of a failed successor's output the error quotes


class Agents:
    """Routes requests: files, ports and volumes go to `first`, and processes to the newest agent."""

    def __init__(self, first: Link, program: Path, *, has_successor: bool) -> None:
        """`program` is this release's agent on the host, to be started as a successor if one is needed."""
        self.first, self._program = first, program
        self._successor = first.to_port(SUCCESSOR_PORT) if has_successor else None
        self._listening: Link | None = None
        self._upgrading = False
        self._upgraded = trio.lowlevel.ParkingLot()
        self._holding: Link | None = None

    @property
    def has_successor(self) -> bool:
        return self._successor is not None

    async def _newest(self) -> Link:
        while self._upgrading:
            await self._upgraded.park()
        return self._successor or self.first

    async def hello(
        self, identity: Mapping[str, bytes], *, booting: bool = False, stop_processes: bool = False
    ) -> list[int]:
        """Send each agent its hello, as `Link.hello` describes.

        The successor gets its hello first, since its hold keeps the first agent from running until then.
        """
        if self._successor:
            try:
                waiting = await self._successor.hello(identity, stop_processes=stop_processes)
            except GuestError:
                self._drop_successor()
            else:
                await self.first.hello({})
                return waiting
        return await self.first.hello(identity, booting=booting, stop_processes=stop_processes)

    def _drop_successor(self) -> None:
        if self._successor:
            self._successor.close()
        self._successor = None

    async def _install(self, port: int) -> None:
        with storage_errors("read the agent"):
            program = await in_thread(self._program.read_bytes)
        files, root, path = GuestFilesystem(self.first), Owner(0, 0), _PROGRAM_PATHS[port]
        async with files.upload(path, root) as file:
            await file.write(program)
        await files.set_metadata(path, root, 0o700, 0)
        command = ProcessSpec([path, "succeed", LINK_NIC.guest, str(port)], {}, "/")
        while True:  # each caller has a timeout
            try:
                return await self._run_to_its_end(command)
            except GuestOsError as error:
                # A child that the first agent forked during the upload holds the file open until its exec.
                if error.errno != errno.ETXTBSY:
                    raise
            await trio.sleep(_BUSY_SECONDS)

    async def _run_to_its_end(self, command: ProcessSpec) -> None:
        last_output = b""
        async with Processes(self.first).spawn(command) as process:
            while isinstance(output := await process.next(), Output):
                last_output = output.data[:_QUOTED_OUTPUT_BYTES]
        if output.status:
            raise GuestError(f"{output.description}: {last_output.decode(errors='replace').strip()}")

    async def _connect_to_newer(self, port: int, *, may_install: bool = True) -> Link:
        link = self.first.to_port(port)
        try:
            # It may be running already. A manifest lacks a successor that was installed just before it.
            with suppress(GuestError):
                await link.hello({})
                return link
            if may_install:
                await self._install(port)
            await link.hello({})
        except BaseException:
            link.close()
            raise
        return link

    @property
    def is_outdated(self) -> bool:
        """Whether the first agent lacks the newest of the requests that a successor could serve for it."""
        return not self.first.supports(RequestKind.RELEASE)

    async def upgrade(self) -> None:
        """Start a successor if one is needed.

        If the guest is too damaged for that, keep using the first agent.
        """
        if not self.is_outdated or self._successor:
            return
        self._upgrading = True
        try:
            with agent_timeout(_UPGRADE_SECONDS):
                self._successor = await self._connect_to_newer(SUCCESSOR_PORT)
        except AenvError as error:
            log.warning("could not start today's agent in a guest from an earlier release", error=str(error))
        finally:
            self._upgrading = False
            self._upgraded.unpark_all()

    def keep_upgraded(self, tasks: trio.Nursery) -> None:
        """Start a successor in the background if one is needed, and again whenever it dies.

        The guest's root user can kill a successor. Only requests about processes wait for an upgrade.
        """
        if self.is_outdated:
            self._upgrading = not self._successor
            tasks.start_soon(self._replace_successors)

    async def _replace_successors(self) -> None:
        while not self.first.closed:
            began = trio.current_time()
            await self.upgrade()
            if self._successor:
                await self._successor.wait_for_hang_up()
                self._drop_successor()
            await trio.sleep_until(began + _RETRY_SECONDS)
        # The link may have closed before the first upgrade began, and requests would then wait for ever.
        self._upgrading = False
        self._upgraded.unpark_all()

    @property
    def may_be_listening(self) -> bool:
        """Whether the guest may have been restored with listeners, which another sandbox's services left."""
        return self.first.had_listeners or not self.first.supports(RequestKind.LISTEN)

    async def for_listening(self, *, may_install: bool) -> Link:
        """The agent that listens for services. Raises GuestError if there is none. Calls must not overlap."""
        if self.first.supports(RequestKind.LISTEN):
            return self.first
        if link := self._listening:
            with suppress(GuestError):  # the guest's root user can kill it
                await link.ask(RequestKind.PING)
                return link
            link.close()
        self._listening = await self._connect_to_newer(LISTENING_AGENT_PORT, may_install=may_install)
        return self._listening

    async def hold(self) -> None:
        """Keep the guest's processes from running during a capture, until `release` or a restore's hello."""
        try:
            with agent_timeout(_HOLD_SECONDS):
                if (link := await self._newest()).supports(RequestKind.HOLD):
                    # A hold may take effect even if its reply is lost, so be ready to release it.
                    self._holding = link
                    had_processes = (await link.ask(RequestKind.HOLD)).number()
                    self._holding = link if had_processes else None
        except AenvError as error:
            # Go on without the hold: a guest that has stopped answering must still be able to pause.
            log.warning("could not hold a guest's processes for a capture", error=str(error))

    async def release(self) -> None:
        """Let the held processes run again. A failure is ignored, since a hold soon ends by itself."""
        link, self._holding = self._holding, None
        if link:
            await despite_cancellation(_release(link))

    async def processes(self) -> Processes:
        """The process API of the newest agent, which is the one that starts new processes."""
        return Processes(await self._newest())

    async def for_process(self, act: Callable[[Processes], Awaitable[Result]]) -> Result:
        """Run `act` on the agent that owns the process: try the newest agent, and on ESRCH the first."""
        newest = await self._newest()
        try:
            return await act(Processes(newest))
        except GuestOsError as error:
            if error.errno != errno.ESRCH or newest is self.first:
                raise
        return await act(Processes(self.first))

    async def list_processes(self) -> list[ListedProcess]:
        """List the processes of both agents, newest first, including those that ended recently."""
        links = dict.fromkeys((await self._newest(), self.first))
        return [process for link in links for process in await Processes(link).list_processes()]


async def _release(link: Link) -> None:
    with suppress(AenvError), agent_timeout(_HOLD_SECONDS):
        await link.ask(RequestKind.RELEASE)
