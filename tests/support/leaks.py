"""Counts, from outside, everything that a daemon holds."""

import os
import re
import subprocess
from collections import Counter
from contextlib import suppress
from pathlib import Path

_GONE = (FileNotFoundError, ProcessLookupError)
_CLOSE_WAIT = "08"


def children(pid):
    found = []
    with suppress(*_GONE):
        for task in Path(f"/proc/{pid}/task").iterdir():
            with suppress(*_GONE):
                found += map(int, (task / "children").read_text().split())
    return found


def descendants(pid):
    return [each for child in children(pid) for each in (child, *descendants(child))]


def _arguments(pid):
    with suppress(*_GONE):
        return Path(f"/proc/{pid}/cmdline").read_bytes().split(b"\0")
    return []


def is_daemon(pid):
    return b"daemon" in _arguments(pid)


def is_runner(pid):
    return b"aenvd.runner" in _arguments(pid)


def is_alive(pid):
    with suppress(*_GONE):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    return False


def is_worker(pid):
    names = (b"aenvd.snap.block.worker", b"aenvd.snap.worker")  # the second is the first release's
    return any(name in _arguments(pid) for name in names)


def is_vmm(pid):
    with suppress(*_GONE):
        return Path(f"/proc/{pid}/comm").read_text().startswith(("qemu", "firecracker"))
    return False


def memory_bytes(pid, field):
    """A figure from the process's status, such as RssAnon."""
    return int(re.search(rf"{field}:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) << 10


def open_files(pid):
    with suppress(*_GONE):
        for link in Path(f"/proc/{pid}/fd").iterdir():
            with suppress(*_GONE):
                yield os.readlink(link)


def target(link):
    with suppress(*_GONE):
        return os.readlink(link)
    return ""


def links_in(namespace):
    listing = subprocess.run(
        ["nsenter", f"--net={namespace}", "ip", "-brief", "link"], capture_output=True, text=True
    )
    return [line.split()[0] for line in listing.stdout.splitlines()]


def _unnumbered(name):
    return re.sub(r"(?<=daemon-|runner-)[0-9a-f]{8}|\d+", "N", name)


def cgroups(daemon):
    """The cgroups of the daemon's sandboxes, in every hierarchy."""
    held = (name for pid in daemon.host_pids() for name in open_files(pid))
    numbers = [name.rpartition("/")[2] for name in held if "/aenvd-nodes/" in name]
    rows = [line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines()]
    own = {Path("/sys/fs/cgroup", kind, each.lstrip("/")) for _, kind, path in rows for each in (path, "")}
    found = (path for folder in own for number in numbers for path in folder.glob(f"aenvd-{number}/*/"))
    return [path for path in found if path.is_dir()]


def _role(pid):
    roles = {"daemon": is_daemon, "runner": is_runner, "worker": is_worker}
    return next((name for name, has_role in roles.items() if has_role(pid)), pid)


def _held(daemon):
    pid = daemon.process.pid
    yield from (f"process {_role(each)}" for each in descendants(pid))
    # Clients' idle connections are not leaks, so leave them out. Sockets to guests are in other network
    # namespaces, so they are not in this table and are still counted.
    own_ports = {f"{port:04X}" for port in daemon.ports}
    rows = (line.split() for line in Path(f"/proc/{pid}/net/tcp").read_text().splitlines())
    clients = {f"socket:[{row[9]}]" for row in rows if row[3] != _CLOSE_WAIT or row[1][-4:] not in own_ports}
    for each in (pid, *descendants(pid)):
        yield from (f"descriptor {_unnumbered(name)}" for name in open_files(each) if name not in clients)
    for each in daemon.host_pids():
        with suppress(OSError):  # a process that has just exited answers EINVAL
            mounts = Path(f"/proc/{each}/mountinfo").read_text().splitlines()
            yield from (f"mount {_unnumbered(line.split()[4])}" for line in mounts if "aenv" in line)
            yield from (f"file {_unnumbered(name)}" for name in os.listdir(f"/proc/{each}/root/run/aenv"))
    for pattern in ("processes/*", "processes/*/staging/*"):
        with suppress(*_GONE):
            yield from (f"file {_unnumbered(path.name)}" for path in daemon.home.glob(pattern))
    yield from (f"layer {path.name}" for path in daemon.layers.iterdir())
    node = (daemon.home / "node-id").read_text()
    yield from (f"pin {path.name}" for path in daemon.repository.glob(f"pins/{node}/*"))
    yield from (f"draft {path.name}" for path in daemon.repository.glob(".drafts/*"))
    yield from (f"cgroup {path.name}" for path in cgroups(daemon))
    # Lists the whole host's devices, so no other test may use ublk at the same time.
    if daemon.settings["block.device"] == "ublk":
        yield from (f"device {path.name}" for path in Path("/sys/class/ublk-char").glob("*"))


def inventory(daemon):
    return Counter(_held(daemon))
