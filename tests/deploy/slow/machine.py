"""A throwaway Debian under a real systemd. It shares the tests' network namespace, which has no route out."""

import json
import os
import secrets
import shutil
import subprocess
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil

from aenvd._util import linux
from tests.deploy.project import copy_checkout, run
from tests.deploy.slow import outside
from tests.deploy.slow.provisions import WITH_SYSTEMD
from tests.support.daemon import eventually

CHECKOUT = "/root/checkout"
PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin"

_CGROUPS = Path("/sys/fs/cgroup")
# In the host's network, /proc/sys/net holds the host's settings, which deploy/tune-host would raise.
_WITH_READ_ONLY_NETWORK_SETTINGS = [
    *("unshare", "--mount", "sh", "-ec"),
    *('mount -o remount,bind,ro /proc/sys/net; exec "$@"', "-"),
]


def unpack_debian(provision, root):
    """With the host's way to the package mirrors."""
    root.mkdir()
    run("tar", "--extract", "--file", provision / "root.tar.zst", "--directory", root)
    for name in ("/etc/resolv.conf", outside.CERTIFICATES):
        (copy := root / name.lstrip("/")).parent.mkdir(parents=True, exist_ok=True)
        copy.unlink(missing_ok=True)
        shutil.copy(name, copy)
    # Or installing ca-certificates would drop the host's own.
    with suppress(FileNotFoundError):
        added = "usr/local/share/ca-certificates"
        shutil.copytree(Path("/", added), root / added, dirs_exist_ok=True)
    settings = run("apt-config", "dump", "Acquire").stdout.splitlines(keepends=True)
    wanted = (line for line in settings if "::proxy" in line.lower() or "::Check-" in line)
    (root / "etc/apt/apt.conf.d/99host").write_text("".join(wanted))


class Machine:
    def __init__(self, root, pid):
        self.root, self.pid = root, pid

    def path(self, inner):
        return self.root / inner.lstrip("/")

    def run(self, *command, online=False, env=None, **options):
        """With `online`, this command has the host's network. What systemd starts never has."""
        enter = ["nsenter", f"--target={self.pid}", "--mount", "--pid", "--uts", "--ipc", "--cgroup"]
        enter += [f"--wdns={CHECKOUT}"]
        settings = {"PATH": PATH, "HOME": "/root", "LANG": "C.UTF-8", **(env or {})}
        if online:
            enter = [*outside.online(*enter), *_WITH_READ_ONLY_NETWORK_SETTINGS]
            settings = outside.PROXIES | outside.MIRRORS | settings
        return run(*enter, *command, env=settings, **options)

    def output(self, *command, **options):
        return self.run(*command, **options).stdout.strip()

    def processes(self, word):
        """The processes that have this word in their command line, those in containers included."""
        found = set()
        for process in psutil.Process(self.pid).children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                if word in process.cmdline():
                    found.add(process)
        return found


@contextmanager
def kernel_left_alone(*settings):
    """Check that the block changes none of these sysctls, nor those that aenvd tunes. All are host-wide."""
    names = (*settings, "vm/max_map_count", "net/netfilter/nf_conntrack_max")
    files = [file for name in names if (file := Path("/proc/sys", name)).exists()]
    before = {file: file.read_text() for file in files}
    yield
    assert {file: file.read_text() for file in files} == before


@contextmanager
def own_network():
    """Put this thread in another network namespace with no route out.

    Do not use E2B's SDK in the block. Its threads stay for good in the namespace in which they start.
    """
    with open("/proc/thread-self/ns/net") as previous:
        linux.unshare(linux.CLONE_NEWNET)
        try:
            run("ip", "link", "set", "lo", "up")
            yield
        finally:
            linux.setns(previous.fileno(), linux.CLONE_NEWNET)


@contextmanager
def network_restored():
    """After the block, remove what a container runtime has added to the tests' network namespace."""
    assert not os.path.samefile("/proc/thread-self/ns/net", outside.NETWORK)
    before = _links()
    try:
        yield
    finally:
        run("nft", "flush", "ruleset")
        run("ip", "address", "flush", "dev", "lo", "scope", "global")
        for link in _links() - before:
            run("ip", "link", "delete", link, check=False)  # a veth may have gone with its peer


def _links():
    return {link["ifname"] for link in json.loads(run("ip", "-json", "link").stdout)}


def _own_cgroups():
    """On v2 the root, since only a group with no processes can hand its controllers down."""
    if (_CGROUPS / "cgroup.controllers").exists():
        return [_CGROUPS]
    rows = (line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines())
    places = (_CGROUPS / (name.removeprefix("name=") or "unified") / path[1:] for _, name, path in rows)
    return [place for place in places if place.exists()]


@contextmanager
def _cgroup(parent, name):
    (group := parent / name).mkdir()
    try:
        for setting in ("cpuset.cpus", "cpuset.mems") if parent.parts[4:5] == ("cpuset",) else ():
            (group / setting).write_text((parent / setting).read_text())
        yield group
    finally:
        for folder, _, _ in os.walk(group, topdown=False):
            os.rmdir(folder)


@contextmanager
def booted(root):
    with ExitStack() as undo:
        undo.callback(shutil.rmtree, root)
        unpack_debian(WITH_SYSTEMD, root)
        copy_checkout(root / CHECKOUT.lstrip("/"))
        # Nothing starts by itself but the journal and the bus: the rest of a boot is for real hardware.
        for units in ("usr/lib/systemd/system", "etc/systemd/system"):
            for wanted in (root / units).glob("*.target.wants/*"):
                if not wanted.name.startswith(("systemd-journald", "dbus")):
                    wanted.unlink()
        name = f"aenvd-machine-{secrets.token_hex(4)}"
        groups = [undo.enter_context(_cgroup(parent, name)) for parent in _own_cgroups()]
        join = "".join(f"echo $$ > {group}/cgroup.procs && " for group in groups) + 'exec "$@"'
        namespaces = ["unshare", "--mount", "--pid", "--uts", "--ipc", "--cgroup", "--kill-child"]
        command = ["sh", "-c", join, "-", *namespaces, Path(__file__).with_name("boot"), root]
        process = undo.enter_context(subprocess.Popen(command, stdin=subprocess.DEVNULL))

        def find_init():
            assert process.poll() is None, "the machine did not boot"
            return [child for child in psutil.Process(process.pid).children() if child.name() == "systemd"]

        undo.callback(lambda: process.poll() is None and process.kill())
        [init] = eventually(find_init)
        undo.callback(process.wait)
        undo.callback(init.kill)  # and with it, everything in its namespace
        machine = Machine(root, init.pid)
        eventually(lambda: machine.output("systemctl", "is-active", "basic.target", check=False) == "active")
        yield machine
