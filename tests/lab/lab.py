"""An emulated machine with a working /dev/kvm and ublk, for hosts that have neither.

QEMU's emulated CPU offers AMD virtualization. The lab proves behaviour; its times mean nothing.
"""

import re
import shutil
import subprocess
from contextlib import contextmanager
from pathlib import Path

from aenvd.host.guest_kit import GuestKit
from aenvd.kit.kernel import build_initrd
from tests.lab.disk import PROJECT, SHARES, make_disk
from tests.support.prepare import DEPS, LAB_KERNEL, LEAN_KERNEL

__all__ = ["PROJECT", "console_of", "has_kvm_and_ublk", "lab", "run_in_lab"]

# On this machine Linux measures the APIC's timer against the TSC alone, so a slow clock slows that timer too.
# On a PC it would use the PIT, which then fires early, and is set again a dozen times for each tick.
_MACHINE = "microvm,pcie=on,rtc=on"
# Turn off CPU features that are slow to emulate: five-level paging, fast string copies, SMAP and SMEP.
_CPU = "max,-la57,-erms,-fsrm,-smap,-smep"
_KERNEL_ARGUMENTS = f"console=ttyS0 quiet panic=-1 clearcpuid=cx16 nokaslr {LEAN_KERNEL}"
# A slow clock stretches every time limit in the lab, and leaves less of its time to timer ticks.
# QEMU's -icount would do that too, but with it nested guests get interrupts twice, and deadlock.
_SLOWDOWN = 5


def has_kvm_and_ublk():
    """Whether this host can do without the lab.

    /dev/kvm alone proves nothing: some hosts offer one that cannot run a stock kernel.
    """
    if not Path("/dev/kvm").exists() or not re.search(r"\b(vmx|svm)\b", Path("/proc/cpuinfo").read_text()):
        return False
    if not Path("/dev/ublk-control").exists():
        subprocess.run(["modprobe", "--quiet", "ublk_drv"], check=False, capture_output=True)
    return Path("/dev/ublk-control").exists()


def _clock_arguments(slowdown):
    """Kernel arguments that give the TSC's rate. Overstating it slows the lab's clock."""
    khz = int(subprocess.check_output([GuestKit.find(DEPS).folder / "tsc_rate"]))
    return f"tsc_early_khz={khz * slowdown} tsc=reliable no_timer_check"


def _share(path, tag, *options):
    options = (f"path={path}", f"mount_tag={tag}", "security_model=none", "multidevs=remap", *options)
    return ["-virtfs", ",".join(("local", *options))]


@contextmanager
def lab(script, folder, memory_mib=3072, *, slow_clock=False):
    """Yield the command that boots a lab and runs `script` in it. The lab's disk lasts for the block.

    The script starts in a copy of the project. What it writes in /results is in `folder / "results"`.
    With `slow_clock`, time passes more slowly in the lab, which suits tests.
    """
    (folder / "results").mkdir(parents=True, exist_ok=True)
    programs = {"init": Path(__file__).with_name("init"), "busybox": Path(shutil.which("busybox"))}
    (folder / "initrd").write_bytes(build_initrd(programs, sorted((LAB_KERNEL / "modules").iterdir())))
    slowdown = _SLOWDOWN if slow_clock else 1
    variables = {"AENVD_TEST_TIMEOUT": str(900 // slowdown)}
    disk, console = make_disk(folder, script, variables), folder / "console"
    command = ["qemu-system-x86_64", "-M", _MACHINE, "-accel", "tcg,tb-size=1024", "-cpu", _CPU]
    command += ["-m", str(memory_mib)]
    # One CPU: with two, QEMU sometimes runs stale code after the kernel has patched itself for KVM.
    command += ["-smp", "1", "-nic", "none", "-display", "none", "-no-reboot"]
    command += ["-kernel", LAB_KERNEL / "vmlinuz", "-initrd", folder / "initrd", "-serial", f"file:{console}"]
    command += ["-append", f"{_KERNEL_ARGUMENTS} {_clock_arguments(slowdown)}"]
    command += ["-drive", f"file={disk},format=raw,if=virtio,cache=unsafe"]
    command += _share(folder / "results", "results")
    for number, path in enumerate(SHARES):
        command += _share(path, f"share{number}", "readonly=on")
    try:
        yield command
    finally:
        disk.unlink()


def console_of(folder):
    """The lab's console output so far. After a complete run it ends with `lab status N`."""
    return (folder / "console").read_text(errors="replace") if (folder / "console").exists() else ""


def run_in_lab(script, folder, seconds, memory_mib=3072):
    """Returns what the lab printed, and prints it too."""
    with lab(script, folder, memory_mib) as command:
        try:
            subprocess.run(command, check=True, timeout=seconds, stdin=subprocess.DEVNULL)
        finally:
            print(console_of(folder))
    return console_of(folder)
