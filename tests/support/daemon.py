"""A real daemon in a process of its own."""

import itertools
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress

import httpx

from tests.support import leaks
from tests.support.openapi import check_reply
from tests.support.prepare import DEPS, FIRECRACKER, IN_LAB, LEAN_KERNEL

VMM = os.environ.get("AENVD_TEST_VMM", "qemu-tcg")
DISKS = os.environ.get("AENVD_TEST_DISKS", "fuse")
KEY = "e2b_" + "0123456789" * 4
TIMEOUT = int(os.environ.get("AENVD_TEST_TIMEOUT", "60"))  # seconds
SMALL_GUESTS = {"machine.vcpu_count": 1, "machine.mem_size_mib": 256}
NO_SPARE_SANDBOXES = {"pool.sandboxes.high_watermark": 0}
NO_POOLS = {**NO_SPARE_SANDBOXES, "pool.low_watermark": 0, "pool.high_watermark": 0}
_FOR_THE_LAB = {
    **SMALL_GUESTS,
    "machine.kernel_args": LEAN_KERNEL,
    "block.worker_stall_limit_secs": TIMEOUT,
    "template.builder_vcpus": 1,
    "template.builder_memory_mib": 768,
    "template.ready_timeout_secs": 10 * TIMEOUT,
    "pool.low_watermark": 1,
    "pool.high_watermark": 1,
    "pool.sandboxes.high_watermark": 1,
}
AENVD = [sys.executable, "-m", "aenvd"]


def eventually(condition, seconds=TIMEOUT):
    """Poll `condition` until its result is true, and return that result. Fails after `seconds`."""
    give_up = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < give_up, f"still not true after {seconds} s"
        time.sleep(0.05)
    return result


def stored_bytes(folder):
    total = 0
    for parent, _, names in os.walk(folder):
        for name in names:
            with suppress(FileNotFoundError):
                total += os.stat(os.path.join(parent, name)).st_blocks * 512
    return total


# Below the ports that the kernel picks: it may pick one twice, or give it to a client before a server binds.
_PORTS = itertools.cycle(range(20000, 30000))


def free_port():
    for port in itertools.islice(_PORTS, 100):
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    raise AssertionError("no port is free")


def replacing_file(path, replacement, *command):
    """The command, changed so that it alone finds `replacement` at `path`."""
    script = 'mount --bind "$1" "$2" && shift 2 && exec "$@"'
    return ["unshare", "--mount", "sh", "-c", script, "-", replacement, path, *command]


class Server:
    """An `aenvd` process of any role: a node, a gateway or a scheduler."""

    def __init__(self, home, settings, environment=None, host="127.0.0.1"):
        """`settings` are the configuration's dotted keys."""
        self.home, self.port, self.settings = home, free_port(), settings
        self.url, self.command = f"http://{host}:{self.port}", [*AENVD, "serve"]
        self.environment = {
            **os.environ,
            "AENV_HOME_PATH": str(home),
            "AENV_DEPS_PATH": str(DEPS),
            "AENV_API_KEY": KEY,
            "API_ADDR": f"{host}:{self.port}",
            **(environment or {}),
        }
        self.api = httpx.Client(base_url=self.url, headers={"X-API-Key": KEY}, timeout=TIMEOUT)
        self.api.event_hooks["response"].append(check_reply)
        self.log_path = home / "daemon.log"
        self.process = None
        self._log_seen = 0

    @property
    def running(self):
        return self.process is not None and self.process.poll() is None

    def launch(self):
        (self.home / "config").mkdir(parents=True, exist_ok=True)
        lines = (f"{key} = {json.dumps(value)}\n" for key, value in self.settings.items())
        (self.home / "config/config.toml").write_text("".join(lines))
        with self.log_path.open("ab") as log:
            self.process = subprocess.Popen(self.command, env=self.environment, stdout=log, stderr=log)

    def start(self):
        if not self.running:
            self.launch()
        eventually(self._is_ready, 3 * TIMEOUT)
        return self

    def _is_ready(self):
        assert self.running, self.log_path.read_text()
        try:
            return self.api.get("/health").status_code == 204
        except httpx.TransportError:
            return False

    def stop(self, number=signal.SIGTERM):
        """Send the signal, and check that the process exits as it should and that its children end."""
        children = leaks.descendants(self.process.pid)
        self._send(number)
        status = self.process.wait(2 * TIMEOUT)
        assert status == (-number if number == signal.SIGKILL else 0), self.log_path.read_text()
        eventually(lambda: not any(map(leaks.is_alive, children)))

    def _send(self, number):
        self.process.send_signal(number)

    def restart(self, number=signal.SIGTERM):
        self.stop(number)
        self.start()

    def dispose(self):
        try:
            if self.running:
                self.stop()
        finally:
            if self.running:
                self._send(signal.SIGKILL)
            if self.process:
                print(self.log_path.read_text()[-6000:], file=sys.stderr)
            shutil.rmtree(self.home)

    def use_in_sdk(self, monkeypatch):
        for name, value in {
            "API_URL": self.url,
            "SANDBOX_URL": self.url,
            "VOLUME_API_URL": self.url,
            "API_KEY": KEY,
        }.items():
            monkeypatch.setenv(f"E2B_{name}", value)

    def envd(self, sandbox):
        """A plain HTTP client for a sandbox's side of the API."""
        token = self.api.get(f"/sandboxes/{sandbox.sandbox_id}").json()["envdAccessToken"]
        headers = {"E2b-Sandbox-Id": sandbox.sandbox_id, "X-Access-Token": token}
        return httpx.Client(base_url=self.url, headers=headers, timeout=TIMEOUT)

    def stops(self, sandbox):
        """The causes of the sandbox's stops, newest first."""
        return [stop["cause"] for stop in self.api.get(f"/sandboxes/{sandbox.sandbox_id}/stops").json()]

    def take_errors(self):
        """The errors logged since the last call. A test that expects some must take them."""
        text = self.log_path.read_text()
        lines, self._log_seen = text[self._log_seen :].splitlines(), len(text)
        return [line for line in lines if '"level": "error"' in line or "Traceback" in line]

    def remove_everything(self, *, keep_snapshots=False):
        while sandboxes := self.api.get("/v2/sandboxes").json():
            for sandbox in sandboxes:
                self.api.delete(f"/sandboxes/{sandbox['sandboxID']}")
        for volume in self.api.get("/volumes").json():
            assert self.api.delete(f"/volumes/{volume['volumeID']}").is_success
        while not keep_snapshots and (snapshots := self.api.get("/snapshots").json()):
            for snapshot in snapshots:
                assert self.api.delete(f"/templates/{snapshot['snapshotID'].partition(':')[0]}").is_success
        for template in self.api.get("/templates").json():
            if template["names"] != ["base"]:
                assert self.api.delete(f"/templates/{template['templateID']}").is_success


