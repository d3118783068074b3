"""The image's entry point on cgroup v2. The test machine may have v1, so a guest plays the host."""

import io
import tarfile
from importlib.util import find_spec

import pytest

from tests.deploy.project import DEPLOY, TOP
from tests.deploy.slow.steps import counting_sandbox
from tests.support.daemon import Daemon
from tests.support.guests import sh

# In the daemon's place, the part of it that makes cgroups.
_DAEMON = """#!/usr/bin/env -S PYTHONPATH=/opt python3
from aenvd.vm.cgroups import Limits, open_cgroups

with open_cgroups("all", enabled=True) as cgroups, cgroups.limited("vmm", Limits(1, 1 << 26, 9)) as [door]:
    door.write_text("0")
    print(cgroups.memory_use()[1], *(door.with_name(n).read_text() for n in ("memory.max", "pids.max")))
    print(open("/proc/1/cgroup").read(), open("/proc/self/cgroup").read())
"""
_CONTAINER = """
cd /sys/fs/cgroup; echo +cpu +memory +pids > cgroup.subtree_control
mkdir {name}; echo 512M > {name}/memory.max; cd /
unshare --pid --fork --mount-proc sh -ec 'echo 0 > /sys/fs/cgroup/{name}/cgroup.procs; exec "$@"' - \\
    unshare {option} sh -ec '
        umount /sys/fs/cgroup; mount -t cgroup2 none /sys/fs/cgroup; mount -o remount,bind,ro /sys/fs/cgroup
        bash /opt/entrypoint serve; exit'
"""


@pytest.fixture(scope="module")
def host(tmp_path_factory):
    with tarfile.open(fileobj=(archive := io.BytesIO()), mode="w") as tar:
        for name in ("__init__.py", "errors.py", "log.py", "vm/cgroups.py"):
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
            box.files.write("/usr/local/bin/aenvd", _DAEMON, user="root")
            sh(box, "tar -xf /tmp/parts.tar -C /opt && chmod +x /usr/local/bin/aenvd", user="root")
            yield box
    finally:
        daemon.stop()


# Docker gives a container a cgroup namespace. Kubernetes gives a privileged one none.
@pytest.mark.parametrize(("name", "option", "top"), [("docker", "--cgroup", ""), ("pod", "", "/pod")])
def test_a_vmm_is_limited_within_the_container(host, name, option, top):
    output = sh(host, _CONTAINER.format(name=name, option=option), user="root")
    assert output.split() == [str(512 << 20), str(1 << 26), "9", f"0::{top}/init", f"0::{top}/node/all/vmm"]
