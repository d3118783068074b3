"""A block worker's calls, which each run in a thread of their own."""

import os
import threading
from contextlib import contextmanager

import pytest

from aenvd.config.schema import Config
from aenvd.errors import StorageError
from aenvd.snap.block import stack
from aenvd.snap.block.worker import Worker
from aenvd.snap.format.layer import writing_layer
from tests.support.leaks import open_files
from tests.unit.snap.test_stack import engine


def open_in(folder):
    return [path for path in open_files(os.getpid()) if path.startswith(f"{folder}/")]


def test_a_disk_that_is_closed_in_mid_seal_leaves_no_file_open(tmp_path, monkeypatch):
    with writing_layer(tmp_path / "lowest", 1 << 20):
        pass
    worker = Worker(Config(home_path=str(tmp_path)), engine(), print)
    lowest = {"blob": {"name": "lowest", "size": 0}, "path": str(tmp_path / "lowest")}
    worker.open("disk", [lowest], 0, str(tmp_path / "top-0"), 0, None)
    worker._open["disk"].stack.write(0, b"x" * 512)
    assert open_in(tmp_path)
    closing, new_writable = threading.Thread(target=worker.close, args=["disk"]), stack.new_writable

    @contextmanager
    def overtaken(*arguments):
        with new_writable(*arguments) as file:
            yield file
        closing.start()
        closing.join(0.2)

    monkeypatch.setattr(stack, "new_writable", overtaken)
    assert worker.seal("disk", str(tmp_path / "top-1"))
    closing.join()
    assert open_in(tmp_path) == []
    with pytest.raises(StorageError, match="its disk is closed"):
        worker.seal("disk", str(tmp_path / "top-2"))