class Daemon(Server):
    def __init__(self, home, settings=None, environment=None, host="127.0.0.1"):
        settings = {
            "vmm": VMM,
            "block.device": DISKS,
            "firecracker.binary_path": str(FIRECRACKER / "firecracker"),
            "envd.init_timeout_secs": TIMEOUT,
            "orchestrator.runners": 1,  # the default depends on the host's cores
            "log.format": "json",
            "image.registry.docker_config": "$AENV_HOME/docker",
            **(_FOR_THE_LAB if IN_LAB else {}),
            **(settings or {}),
        }
        super().__init__(home, settings, environment, host)
        self._store = home / settings.get("orchestrator.persisted_sandbox_store_path", "persisted-sandboxes")
        self._idle = None

    @property
    def guest_size(self):
        """The vCPUs and MiB of a sandbox that asks for no size."""
        return self.settings.get("machine.vcpu_count", 2), self.settings.get("machine.mem_size_mib", 1024)

    @property
    def ports(self):
        return [self.port, int(self.settings.get("tls.addr", ":0").rpartition(":")[2])]

    @property
    def repository(self):
        return self.home / "snapshot-store"

    @property
    def layers(self):
        return self._store / "layers"

    @property
    def records(self):
        return self._store / "sandboxes.db"

    def start(self):
        super().start()
        self.api.delete("/pools")
        self._idle = self._idle or leaks.inventory(self)
        return self

    def forget_idle(self):
        """Have the next start take a new baseline for the leak check.

        Call this if the idle daemon will rightly hold other things, such as another memory image for `base`.
        """
        self._idle = None

    @property
    def pid(self):
        """The daemon's own process. `process` is its parent, `aenvd serve`."""
        [pid] = self.daemon_pids()
        return pid

    def daemon_pids(self):
        """There is more than one only after a restart, until the old daemon's streams have ended."""
        return list(filter(leaks.is_daemon, leaks.children(self.process.pid)))

    def runner_pids(self):
        parents = (self.process.pid, *self.daemon_pids())
        return [pid for parent in parents for pid in leaks.children(parent) if leaks.is_runner(pid)]

    def host_pids(self):
        return self.daemon_pids() + self.runner_pids()

    def memory_bytes(self, field):
        """The sum over the daemon and its runners."""
        return sum(leaks.memory_bytes(pid, field) for pid in self.host_pids())

    def _send(self, number):
        """SIGKILL ends the whole node at one moment, runners and all."""
        if number != signal.SIGKILL:
            super()._send(number)
            return
        self.freeze()
        self._signal_all(signal.SIGKILL)

    def _signal_all(self, number):
        for pid in (*self.host_pids(), self.process.pid):
            with suppress(ProcessLookupError):
                os.kill(pid, number)

    def freeze(self):
        self.process.send_signal(signal.SIGSTOP)
        self._signal_all(signal.SIGSTOP)

    def run_restart(self, **environment):
        environment = {**self.environment, **environment}
        command = [sys.executable, "-P", "-m", "aenvd", "restart"]  # -P, so that PYTHONPATH chooses the code
        return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=3 * TIMEOUT)

    def vmm_pids(self):
        """The PIDs of the sandboxes' VMMs. The pools are emptied first, so that no spare is listed."""
        self.api.delete("/pools")
        children = (pid for parent in self.host_pids() for pid in leaks.children(parent))
        return sorted(pid for pid in children if not (leaks.is_worker(pid) or leaks.is_runner(pid)))

    def worker_pids(self):
        """The block workers that serve sandboxes. The daemon has its own, for builds."""
        return [pid for each in self.runner_pids() for pid in leaks.children(each) if leaks.is_worker(pid)]

    def assert_nothing_leaked(self):
        self.api.delete("/pools")
        give_up = time.monotonic() + TIMEOUT / 2
        while (leaked := leaks.inventory(self) - self._idle) and time.monotonic() < give_up:
            time.sleep(0.05)
        self._idle += leaked  # add the leak to the baseline, so that later tests do not fail for it too
        assert not leaked
        assert not list(self.layers.iterdir())
        assert self.take_errors() == []
