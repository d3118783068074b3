"""The image's entry point on cgroup v2. The test machine may have v1, so a guest plays the host."""

import io
import tarfile
from importlib.util import find_spec

import pytest

from tests.deploy.project import DEPLOY, TOP
from tests.deploy.slow.steps import counting_sandbox
from tests.support.daemon import Daemon
from tests.support.guest.actions import sh

# In the place of `aenvd serve`: a parent that starts a daemon, and another once that one has gone.
_PARENT = """#!/bin/sh -e
for life in $(seq {daemons}); do /opt/daemon; done
"""
# In the daemon's place, the part of it that makes cgroups. Its child does what a runner does with them.
_DAEMON = """#!/usr/bin/env -S PYTHONPATH=/opt python3
import os, subprocess, sys
from aenvd.vm.vmm.cgroups import Limits, open_cgroups

def show(*pids):
    print(*(open(f"/proc/{pid}/cgroup").read() for pid in pids), flush=True)

if "runner" not in sys.argv:
    with open_cgroups("daemon", enabled=True):
        show(1, os.getppid(), "self")
        sys.exit(subprocess.call([sys.argv[0], "runner"]))
with open_cgroups("all", enabled=True) as cgroups, cgroups.limited("vmm", Limits(1, 1 << 26, 9)) as [door]:
    show("self")
    subprocess.run(f"echo 0 > {door}; cat /proc/self/cgroup", shell=True)
    print(cgroups.memory_use()[1], *(door.with_name(n).read_text() for n in ("memory.max", "pids.max")))
"""
# Each VMM is within its own limit when the container runs out of memory.
_OVERFULL_DAEMON = """#!/usr/bin/env -S PYTHONPATH=/opt python3
import subprocess
from aenvd.vm.vmm.cgroups import Limits, open_cgroups

open("/sys/fs/cgroup/full/node/memory.max", "w").write("max")  # so that the pod's own limit is the one met
with open_cgroups("all", enabled=True) as cgroups:
    for name in ("first", "after-an-update"):
        with cgroups.limited(name, Limits(1, 1 << 30, 9)) as [door]:
            print(subprocess.run(f"echo 0 > {door}; exec tail /dev/zero", shell=True).returncode)
        open("/sys/fs/cgroup/full/memory.oom.group", "w").write("1")
"""
_DAEMON_IN_A_SESSION = """
from aenvd.vm.vmm.cgroups import Limits, open_cgroups

with open_cgroups("shared", enabled=True) as cgroups, cgroups.limited("vmm", Limits(1, 1 << 26, 9)) as [door]:
    print(door.parent, *(door.with_name(name).read_text() for name in ("cpu.max", "memory.max", "pids.max")))
"""
# As under `sudo scripts/run`. The session's group must be left as it was.
_SESSION = """
cd /sys/fs/cgroup; echo +cpu +memory +pids > cgroup.subtree_control; mkdir session
sh -ec 'echo 0 > session/cgroup.procs; PYTHONPATH=/opt sh -ec "python3 /opt/daemon; exit"; exit'
cat session/cgroup.subtree_control
"""
# Docker gives a container a read-only cgroup namespace. A privileged pod can write to its host's cgroups.
_DOCKER, _POD = {"option": "--cgroup", "mode": "ro"}, {"option": "", "mode": "rw"}
_CONTAINER = """
cd /sys/fs/cgroup; echo +cpu +memory +pids > cgroup.subtree_control
mkdir {name}; echo {limit} > {name}/memory.max; echo 1 > {name}/memory.oom.group; cd /
unshare --pid --fork --mount-proc sh -ec 'echo 0 > /sys/fs/cgroup/{name}/cgroup.procs; exec "$@"' - \\
    unshare {option} sh -ec '
        umount /sys/fs/cgroup; mount -t cgroup2 none /sys/fs/cgroup
        mount -o remount,bind,{mode} /sys/fs/cgroup
        bash /opt/entrypoint serve; exit'
"""


@pytest.fixture(scope="module")
def host(tmp_path_factory):
    with tarfile.open(fileobj=(archive := io.BytesIO()), mode="w") as tar:
        for name in ("__init__.py", "errors.py", "log.py", "vm/vmm/cgroups.py"):
            tar.add(TOP / "aenvd" / name, f"aenvd/{name}")
        for name in ("attr", "attrs", "structlog"):
            tar.add(find_spec(name).submodule_search_locations[0], name)
        tar.add(DEPLOY / "docker/entrypoint", "entrypoint")
    daemon = Daemon(tmp_path_factory.mktemp("home")).start()
    try:
        with pytest.MonkeyPatch.context() as monkeypatch:
            daemon.use_in_sdk(monkeypatch)
            box = counting_sandbox()
            box.files.write("/tmp/parts.tar", archive.getvalue())
            sh(box, "tar -xf /tmp/parts.tar -C /opt", user="root")
            yield box
    finally:
        daemon.stop()


def _run_container(host, daemon, daemons=1, **settings):
    host.files.write("/usr/local/bin/aenvd", _PARENT.format(daemons=daemons), user="root")
    host.files.write("/opt/daemon", daemon, user="root")
    return sh(host, "chmod +x /usr/local/bin/aenvd /opt/daemon" + _CONTAINER.format(**settings), user="root")


@pytest.mark.parametrize(("name", "runtime", "top"), [("docker", _DOCKER, ""), ("pod", _POD, "/pod")])
def test_a_vmm_is_limited_within_the_container_under_every_daemon(host, name, runtime, top):
    output = _run_container(host, _DAEMON, daemons=2, name=name, limit="512M", **runtime)
    # Those of PID 1, then the parent, the daemon and the runner, and then the VMM.
    groups = ["init", *["node/aenvd-processes"] * 3, "node/all/vmm"]
    limits = [str(512 << 20), str(1 << 26), "9"]
    assert output.split() == [*(f"0::{top}/{group}" for group in groups), *limits] * 2


def test_an_oom_kill_ends_one_vmm_and_not_the_pod(host):
    assert _run_container(host, _OVERFULL_DAEMON, name="full", limit="96M", **_POD).split() == ["-9", "-9"]


def test_a_daemon_that_shares_its_group_with_a_shell_still_has_every_limit(host):
    host.files.write("/opt/daemon", _DAEMON_IN_A_SESSION, user="root")
    output = sh(host, _SESSION, user="root")
    assert output.split() == ["/sys/fs/cgroup/shared/vmm", "100000", "100000", str(1 << 26), "9"]
