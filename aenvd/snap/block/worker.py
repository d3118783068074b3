"""A block worker: a process that serves disks and views, so that they do not compete for the daemon's GIL.

The daemon sends calls as lines of JSON on a socket. The worker exits when that socket closes. Its standard
input is an `Inheritance`: what a predecessor was serving, which the worker takes over before any call.
"""

import base64
import itertools
import json
import os
import signal
import socket
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from aenvd._util import serialization
from aenvd._util.files import storage_errors
from aenvd._util.heap import keep_heap_small
from aenvd.config.schema import Config
from aenvd.errors import AenvError, DiskFull, StorageError, is_shortage
from aenvd.log import configure_logs, log
from aenvd.snap.block.engine import Engine
from aenvd.snap.block.inheritance import FUSE_ROOT_NODE, ExportState, Inheritance
from aenvd.snap.block.stack import Stack, evict_covered, list_extents, list_gaps
from aenvd.snap.format.layer import BlobFile, merge_layers, unpack_layers
from aenvd.snap.format.manifest import Blob
from aenvd.snap.format.writable import is_sealed, remove_writable
from aenvd.snap.remote.read_context import ReadContext
from aenvd.snap.remote.sources import DEFAULT_READ_TIMEOUT, Location, Sources
from aenvd.snap.repo.blobs import CHUNK_SIZE

Send = Callable[[dict[str, Any]], None]

# Calls that run in the main thread when no new thread can be started. They are quick, and refusing them would
# leak a stack or make the daemon restart the worker.
_NEVER_REFUSED = ("ping", "close", "abandon_reads", "stop_deferring")
_TAKEOVER_THREADS = 32


class _OpenStack(NamedTuple):
    stack: Stack
    context: ReadContext
    undo: ExitStack
    changing: threading.Lock


