"""`aenvd` as an operator meets it."""

import os
import shlex
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from e2b import Sandbox

from tests.support.daemon import AENVD, TIMEOUT, VMM, free_port, replacing_file
from tests.support.guest.actions import sh
from tests.support.prepare import DEPS, FIRECRACKER, firecracker_version
from tests.support.skips import needs_firecracker

PROJECT = Path(__file__).parents[3]


@pytest.fixture
def environment(tmp_path):
    own = {"AENV_HOME_PATH": str(tmp_path), "AENV_DEPS_PATH": str(DEPS), "AENV_VMM": "qemu-tcg"}
    return {**os.environ, **own, "API_ADDR": f"127.0.0.1:{free_port()}"}


def _run(command, environment):
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=TIMEOUT)


def _assert_one_line(command, environment, *words):
    result = _run(command, environment)
    assert (result.returncode, result.stdout) == (1, "")
    [line] = result.stderr.splitlines()
    assert all(word in line for word in words), line


def _hiding(device, *command):
    return replacing_file(device, "/etc/passwd", *command)


def test_not_root(environment):
    as_nobody = "import os; from aenvd.__main__ import main; os.seteuid(65534); main()"
    _assert_one_line([sys.executable, "-c", as_nobody, "serve"], environment, "needs root", "sudo")


def test_no_fuse(environment):
    _assert_one_line(_hiding("/dev/fuse", *AENVD, "serve"), environment, "/dev/fuse", "modprobe fuse")
    report = _run(_hiding("/dev/fuse", *AENVD, "doctor"), environment)
    assert report.returncode == 1
    assert report.stdout.startswith("fail  fuse")


def test_a_missing_program_is_named_with_its_package(environment):
    command = _hiding(shutil.which("nft"), *AENVD, "serve")
    _assert_one_line(command, environment, "nft is not installed", "apt-get install nftables")


def test_a_port_in_use(environment):
    with socket.create_server(("127.0.0.1", int(environment["API_ADDR"].partition(":")[2]))):
        _assert_one_line([*AENVD, "serve"], environment, environment["API_ADDR"], "set API_ADDR")
        assert "unless aenvd is running already" in _run([*AENVD, "doctor"], environment).stdout


def test_a_home_in_use(environment, daemon):
    _assert_one_line([*AENVD, "serve"], environment | {"AENV_HOME_PATH": str(daemon.home)}, "another daemon")


def test_a_misspelt_key(environment, tmp_path):
    (tmp_path / "my.toml").write_text("[machine]\nmem_size_mb = 512\n")
    command = [*AENVD, "serve", "--config", tmp_path / "my.toml"]
    _assert_one_line(command, environment, "my.toml", "did you mean 'mem_size_mib'")


def test_doctor_gives_a_fix_for_a_forward_drop_that_works(environment):
    chain = (
        "add table inet other; add chain inet other out { type filter hook forward priority 0; policy drop; }"
    )
    subprocess.run(["nft", chain], check=True)
    try:
        [warning] = [
            line for line in _run([*AENVD, "doctor"], environment).stdout.splitlines() if "other" in line
        ]
        subprocess.run(warning.partition("run: ")[2], shell=True, check=True)
        report = _run([*AENVD, "doctor"], environment)
    finally:
        subprocess.run(["nft", "delete table inet other"], check=True)
    assert report.returncode == 0
    assert "firewall" not in report.stdout
    assert "not a security boundary" in report.stdout


@pytest.mark.parametrize(("vmm", "advised"), [("firecracker", True), ("qemu-tcg", False), ("auto", False)])
def test_doctor_advises_on_the_host_only_where_kvm_may_be_used(environment, vmm, advised):
    command = [*AENVD, "doctor"]
    command = _hiding("/dev/kvm", *command) if Path("/dev/kvm").exists() else command
    report = _run(command, environment | {"AENV_VMM": vmm}).stdout
    assert "  vmm  " in report
    for subject in ("max_map_count", "swap", "jailer's paths"):
        assert (f"  {subject}  " in report) == advised


@needs_firecracker
def test_doctor_runs_firecracker_and_gives_its_version(environment, tmp_path):
    installed = shutil.copytree(FIRECRACKER, tmp_path / "installed")
    (tmp_path / "config").mkdir()
    (tmp_path / "config/config.toml").write_text(f'firecracker.binary_path = "{installed}/firecracker"')
    environment["AENV_VMM"] = "firecracker"
    version = ".".join(map(str, firecracker_version()))
    assert f"version {version} in {installed}/firecracker" in _run([*AENVD, "doctor"], environment).stdout

    (installed / "jailer").write_bytes(b"a download that went wrong")
    report = _run([*AENVD, "doctor"], environment)
    assert (report.returncode, f"cannot run {installed}/jailer" in report.stdout) == (1, True)


@pytest.mark.parametrize("setting", ['api_addr = "0.0.0.0:0"', 'tls.addr = "0.0.0.0:0"'])
@pytest.mark.slow
def test_auto_never_emulates_for_other_hosts(environment, tmp_path, setting):
    (tmp_path / "config").mkdir()
    (tmp_path / "config/config.toml").write_text(setting)
    environment["AENV_VMM"] = "auto"
    if setting.startswith("api_addr"):
        del environment["API_ADDR"]
    for command in ([*AENVD, "serve"], [*AENVD, "doctor"]):
        result = _run(_hiding("/dev/kvm", *command) if Path("/dev/kvm").exists() else command, environment)
        assert result.returncode == 1
        assert 'listens on 0.0.0.0:0; to emulate guests all the same, set vmm = "qemu-tcg"' in (
            result.stdout + result.stderr
        )


def test_the_run_script_prints_exports_that_work(environment, monkeypatch, tmp_path):
    command, chosen = [PROJECT / "scripts/run"], "firecracker" if VMM == "firecracker" else "qemu-tcg"
    if chosen == "firecracker":  # the tests have no network to download Firecracker with
        (tmp_path / "config").mkdir()
        (tmp_path / "config/config.toml").write_text(f'firecracker.binary_path = "{FIRECRACKER}/firecracker"')
    elif Path("/dev/kvm").exists():  # hide KVM, so that `auto` must choose emulation
        command = _hiding("/dev/kvm", *command)
    environment["AENV_VMM"] = "auto"
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout.readline().startswith("# aenvd is ready at http://127.0.0.1:")
            for _ in range(4):
                keyword, assignment = shlex.split(process.stdout.readline())
                assert keyword == "export"
                monkeypatch.setenv(*assignment.split("=", 1))
            assert sh(Sandbox.create(), "echo hello") == "hello"
        finally:
            process.send_signal(signal.SIGINT)
    assert process.returncode == 0
    assert f'"vmm":"{chosen}"' in (tmp_path / "vmm-choice.json").read_text()
    assert os.environ["E2B_API_KEY"] == (tmp_path / "secrets/api-key").read_text().strip()
