"""The daemon's side of ublk: adding and deleting the devices that block workers serve (native/ublk.c)."""

import errno
import subprocess
from contextlib import suppress
from pathlib import Path

from aenvd.snap.block.engine import load_library

CONTROL = Path("/dev/ublk-control")

# The kernel's limit on ublk devices, 64 by default. Kernels from before 2025 apply it even to root.
_DEVICE_LIMIT = Path("/sys/module/ublk_drv/parameters/ublks_max")
_MAX_DEVICES = 1 << 16
_TRIAL_SIZE = 1 << 20
_ADVICE = {
    errno.EACCES: f"raise {_DEVICE_LIMIT}",
    errno.EOPNOTSUPP: "it needs Linux 6.5 or later",
    # An older kernel's answer to a command that it does not know.
    errno.ENODEV: "it needs Linux 6.5 or later",
    errno.EPERM: "it needs io_uring, which kernel.io_uring_disabled or a container's seccomp profile forbids",
    errno.ENOSYS: "it needs io_uring, which this kernel or a container's seccomp profile lacks",
}

_UDEV_RULES = Path("/run/udev/rules.d/10-aenvd.rules")
_UDEV_RULE = 'KERNEL=="ublkb*", ENV{UDEV_DISABLE_PERSISTENT_STORAGE_RULES_FLAG}="1", OPTIONS:="nowatch"\n'


def block_path(device: int) -> Path:
    return Path(f"/dev/ublkb{device}")


def bypass_scheduler(device: int) -> None:
    """Turn off a started device's I/O scheduler, which only costs CPU: the layers' own disk has one. Blocks.

    The kernel holds new requests meanwhile, until those in flight end. So no guest may have the device yet.
    """
    with suppress(OSError):  # a container's /sys may be read-only
        Path(f"/sys/block/{block_path(device).name}/queue/scheduler").write_text("none")


def prepare_host() -> None:
    with suppress(OSError):  # if the limit is ever reached, the error from `Driver.add` says so
        if int(_DEVICE_LIMIT.read_text()) < _MAX_DEVICES:
            _DEVICE_LIMIT.write_text(str(_MAX_DEVICES))
    # Without this rule, udev would parse each guest's filesystem to look for a label.
    if _UDEV_RULES.parent.parent.is_dir():
        _UDEV_RULES.parent.mkdir(exist_ok=True)
        _UDEV_RULES.write_text(_UDEV_RULE)


class Driver:
    """Adds and deletes ublk devices. Its methods block, and raise OSError."""

    def __init__(self, library: Path) -> None:
        self._c = load_library(library)

    def add(self, mark: int) -> int:
        """Add a device, and return its number. `delete_marked` finds it by `mark` after a crash."""
        try:
            return int(self._c.ublk_add(mark))
        except OSError as error:
            if error.errno not in _ADVICE:
                raise
            raise OSError(error.errno, f"the kernel refused a device; {_ADVICE[error.errno]}") from None

    def delete(self, device: int) -> None:
        """Delete a device, and wait until no process has it open."""
        # A deletion holds a lock that every addition on the host needs. A stop does the slow part without it.
        self.stop(device)
        self._c.ublk_delete(device)

    def stop(self, device: int) -> None:
        """Fail a device's requests. Once its server has died, they wait for this or for a successor."""
        self._c.ublk_stop(device)

    def delete_marked(self, mark: int) -> None:
        marked = []
        # Stop every device before deleting any. A deletion waits for the device's VMM to exit, and a killed
        # VMM cannot exit while it has a request waiting on another device.
        for node in Path("/sys/class/ublk-char").glob("ublkc*"):
            device = int(node.name.removeprefix("ublkc"))
            with suppress(OSError):  # the device's owner may have just deleted it
                if self._c.ublk_has_mark(device, mark):
                    marked.append(device)
                    self.stop(device)
        for device in marked:
            with suppress(OSError):
                if self._c.ublk_has_mark(device, mark):  # the number may have been reused meanwhile
                    self.delete(device)

    def try_device(self, mark: int) -> None:
        """Add a device, read from it and delete it. Some kernels have the driver, yet fail one of these."""
        device = self.add(mark)
        try:
            self._c.ublk_start(device, _TRIAL_SIZE)
            # Read in a child. A process that is killed while reading a device it serves can never exit.
            command = ["dd", f"if={block_path(device)}", "iflag=direct", "count=1", "status=none"]
            if stderr := subprocess.run(command, capture_output=True, text=True).stderr:
                raise OSError(errno.EIO, stderr.strip())
        except OSError as error:
            raise OSError(error.errno, f"a trial device did not start: {error.strerror}") from None
        finally:
            self.delete(device)
