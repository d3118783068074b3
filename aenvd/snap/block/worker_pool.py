"""The owner's side of the block workers: keeping each one running, and spreading work over them."""

import ctypes
import itertools
import math
import os
from collections.abc import AsyncIterator, Sequence
from contextlib import ExitStack, asynccontextmanager, suppress
from pathlib import Path
from typing import Any

import trio

from aenvd._util import linux
from aenvd._util.files import opened, storage_errors
from aenvd._util.tasks import despite_cancellation, in_thread, in_thread_despite_shortages, log_failure
from aenvd.config.schema import Config
from aenvd.errors import DiskFull, StorageError, Unavailable
from aenvd.log import log
from aenvd.snap.block import ublk
from aenvd.snap.block.inheritance import Inheritance
from aenvd.snap.block.stalls import Stalls
from aenvd.snap.block.worker_process import CallInterrupted, WorkerProcess, WorkerSpec

FUSE_DEVICE = Path("/dev/fuse")

# A write is assumed to be still waiting for this long after its worker last reported a full disk.
_DISK_FULL_SECONDS = 0.5
_RESTART_SECONDS = 1
# A worker gets this many successors in a row. The count starts again when one has served for _STABLE_SECONDS,
# or has served at all and was then killed, which says nothing against the next one.
MAX_SUCCESSORS = 5
_STABLE_SECONDS = 30
# How often an interrupted call is repeated. Work on whole layers may be what kills the worker, by using up
# its memory, and must not use up the successors too. A half-started device cannot be started again. Any other
# call is repeated until it is answered, so that the owner and the worker agree on the state of each export.
_MAX_REPEATS = {
    **dict.fromkeys(("merge", "unpack", "peek", "extents", "gaps", "evict_covered", "prefetch"), 2),
    "start_device": 0,
}
# For each call that creates a file, the argument that names the file.
_CREATED_FILE = {"open": "writable", "merge": "target", "unpack": "target"}
_MNT_FORCE = 1


class ExportFault:
    """Reports that an export has failed and why, and how long it has stalled."""

    def __init__(self) -> None:
        self.why = ""
        self.full_at = -math.inf  # when a write last found the host's disk full
        self.stalls = Stalls()
        self._happened = trio.Event()

    def check_disk_space(self) -> None:
        """Raise DiskFull if a write is waiting for space, since such a write blocks a pause of the VMM."""
        if trio.current_time() - self.full_at < _DISK_FULL_SECONDS:
            raise DiskFull("the node's disk is full, and the sandbox is waiting to write to it")

    def set(self, why: str) -> None:
        self.why = self.why or why
        self._happened.set()

    async def raise_when_set(self) -> None:
        await self._happened.wait()
        raise StorageError(self.why)


def _unmount(folder: Path) -> None:
    # Forcing aborts the connection, which a process that is stuck in the kernel may be keeping open.
    ctypes.CDLL(None).umount2(os.fsencode(folder), _MNT_FORCE)
    with suppress(OSError):
        linux.unmount(folder)
    with suppress(OSError):
        folder.rmdir()


