"""Flips a bit in each kind of stored file. `aenvd verify` and failed requests must name the damaged file."""

import json
import os
import sqlite3
import subprocess
from contextlib import closing, contextmanager

import pytest

from aenvd.snap.repo.blobs import blob_key
from aenvd.snap.repo.layout import CHUNKS
from tests.support.daemon import AENVD, SMALL_GUESTS, eventually
from tests.support.faults import marks

MIB = 1 << 20


@contextmanager
def _flipped(path, at=None):
    """Flip one bit of the file during the block. The change is made in place, like a disk's fault."""

    def flip():
        with path.open("r+b") as file:
            position = path.stat().st_size // 2 if at is None else at
            os.pwrite(file.fileno(), bytes([os.pread(file.fileno(), 1, position)[0] ^ 1]), position)

    flip()
    try:
        yield
    finally:
        if path.exists():
            flip()


def _verify(daemon):
    result = subprocess.run([*AENVD, "verify"], env=daemon.environment, capture_output=True, text=True)
    assert result.returncode == (not result.stdout.startswith("ok: ")), result
    return result.stdout


def _record(daemon, id):
    with closing(sqlite3.connect(daemon.records)) as database:
        return database.execute("SELECT record FROM sandboxes WHERE id = ?", (id,)).fetchone()[0]


def _files_of(snapshot):
    return [
        snapshot["disks"][0]["layers"][-1],
        snapshot["memory"]["layers"][-1],
        snapshot["memory"]["device_state"],
    ]


def test_in_the_repository(daemon):
    mark = marks.set_mark(daemon, id := marks.create(daemon))
    name = marks.ask(daemon, id, "snapshots")["snapshotID"].partition(":")[0]
    marks.kill(daemon, id)
    record = daemon.repository / "templates" / name[:2] / name
    [build] = json.loads(record.read_text())["builds"].values()
    blobs = [daemon.repository / blob_key(each["name"]) for each in _files_of(build)]
    still_valid_json = record.read_bytes().index(b'"memory_mib":256') + len('"memory_mib":25')

    for path, at in [*((each, None) for each in blobs), (record, still_valid_json)]:
        with _flipped(path, at):
            refusal = daemon.api.post("/sandboxes", json={"templateID": name})
            assert refusal.status_code == 500
            assert f"{path.name} is corrupt" in refusal.json()["message"]
    hashes = daemon.repository / blob_key(_files_of(build)[0]["name"], CHUNKS)
    with _flipped(blobs[1]), _flipped(hashes):
        report = _verify(daemon)
    assert f"{blobs[1].name} is corrupt in the repository; it is used by template {name}" in report
    assert f"hashes of layer sha256:{hashes.name} are corrupt" in report
    assert "2 faults" in report
    with _flipped(daemon.repository / "derived/collector-version", 0):
        assert "derived/collector-version is corrupt" in _verify(daemon)
    assert marks.mark_of(daemon, name) == mark
    daemon.take_errors()


@pytest.mark.slow
def test_on_the_node(new_daemon):
    daemon = new_daemon(SMALL_GUESTS)
    ids = {marks.create(daemon): None for _ in range(3)}
    for id in ids:
        ids[id] = marks.set_mark(daemon, id)
    in_layers, in_record, untouched = ids
    daemon.stop()
    paths = [
        daemon.layers / each["name"] for each in _files_of(json.loads(_record(daemon, in_layers))["snapshot"])
    ]
    stored = _record(daemon, in_record)
    with closing(sqlite3.connect(daemon.records)) as database, database:
        spoiled = stored.replace(b'"memory_mib":256', b'"memory_mib":257')
        database.execute("UPDATE sandboxes SET record = ? WHERE id = ?", (spoiled, in_record))
    with _flipped(paths[0]):
        report = _verify(daemon)
    assert f"the record of sandbox {in_record} is corrupt" in report
    assert f"{paths[0]}; it is used by sandbox {in_layers}" in report
    assert "no checksum" not in report
    [attribute] = os.listxattr(paths[1])
    checksum = os.getxattr(paths[1], attribute)
    os.removexattr(paths[1], attribute)  # as a copy without --xattrs does
    assert "1 of the layers have no checksum" in _verify(daemon)
    os.setxattr(paths[1], attribute, checksum)

    daemon.start()
    assert daemon.api.get(f"/sandboxes/{in_record}/stops").json()[0]["cause"] == "storage"
    for path in paths:
        with _flipped(path):
            refusal = daemon.api.post(f"/sandboxes/{in_layers}/connect")
            assert f"{path.name} is corrupt" in refusal.json()["message"]
    for id in (in_layers, untouched):
        marks.resume(daemon, id)
        assert marks.read_mark(daemon, id) == ids[id]
    daemon.take_errors()


def test_in_a_layer_too_large_to_wait_for(daemon):
    marks.run(daemon, id := marks.create(daemon), "dd if=/dev/zero of=/large bs=8M count=9 oflag=direct")
    name = marks.ask(daemon, id, "snapshots", name="large")["snapshotID"]
    marks.kill(daemon, id)
    [layer] = (
        each for each in daemon.repository.glob("blobs/*/*") if 72 * MIB < each.stat().st_size < 76 * MIB
    )
    with _flipped(layer):
        made = daemon.api.post("/sandboxes", json={"templateID": name})
        if made.is_success:
            [stop] = eventually(lambda: daemon.api.get(f"/sandboxes/{made.json()['sandboxID']}/stops").json())
            assert (stop["cause"], f"{layer.name} is corrupt" in stop["detail"]) == ("storage", True)
        assert f"{layer.name} is corrupt" in daemon.api.post("/sandboxes", json={"templateID": name}).text
    daemon.take_errors()
