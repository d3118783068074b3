"""A block worker: the process that serves disks and memory views, apart from the daemon's interpreter.

It takes calls as lines of JSON on a socket, and exits when that closes.
"""

import json
import os
import signal
import socket
import sys
import threading
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import Any

from aenvd.errors import DiskFull, StorageError
from aenvd.files import storage_errors
from aenvd.log import configure_logs, log
from aenvd.snap import ublk
from aenvd.snap.fuse import FuseServer
from aenvd.snap.layer import File, LocalFile, merge_layers, unpack_layers
from aenvd.snap.stack import Stack


class Worker:
    """Each public method is a call that the daemon can make."""

    def __init__(self, fuse_fd: int) -> None:
        self._fuse = FuseServer(fuse_fd)
        self._stacks: dict[str, Stack] = {}
        self._undo: dict[str, ExitStack] = {}
        self._devices: set[int] = set()

    def _open_files(self, paths: list[str], undo: ExitStack) -> list[File]:
        return [undo.enter_context(closing(LocalFile(Path(path)))) for path in paths]

    def ping(self) -> None:
        pass

    def open(
        self, key: str, layers: list[str], writable: str | None, owner: int, device: int | None
    ) -> int | None:
        """Export a stack through ublk `device`, or else as the FUSE file whose number is returned."""
        with ExitStack() as undo:
            stack = Stack(self._open_files(layers, undo), Path(writable) if writable else None)
            undo.pop_all()
            undo.callback(stack.close)
            if device is None:
                node = self._fuse.add(stack, owner)
                undo.callback(self._fuse.remove, node)
            else:
                node = None
                undo.callback(ublk.UblkServer(device, stack).stop)
                self._devices.add(device)
                undo.callback(self._devices.discard, device)
            self._stacks[key], self._undo[key] = stack, undo.pop_all()
        return node

    def close(self, key: str) -> None:
        del self._stacks[key]
        self._undo.pop(key).close()

    def seal(self, key: str, next_writable: str) -> bool:
        return self._stacks[key].seal(Path(next_writable))

    def replace(self, key: str, start: int, end: int, merged: str) -> None:
        with ExitStack() as undo:
            self._stacks[key].replace(start, end, *self._open_files([merged], undo))
            undo.pop_all()

    def merge(self, layers: list[str], target: str) -> None:
        with ExitStack() as undo:
            merge_layers(self._open_files(layers, undo), Path(target))

    def unpack(self, layers: list[str], target: str) -> None:
        with ExitStack() as undo:
            unpack_layers(self._open_files(layers, undo), Path(target))

    def _abandon(self) -> None:
        """If the daemon was killed, nobody else will delete its ublk devices until it is back."""
        devices = list(self._devices)
        for key in list(self._undo):
            with suppress(OSError, KeyError):
                self.close(key)
        for device in devices:
            with suppress(OSError):
                ublk.delete_device(device)


def _answer(worker: Worker, request: dict[str, Any], control: socket.socket, sending: threading.Lock) -> None:
    reply: dict[str, Any] = {"id": request["id"]}
    try:
        with storage_errors(f"{request['call']} a stack of layers"):
            reply["result"] = getattr(worker, request["call"])(**request["arguments"])
    except Exception as error:
        if not isinstance(error, StorageError):
            log.exception("block worker call failed", call=request["call"])
        reply |= {"error": str(error), "disk_full": isinstance(error, DiskFull)}
    with sending, suppress(OSError):
        control.sendall(json.dumps(reply).encode() + b"\n")


def main() -> None:
    # A signal meant for the whole service must not take the disks away while sandboxes are being paused.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    options = json.loads(sys.argv[1])
    configure_logs(options["log_format"], options["log_level"])
    control, sending = socket.socket(fileno=options["control"]), threading.Lock()
    worker = Worker(options["fuse"])
    with suppress(OSError):
        for line in control.makefile("rb"):
            threading.Thread(
                target=_answer, args=(worker, json.loads(line), control, sending), daemon=True
            ).start()
    worker._abandon()
    os._exit(0)


if __name__ == "__main__":
    main()