class BlockWorker:
    """A FUSE mount at `folder` and some ublk devices, with the process that serves them.

    If that process dies or stalls, a successor takes over, and I/O and calls wait meanwhile. The worker is
    `stopped`, and its exports fail, only when successors keep failing.
    """

    def __init__(self, folder: Path, spec: WorkerSpec, stalls: Stalls) -> None:
        self.folder, self._spec, self._stalls = folder, spec, stalls
        self.claims = 0
        self.stopped = trio.Event()
        self.faults: dict[str, ExportFault] = {}  # by the key of an export
        self._inheritance = Inheritance()
        self._process = WorkerProcess(self._handle_report)
        self._predecessor_answered = False
        self._process_changed = trio.Event()  # also set when the worker stops
        self._lifetime = trio.CancelScope()
        self._cleaned_up = trio.Event()

    @property
    def has_answered(self) -> bool:
        return self._predecessor_answered or self._process.has_answered

    @property
    def is_retired(self) -> bool:
        return self._lifetime.cancel_called

    def retire(self) -> None:
        self._lifetime.cancel()

    async def call(self, name: str, **arguments: Any) -> Any:
        """Call a method of `Worker`, and again in a successor if need be. Raises StorageError.

        A call that changes an export or a device must not be cancelled, or its effect would go unnoted.
        """
        self._inheritance.note_call(name, arguments)
        for repeats in itertools.count():
            process, process_changed = self._process, self._process_changed
            with suppress(CallInterrupted):
                result = await process.call(name, **arguments)
                # A reply is too late if a successor has meanwhile inherited the state from before the call.
                if process is self._process:
                    self._inheritance.note_result(name, arguments, result)
                    return result
            await process_changed.wait()
            if self.stopped.is_set() or repeats == _MAX_REPEATS.get(name):
                break
            if half_written := arguments.get(_CREATED_FILE.get(name, "")):
                with storage_errors(f"repeat {name}"):
                    await in_thread(half_written.unlink, missing_ok=True)
        raise CallInterrupted

    def forget_export(self, key: str) -> None:
        del self.faults[key]
        self._inheritance.exports.pop(key, None)

    def serves_device(self, device: int) -> bool:
        return not self.stopped.is_set() and device in self._inheritance.devices

    async def forget_device(self, device: int) -> None:
        """Return once neither a takeover nor a clean-up can touch the device, so its number may be reused."""
        if device in self._inheritance.devices:
            with suppress(StorageError):
                await self.call("ping")
            if self.stopped.is_set():
                await self._cleaned_up.wait()
            self._inheritance.devices.pop(device, None)

    def _handle_report(self, report: dict[str, Any]) -> None:
        if fault := self.faults.get(report.get("broken", "")):
            fault.set(report["why"])
        elif fault := self.faults.get(report.get("full", "")):
            fault.full_at = trio.current_time()
        elif fault := self.faults.get(report.get("stalled", "")):
            for stalls in (fault.stalls, self._stalls):
                stalls.add(report["seconds"])
        elif "lost_device" in report:
            self._inheritance.devices.pop(report["lost_device"], None)

    async def run(self) -> None:
        """Run the worker until it is retired or fails, or this task is cancelled. Then remove its mount."""
        why = "the block worker that served this sandbox stopped"
        with ExitStack() as descriptors:
            try:
                with self._lifetime:
                    await self._run_processes(self._mount(descriptors))
            except StorageError as error:
                why += f": {error}"
                log.error("block worker failed", error=str(error))
            except Exception as error:
                log_failure(self.run, error)
            finally:
                # The clean-up fails the I/O that waits on the worker. So stop its sandboxes first, or their
                # commands would see I/O errors and report them as results.
                self._mark_stopped(why)
                descriptors.close()
                await despite_cancellation(self._clean_up())

    def _mount(self, descriptors: ExitStack) -> Sequence[int]:
        """Mount the folder. Returns the connection, and the file in which processes keep its requests."""
        with storage_errors("start a block worker"):
            fuse = descriptors.enter_context(opened(FUSE_DEVICE, os.O_RDWR))
            descriptors.callback(os.close, requests := os.memfd_create("fuse-requests"))
            self.folder.mkdir()
            settings = f"fd={fuse},rootmode=40000,user_id=0,group_id=0,allow_other,default_permissions"
            linux.mount("aenvd", self.folder, "fuse", linux.MS_NOSUID | linux.MS_NODEV, settings)
        return fuse, requests

    async def _run_processes(self, fuse_fds: Sequence[int]) -> None:
        """Run one process after another. A worker that nobody is using needs no successor, and returns."""
        with storage_errors("start a block worker"):
            await self._process.run(self._spec, fuse_fds, self._inheritance)
        successors = 0
        while self.claims:
            if successors == MAX_SUCCESSORS:
                raise StorageError(f"{successors} successors failed in a row")
            # A killed process may still be in the middle of a write, which must not land after a later one.
            with trio.move_on_after(self._spec.config.block.worker_stall_limit_secs) as waiting:
                await self._process.wait_for_exit()
            if waiting.cancelled_caught:
                raise StorageError("its process was killed, but has not exited")
            successors = 0 if await self._run_successor(fuse_fds) else successors + 1

    async def _run_successor(self, fuse_fds: Sequence[int]) -> bool:
        """Run a new process until it ends. Returns whether it worked until then."""
        log.warning("a successor takes over from a block worker", exports=len(self._inheritance.exports))
        self._predecessor_answered = self.has_answered
        try:
            self._process = WorkerProcess(self._handle_report)
            self._process_changed.set()
            self._process_changed = trio.Event()
            await self._process.run(self._spec, fuse_fds, self._inheritance)
        except OSError as error:
            log.error("could not start a block worker's successor", error=str(error))
            await trio.sleep(_RESTART_SECONDS)  # a shortage of descriptors or memory may pass
            return False
        process = self._process
        return process.served_seconds >= _STABLE_SECONDS or (process.has_answered and process.was_killed)

    def _mark_stopped(self, why: str) -> None:
        self.stopped.set()
        self._process_changed.set()
        for fault in self.faults.values():
            fault.set(why)

    async def _clean_up(self) -> None:
        self._process.kill()
        await in_thread(_unmount, self.folder)
        await self._process.wait_for_exit()
        for device in list(self._inheritance.devices):
            await self._stop_device(device)
        self._cleaned_up.set()

    async def _stop_device(self, device: int) -> None:
        """Fail the requests that wait for a successor, since a killed VMM cannot exit until they end."""
        try:
            await in_thread_despite_shortages(lambda: ublk.Driver(self._spec.library).stop(device))
        except OSError as error:
            log.error("could not stop a ublk device", device=device, error=str(error))


