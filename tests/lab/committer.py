"""Runs in the lab. It commits snapshots until the power goes, and checks them on the next boot."""

import itertools
import subprocess
import threading
from pathlib import Path

from tests.support import prepare
from tests.support.daemon import AENVD, Daemon, eventually
from tests.support.faults import marks

prepare.isolate()
home = Path("/scratch/home")
is_first_boot = not home.exists()
daemon = Daemon(home).start()


def announce_the_next_upload():
    before = len(list(daemon.repository.glob("blobs/*/[!.]*")))
    eventually(lambda: len(list(daemon.repository.glob("blobs/*/[!.]*"))) > before)
    print("in the middle of a commit", flush=True)


if is_first_boot:
    print("running", id := marks.create(daemon), flush=True)
    for number in itertools.count():
        marks.set_mark(daemon, id, name := f"snapshot{number}")
        if number == 2:
            threading.Thread(target=announce_the_next_upload).start()
        marks.ask(daemon, id, "snapshots", name=name)
        print("acknowledged", name, flush=True)

for snapshot in daemon.api.get("/snapshots").json():
    name = snapshot["snapshotID"].partition(":")[0]
    assert marks.mark_of(daemon, name) == marks.mark_for(name)
    print("whole", name, flush=True)
subprocess.run([*AENVD, "verify"], env=daemon.environment, check=True)

[id] = (each["sandboxID"] for each in daemon.api.get("/v2/sandboxes").json())
assert daemon.api.get(f"/sandboxes/{id}").json()["lastStop"]["cause"] == "power_loss"
flushed = daemon.api.get(f"/sandboxes/{id}/checkpoints").json()[-1]
marks.ask(daemon, id, "rollback", checkpointID=flushed["checkpointID"])
# Which point was flushed last depends on the moment of the cut. Memory and disk must be from the same one.
possible = [marks.Mark(None, None), *(marks.mark_for(f"snapshot{number}") for number in range(3))]
assert marks.read_mark(daemon, id) in possible
print("rolled back", id)
daemon.remove_everything()
daemon.assert_nothing_leaked()
daemon.stop()