class Worker:
    """Each public method is a call that the daemon can make. `layers` are `Location`s, as JSON values."""

    def __init__(self, config: Config, engine: Engine, send: Send) -> None:
        self._engine, self._sources, self._send = engine, Sources(config), send
        self._stall_limit = config.image.cache.remote_blocks.stall_limit_secs
        self._open: dict[str, _OpenStack] = {}
        self._nodes = itertools.count(FUSE_ROOT_NODE + 1)

    def _open_files(self, layers: list[Any], undo: ExitStack) -> list[BlobFile]:
        locations = serialization.from_plain(list[Location], layers)
        return self._sources.open_layers(locations, ReadContext(DEFAULT_READ_TIMEOUT), undo)

    def _wait_for_disk_space(self, key: str, context: ReadContext) -> bool:
        self._send({"full": key})
        return context.wait_for_disk_space()

    def _find(self, key: str) -> _OpenStack:
        if not (found := self._open.get(key)):
            raise StorageError("the sandbox stopped meanwhile, and its disk is closed")
        return found

    @contextmanager
    def _changing(self, key: str) -> Iterator[Stack]:
        """Lock a stack for a change. A dead VMM's disks are closed at once, even in the middle of a seal."""
        with self._find(key).changing:
            yield self._find(key).stack

    def _open_stack(self, key: str, export: ExportState, *, reopen: bool) -> _OpenStack:
        """Open a stack, and export it if it is a FUSE file. The caller must put the result in `_open`."""
        context = ReadContext(DEFAULT_READ_TIMEOUT)
        with ExitStack() as undo:
            files = self._sources.open_layers(export.layers, context, undo)
            stack = Stack(self._engine, files, export.writable, export.size, reopen=reopen)
            undo.pop_all()
            undo.callback(stack.close)
            self._engine.on_disk_full[stack.pointer] = partial(self._wait_for_disk_space, key, context)
            undo.callback(self._engine.on_disk_full.pop, stack.pointer)
            if export.node is not None:
                self._engine.c.fuse_add(stack.pointer, export.owner, export.node)
                undo.callback(self._engine.c.fuse_remove, export.node)
            elif not reopen:
                self._engine.c.ublk_attach(export.device, stack.pointer)
            context.serve_guest(
                self._stall_limit,
                lambda why: self._send({"broken": key, "why": why}),
                lambda seconds: self._send({"stalled": key, "seconds": seconds}),
            )
            return _OpenStack(stack, context, undo.pop_all(), threading.Lock())

    def _report_lost(self, key: str, error: Exception) -> None:
        why = f"the block worker that served this sandbox stopped, and its successor failed: {error}"
        self._send({"broken": key, "why": why})

    def _reopen(self, key: str, export: ExportState) -> None:
        try:
            with storage_errors("open a stack of layers again"):
                if export.writable and export.next_writable:  # the predecessor was asked to seal
                    if is_sealed(export.writable):
                        export.note_sealed()
                    else:
                        remove_writable(export.next_writable)
                self._open[key] = self._open_stack(key, export, reopen=True)
        except AenvError as error:
            self._report_lost(key, error)
            return
        if export.mark:
            self.defer_reads(key, export.mark)
            self._open[key].context.has_deferred = True  # only the predecessor knew, so assume that it did
        if export.is_abandoned:
            self.abandon_reads(key)

    def _recover_device(self, device: int, size: int, key: str | None) -> None:
        """Serve a predecessor's ublk device, with the stack `key` if it had one. Failing that, stop it."""
        try:
            stack = None if key is None else self._find(key).stack.pointer
            self._engine.c.ublk_recover(device, size, stack)
        except (OSError, StorageError) as error:
            log.error("could not take over a ublk device", device=device, error=str(error))
            self._send({"lost_device": device})
            if key is not None:
                self._report_lost(key, error)
            with suppress(OSError):
                # If the daemon has died too, the device may have been deleted and its number reused.
                if self._engine.c.ublk_awaits_server(device):
                    self._engine.c.ublk_stop(device)

    def _take_over(self, inheritance: Inheritance, fuse_fd: int, requests_fd: int) -> None:
        """Start to serve the FUSE connection, and all that a predecessor served."""
        exports, devices = inheritance.exports, inheritance.devices
        self._nodes = itertools.count(inheritance.last_node + 1)
        keys = {export.device: key for key, export in exports.items()}
        with ThreadPoolExecutor(_TAKEOVER_THREADS) as threads:
            list(threads.map(self._reopen, exports, exports.values()))
            self._engine.c.fuse_start(fuse_fd, requests_fd)
            list(threads.map(self._recover_device, devices, devices.values(), map(keys.get, devices)))

    def ping(self) -> None:
        pass

    def start_device(self, device: int, size: int) -> None:
        """Start to serve a ublk device. It reads as zeros until `open` gives it a stack."""
        self._engine.c.ublk_start(device, size)

    def open(
        self, key: str, layers: list[Any], size: int, writable: str | None, owner: int, device: int | None
    ) -> int | None:
        """Export a stack through ublk `device`, or else as the FUSE file whose number is returned."""
        locations = serialization.from_plain(list[Location], layers)
        node = next(self._nodes) if device is None else None
        export = ExportState(locations, size, Path(writable) if writable else None, owner, device, node)
        self._open[key] = self._open_stack(key, export, reopen=False)
        return node

    def abandon_reads(self, key: str) -> None:
        self._find(key).context.abandon()

    def defer_reads(self, key: str, mark: str) -> None:
        self._engine.c.stack_set_mark(self._find(key).stack.pointer, bytes.fromhex(mark))
        self._find(key).context.defers = True

    def stop_deferring(self, key: str) -> bool:
        """Undo `defer_reads`. Returns whether any read was deferred."""
        context = self._find(key).context
        deferred, context.defers, context.has_deferred = context.has_deferred, False, False
        return deferred

    def close(self, key: str) -> None:
        self.abandon_reads(key)
        with self._changing(key):
            self._open.pop(key).undo.close()

    def touched(self, key: str) -> dict[str, list[int]]:
        return {
            name: sorted(chunks.copy()) for name, chunks in self._find(key).context.touched.copy().items()
        }

    def prefetch(self, wanted: list[tuple[Any, list[int]]]) -> None:
        """Start to fetch chunks, up to half the cache's size. Any more would evict the earliest chunks."""
        budget = self._sources.cache.limit // 2 // CHUNK_SIZE
        for blob, chunks in wanted:
            self._sources.remote(serialization.from_plain(Blob, blob), ReadContext(0)).prefetch(
                chunks[:budget]
            )
            budget = max(budget - len(chunks), 0)

    def seal(self, key: str, next_writable: str) -> bool:
        with self._changing(key) as stack:
            # If the next layer has been started, a predecessor did this seal and died before it replied.
            return stack.writable_name == Path(next_writable).name or stack.seal(Path(next_writable))

    def replace(self, key: str, start: int, end: int, merged: Any) -> None:
        with self._changing(key) as stack, ExitStack() as undo:
            stack.replace(start, end, *self._open_files([merged], undo))
            undo.pop_all()

    def merge(self, layers: list[Any], target: str) -> None:
        with ExitStack() as undo:
            merge_layers(self._open_files(layers, undo), Path(target))

    def unpack(self, layers: list[Any], target: str) -> None:
        with ExitStack() as undo:
            unpack_layers(self._open_files(layers, undo), Path(target))

    def peek(self, layers: list[Any], offset: int, length: int) -> tuple[int, str]:
        """The size of the stack's device, and a few of its bytes in hex."""
        with ExitStack() as undo:
            stack = Stack(self._engine, self._open_files(layers, undo))
            undo.pop_all()
        with closing(stack):
            return stack.size, stack.read(offset, length).hex()

    def extents(self, layers: list[Any], most: int) -> str | None:
        with ExitStack() as undo:
            table = list_extents(self._engine, self._open_files(layers, undo), most)
        return None if table is None else base64.b64encode(table).decode()

    def gaps(self, layers: list[Any]) -> str:
        with ExitStack() as undo:
            return base64.b64encode(list_gaps(self._engine, self._open_files(layers, undo))).decode()

    def evict_covered(self, layers: list[Any], names: list[str]) -> None:
        with ExitStack() as undo:
            evict_covered(self._engine, self._open_files(layers, undo), names)

    def _shut_down(self) -> None:
        """Close every stack and delete the ublk devices, since a killed daemon cannot do so."""
        for key in list(self._open):
            with suppress(OSError, StorageError):
                self.close(key)
        self._engine.c.ublk_delete_served()