class WorkerPool:
    """Spreads exports and calls over block workers, at most `block.disks_per_worker` to a worker.

    One worker is always kept running. The others are stopped when they are idle.
    """

    def __init__(
        self,
        nursery: trio.Nursery,
        folder: Path,
        library: Path,
        config: Config,
        inherited_fds: Sequence[int] = (),
    ) -> None:
        """Every process keeps `inherited_fds` open until it exits, so a lock on one outlasts all its writes.

        The caller must keep them open for as long as `nursery` runs, since successors inherit them too.
        """
        self._nursery, self._folder = nursery, folder
        self._spec = WorkerSpec(library, config, tuple(inherited_fds))
        self._capacity = config.block.disks_per_worker
        self._numbers = itertools.count()
        self.stalls = Stalls()  # of all the workers' exports
        self._workers: list[BlockWorker] = []
        self._failed_to_start_at: float | None = None  # reset when a later worker answers
        self._start_worker()

    def _start_worker(self) -> BlockWorker:
        with storage_errors("start a block worker"):
            worker = BlockWorker(self._folder / f"worker-{next(self._numbers)}", self._spec, self.stalls)
        self._nursery.start_soon(self._run, worker)
        self._workers.append(worker)
        return worker

    async def _run(self, worker: BlockWorker) -> None:
        await worker.run()
        if not worker.has_answered and not worker.is_retired:
            self._failed_to_start_at = trio.current_time()

    def _forget_stopped(self) -> None:
        self._workers = [worker for worker in self._workers if not worker.stopped.is_set()]

    def check_health(self) -> None:
        """Raise Unavailable while workers fail to start.

        This also tries to start a worker if none is running. Otherwise only a new sandbox would start one,
        and an unhealthy node may get no sandboxes.
        """
        self._forget_stopped()
        if any(worker.has_answered for worker in self._workers):
            self._failed_to_start_at = None
        failed_at = self._failed_to_start_at
        if not self._workers and (failed_at is None or trio.current_time() > failed_at + _RESTART_SECONDS):
            try:
                self._start_worker()
            except StorageError as error:
                raise Unavailable(str(error)) from None
        if failed_at is not None:
            raise Unavailable("the node cannot start a block worker; its log says why")

    @asynccontextmanager
    async def claim(self) -> AsyncIterator[BlockWorker]:
        self._forget_stopped()
        worker = next((worker for worker in self._workers if worker.claims < self._capacity), None)
        worker = worker or self._start_worker()
        worker.claims += 1
        if self._free_capacity() < self._capacity // 4:
            with suppress(StorageError):  # the next claim tries again
                self._start_worker()  # start early, since a worker takes longer to start than a sandbox
        try:
            yield worker
        finally:
            worker.claims -= 1
            for idle in [other for other in self._workers[1:] if not other.claims]:
                if self._free_capacity() - self._capacity >= self._capacity // 2:
                    self._workers.remove(idle)
                    idle.retire()

    def _free_capacity(self) -> int:
        return sum(self._capacity - worker.claims for worker in self._workers)

    async def call(self, name: str, **arguments: object) -> Any:
        """Make a call in any worker. The call must leave no stack or device open there.

        Cancellation waits for the call to end, since the worker may be writing a file.
        """
        async with self.claim() as worker:
            return await despite_cancellation(worker.call(name, **arguments))
