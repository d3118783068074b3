"""A VMM's program is replaced while the daemon runs."""

from pathlib import Path

import pytest

from aenvd.config.load import load_config
from aenvd.errors import VmError
from aenvd.host.kept_vmms import with_earlier_versions
from aenvd.vm.vmm.firecracker import Firecracker
from aenvd.vm.vmm.qemu import Qemu


def _install(path, says):
    (draft := path.with_name("draft")).write_text(f"#!/bin/sh\necho '{says}'\n")
    draft.chmod(0o755)
    return draft.replace(path)


def _install_firecracker(folder, says):
    return _install(folder / "firecracker", says), _install(folder / "jailer", says)


async def _as_a_daemon_starts(folder, says):
    found = await Firecracker.find(*_install_firecracker(folder, says), Path())
    return with_earlier_versions(found, load_config({"AENV_HOME_PATH": str(folder / "home")}))


def _runs(vmm, says):
    return all(says in path.read_text() for path in (vmm.program, vmm.jailer))


async def test_a_daemon_keeps_to_its_firecracker_and_the_next_has_both(tmp_path):
    first = await _as_a_daemon_starts(tmp_path, "v1.12.1")
    _install_firecracker(tmp_path, "v1.16.1")
    assert _runs(first, "v1.12.1")

    second = await _as_a_daemon_starts(tmp_path, "v1.16.1")
    assert _runs(second, "v1.16.1")
    assert _runs(second.for_build(first.build), "v1.12.1")


async def test_a_restart_takes_up_another_build_of_the_same_firecracker(tmp_path):
    await _as_a_daemon_starts(tmp_path, "v1.16.1 stock")
    assert _runs(await _as_a_daemon_starts(tmp_path, "v1.16.1 fixed"), "v1.16.1 fixed")


async def test_a_qemu_of_another_series_is_not_launched(tmp_path):
    program = _install(tmp_path / "qemu", "QEMU emulator version 10.0.2")
    with pytest.raises(VmError, match=r"from 7\.2 to 10\.0 .* `aenvd restart`"):
        await Qemu(program, "7.2", False, Path(), Path()).launch(None, None, None)
