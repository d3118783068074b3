"""A home on a real ext4 whose power can be cut: what has not reached its device is lost."""

import fcntl
import signal
import struct
import subprocess
import uuid
from contextlib import contextmanager
from pathlib import Path

from aenvd._util import linux
from aenvd._util.files import opened
from tests.support.daemon import eventually, replacing_file

_SHUTDOWN, _WITHOUT_FLUSHING = 0x8004587D, 2  # EXT4_IOC_SHUTDOWN, EXT4_GOING_FLAGS_NOLOGFLUSH


class PowerSupply:
    def __init__(self, folder):
        self.home, self._image, self._boot = folder / "home", folder / "image", folder / "boot-id"
        self.home.mkdir()
        subprocess.run(
            ["mke2fs", "-q", "-t", "ext4", self._image, "8G"], check=True, stdout=subprocess.DEVNULL
        )
        # A command with this prefix sees a fake boot ID, which changes at each `switch_on`.
        self.prefix = replacing_file("/proc/sys/kernel/random/boot_id", self._boot)

    def switch_on(self):
        self._boot.write_text(f"{uuid.uuid4()}\n")
        subprocess.run(["mount", "-o", "loop", self._image, self.home], check=True)

    def cut_from(self, daemon):
        daemon.freeze()
        with opened(self.home) as fd:
            fcntl.ioctl(fd, _SHUTDOWN, struct.pack("I", _WITHOUT_FLUSHING))
        daemon.stop(signal.SIGKILL)

    def switch_off(self):
        subprocess.run(["umount", self.home], check=True)
        # A process that is still dying holds a copy of the mount, which the next mount would share.
        eventually(lambda: not subprocess.check_output(["losetup", "--associated", self._image]))


def own_mounts():
    """Give this thread its own mount namespace, so that no other test's daemon copies its mounts."""
    linux.unshare(linux.CLONE_NEWNS)
    linux.mount("", Path("/"), flags=linux.MS_REC | linux.MS_SLAVE)


@contextmanager
def power_supply(folder):
    own_mounts()
    (supply := PowerSupply(folder)).switch_on()
    try:
        yield supply
    finally:
        supply.switch_off()
        (folder / "image").unlink()
