"""An emulated machine with a working /dev/kvm and ublk, for hosts that have neither.

QEMU's emulated CPU offers AMD virtualization. The lab proves behaviour; its times mean nothing.
"""

import re
import shutil
import subprocess
from contextlib import contextmanager
from pathlib import Path

from aenvd.image.kernel import build_initrd
from tests.lab.disk import PROJECT, SHARES, make_disk
from tests.support.prepare import LAB_KERNEL

__all__ = ["PROJECT", "console_of", "has_kvm_and_ublk", "lab", "run_in_lab"]

_KERNEL_ARGUMENTS = (
    "console=ttyS0 quiet panic=-1 mitigations=off norandmaps cryptomgr.notests clearcpuid=cx16"
)


def has_kvm_and_ublk():
    """/dev/kvm alone proves nothing: some hosts offer one that cannot run a stock kernel."""
    if not Path("/dev/kvm").exists() or not re.search(r"\b(vmx|svm)\b", Path("/proc/cpuinfo").read_text()):
        return False
    if not Path("/dev/ublk-control").exists():
        subprocess.run(["modprobe", "--quiet", "ublk_drv"], check=False, capture_output=True)
    return Path("/dev/ublk-control").exists()


def _share(path, tag, *options):
    options = (f"path={path}", f"mount_tag={tag}", "security_model=none", "multidevs=remap", *options)
    return ["-virtfs", ",".join(("local", *options))]


@contextmanager
def lab(script, folder, memory_mib=3072):
    """Yields the command that boots it and runs `script`. Its disk lasts for the block.

    The script starts in a copy of the project. What it writes in /results is in `folder / "results"`.
    """
    (folder / "results").mkdir(parents=True, exist_ok=True)
    programs = {"init": Path(__file__).with_name("init"), "busybox": Path(shutil.which("busybox"))}
    (folder / "initrd").write_bytes(build_initrd(programs, sorted((LAB_KERNEL / "modules").iterdir())))
    disk, console = make_disk(folder, script), folder / "console"
    command = ["qemu-system-x86_64", "-M", "q35", "-accel", "tcg", "-cpu", "max", "-m", str(memory_mib)]
    # One CPU: with two, QEMU sometimes runs stale code after the kernel has patched itself for KVM.
    command += ["-smp", "1", "-nic", "none", "-display", "none", "-no-reboot"]
    command += ["-kernel", LAB_KERNEL / "vmlinuz", "-initrd", folder / "initrd", "-serial", f"file:{console}"]
    command += ["-append", _KERNEL_ARGUMENTS]
    command += ["-drive", f"file={disk},format=raw,if=virtio,cache=unsafe"]
    command += _share(folder / "results", "results")
    for number, path in enumerate(SHARES):
        command += _share(path, f"share{number}", "readonly=on")
    try:
        yield command
    finally:
        disk.unlink()


def console_of(folder):
    """After a whole run it ends with `lab status N`."""
    return (folder / "console").read_text(errors="replace") if (folder / "console").exists() else ""


def run_in_lab(script, folder, seconds, memory_mib=3072):
    """Returns what the lab printed, and prints it too."""
    with lab(script, folder, memory_mib) as command:
        try:
            subprocess.run(command, check=True, timeout=seconds, stdin=subprocess.DEVNULL)
        finally:
            print(console_of(folder))
    return console_of(folder)
