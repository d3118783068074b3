"""An emulated machine with a working /dev/kvm and ublk, for hosts that have neither.

QEMU's emulated CPU offers AMD virtualization. The lab proves behaviour; its times mean nothing.
"""

import shlex
import shutil
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

from aenvd.image.debian import make_filesystem
from aenvd.image.kernel import build_initrd
from aenvd.sandbox.kit import Kit
from tests.support.prepare import DEPS, FIRECRACKER, LAB_KERNEL

PROJECT = Path(__file__).resolve().parents[2]

_SHARES = list(dict.fromkeys([Path("/usr"), Path("/etc"), PROJECT, Path(sys.prefix)]))


def _make_scratch_disk(folder, script):
    tree, kit = folder / "tree", Kit.find(DEPS).folder
    shutil.copytree(kit, tree / "deps" / kit.name)
    shutil.copytree(FIRECRACKER, tree / "firecracker")
    (tree / "tmp").mkdir()
    (tree / "shares").write_text("".join(f"{share}\n" for share in _SHARES))
    variables = {
        "PATH": "/usr/sbin:/usr/bin",
        "PYTHONPATH": shlex.quote(str(PROJECT)),
        "TMPDIR": "/scratch/tmp",
        "AENVD_TEST_IN_LAB": "1",
        "AENVD_TEST_CACHE": "/scratch",
        "AENVD_TEST_FIRECRACKER": "/scratch/firecracker",
    }
    exports = "".join(f"export {name}={value}\n" for name, value in variables.items())
    (tree / "job").write_text(f"{exports}cd {shlex.quote(str(PROJECT))}\n{script}\n")
    make_filesystem(folder / "scratch.img", 8 << 30, "-d", tree)
    shutil.rmtree(tree)
    return folder / "scratch.img"


@contextmanager
def lab(script, folder):
    """Yields the command that boots it and runs `script`. Its disk lasts for the block."""
    programs = {"init": Path(__file__).with_name("init"), "busybox": Path(shutil.which("busybox"))}
    (folder / "initrd").write_bytes(build_initrd(programs, sorted((LAB_KERNEL / "modules").iterdir())))
    disk, console = _make_scratch_disk(folder, script), folder / "console"
    command = ["qemu-system-x86_64", "-M", "q35", "-accel", "tcg", "-cpu", "max", "-m", "3072"]
    # One CPU: with two, QEMU sometimes runs stale code after the kernel has patched itself for KVM.
    command += ["-smp", "1", "-nic", "none", "-display", "none", "-no-reboot"]
    command += ["-kernel", LAB_KERNEL / "vmlinuz", "-initrd", folder / "initrd", "-serial", f"file:{console}"]
    command += [
        "-append",
        "console=ttyS0 quiet panic=-1 mitigations=off norandmaps cryptomgr.notests clearcpuid=cx16",
    ]
    command += ["-drive", f"file={disk},format=raw,if=virtio,cache=unsafe"]
    for number, share in enumerate(_SHARES):
        options = f"mount_tag=share{number},security_model=none,readonly=on,multidevs=remap"
        command += ["-virtfs", f"local,path={share},{options}"]
    try:
        yield command
    finally:
        disk.unlink()
        print(console_of(folder))


def console_of(folder):
    """After a whole run it ends with `lab status N`."""
    return (folder / "console").read_text(errors="replace") if (folder / "console").exists() else ""


def run_in_lab(script, folder, seconds):
    with lab(script, folder) as command:
        subprocess.run(command, check=True, timeout=seconds, stdin=subprocess.DEVNULL)
    return console_of(folder)