def _handle(worker: Worker, request: dict[str, Any], send: Send) -> None:
    try:
        with storage_errors(f"{request['call']} a stack of layers"):
            result = getattr(worker, request["call"])(**request["arguments"])
        send({"id": request["id"], "result": result})
    except Exception as error:
        if not isinstance(error, AenvError) and not is_shortage(error):
            log.exception("block worker call failed", call=request["call"])
        why = str(error) or type(error).__name__
        send({"id": request["id"], "error": why, "disk_full": isinstance(error, DiskFull)})


def _handle_in_thread(worker: Worker, request: dict[str, Any], send: Send) -> None:
    try:
        threading.Thread(target=_handle, args=(worker, request, send), daemon=True).start()
    except RuntimeError as error:
        if request["call"] in _NEVER_REFUSED:
            _handle(worker, request, send)
        else:
            send({"id": request["id"], "error": f"a block worker ran short of a resource: {error}"})


def main() -> None:
    # Ignore the signals that stop the whole service. The daemon still needs the disks while it pauses its
    # sandboxes at shutdown.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    keep_heap_small()
    fuse_fd, requests_fd, control_fd = map(int, sys.argv[2:])
    # The configuration comes in the environment, because any user can read a process's arguments.
    config = serialization.from_plain(Config, json.loads(os.environ.pop("AENVD_WORKER_CONFIG")))
    configure_logs(config.log.format, config.log.level)
    control, sending = socket.socket(fileno=control_fd), threading.Lock()

    def send(message: dict[str, Any]) -> None:
        with sending, suppress(OSError):
            control.sendall(json.dumps(message).encode() + b"\n")

    worker = Worker(config, Engine(Path(sys.argv[1])), send)
    worker._take_over(serialization.from_plain(Inheritance, json.load(sys.stdin)), fuse_fd, requests_fd)
    with suppress(OSError):
        for line in control.makefile("rb"):
            _handle_in_thread(worker, json.loads(line), send)
    worker._shut_down()
    os._exit(0)


if __name__ == "__main__":
    main()
