"""The checks of `aenvd doctor`: what this host can do, and how to fix what it cannot."""

import errno
import os
import shutil
import subprocess
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

import trio

from aenvd._util.addresses import listen
from aenvd.config.schema import Config
from aenvd.errors import SetupError
from aenvd.host.block_service import ublk_unavailable_reason
from aenvd.host.guest_kit import GuestKit
from aenvd.node.vmm_choice import (
    TCG_WARNING,
    choice_path,
    emulation_unavailable_reason,
    firecracker_paths,
    stored_choice,
)
from aenvd.server.doctor import host_settings
from aenvd.server.doctor.findings import Finding
from aenvd.snap.block import ublk
from aenvd.snap.block.worker_pool import FUSE_DEVICE
from aenvd.vm.net.other_firewalls import forwarding_unavailable_reason
from aenvd.vm.vmm import qemu
from aenvd.vm.vmm.firecracker import installed_version
from aenvd.vm.vmm.kvm import KVM, kvm_unavailable_reason

_BUILD_TOOLS = ("mmdebstrap", "mke2fs", "gcc", "cpio", "depmod", "zstd", "xz")
# The Debian package of each program whose package has a different name.
_PACKAGES = {
    "depmod": "kmod",
    "mke2fs": "e2fsprogs",
    "nft": "nftables",
    "qemu-system-aarch64": "qemu-system-arm",
    "qemu-system-x86_64": "qemu-system-x86",
    "xz": "xz-utils",
}


def require_root() -> None:
    if os.geteuid() != 0:
        raise SetupError("this needs root, for namespaces and mounts; run it with sudo")


def _load_module(device: Path, module: str) -> None:
    if not device.exists() and shutil.which("modprobe"):
        subprocess.run(["modprobe", "--quiet", module], check=False, capture_output=True)


def _device(device: Path, module: str) -> Finding:
    _load_module(device, module)
    try:
        if not device.is_char_device():
            raise OSError(errno.ENODEV, "no such device")
        os.close(os.open(device, os.O_RDWR))
    except OSError as error:
        fix = f"run `modprobe {module}`, or in a container add --device {device}"
        return Finding("fail", module, f"cannot open {device} ({error.strerror}); {fix}")
    return Finding("ok", module, str(device))


def _program(name: str, missing: Literal["warn", "fail"]) -> Finding:
    if path := shutil.which(name):
        return Finding("ok", name, path)
    return Finding(
        missing, name, f"{name} is not installed; run `apt-get install {_PACKAGES.get(name, name)}`"
    )


def prerequisites(config: Config) -> Iterator[Finding]:
    """The checks that `aenvd serve` also runs as it starts. It refuses to start if any fails."""
    yield _device(FUSE_DEVICE, "fuse")
    yield _device(Path("/dev/net/tun"), "tun")
    yield _program("nft", "fail")
    if config.block.device != "fuse":
        _load_module(ublk.CONTROL, "ublk_drv")
    if reason := forwarding_unavailable_reason():
        yield Finding("warn", "firewall", reason)


def _disks(config: Config, kit: GuestKit | None) -> Finding:
    if config.block.device == "fuse":
        return Finding("ok", "disks", "exported through FUSE")
    if not kit:
        return Finding("warn", "disks", "ublk cannot be tried until the guest kit is built")
    if not (reason := ublk_unavailable_reason(kit)):
        return Finding("ok", "disks", "exported through ublk; a trial device worked")
    if config.block.device == "ublk":
        return Finding("fail", "disks", f'block.device is "ublk", but {reason}')
    return Finding("warn", "disks", f"exported through FUSE, as ublk does not work here: {reason}")


def _firecracker(config: Config, broken: Literal["warn", "fail"]) -> Finding:
    program, jailer = firecracker_paths(config)
    try:
        version = ".".join(map(str, trio.run(installed_version, program, jailer)))
    except SetupError as error:
        return Finding(broken, "firecracker", str(error))
    return Finding("ok", "firecracker", f"version {version} in {program}, with {jailer}")


def _vmm(config: Config) -> Iterator[Finding]:
    if config.vmm != "firecracker":
        yield _program(qemu.PROGRAM, "warn" if config.vmm == "auto" else "fail")
    if config.vmm != "qemu-tcg":
        verdict_if_missing: Literal["warn", "fail"] = "warn" if config.vmm == "auto" else "fail"
        reason = kvm_unavailable_reason()
        yield Finding(verdict_if_missing, "kvm", reason) if reason else Finding("ok", "kvm", "/dev/kvm opens")
        if config.vmm != "qemu-kvm" and not reason:
            yield _firecracker(config, verdict_if_missing)
    choice = stored_choice(config) if config.vmm == "auto" else None
    if choice:
        message = f"auto chose {choice.vmm} ({choice.reason}); delete {choice_path(config)} to choose again"
    else:
        message = (
            "auto will choose when `aenvd serve` first boots a guest" if config.vmm == "auto" else config.vmm
        )
    lacks_kvm = config.vmm == "auto" and (kvm_unavailable_reason() or (choice and choice.vmm == "qemu-tcg"))
    if lacks_kvm and (reason := emulation_unavailable_reason(config)):
        yield Finding("fail", "vmm", f"no guest boots under KVM, but {reason}")
    elif (choice.vmm if choice else config.vmm) == "qemu-tcg":
        yield Finding("warn", "vmm", f"{message}: {TCG_WARNING}")
    else:
        yield Finding("ok", "vmm", message)


def _host_settings(config: Config) -> Iterator[Finding]:
    # With vmm = "auto", give the advice for KVM even if emulation was chosen, since the choice can change.
    may_use_kvm = KVM.is_char_device() if config.vmm == "auto" else config.vmm != "qemu-tcg"
    yield from host_settings.advice(kvm=may_use_kvm)
    if may_use_kvm and config.vmm != "qemu-kvm":
        yield host_settings.jailer_paths([config.home, *firecracker_paths(config)])


def examine(config: Config) -> Iterator[Finding]:
    yield from prerequisites(config)
    yield from _vmm(config)
    yield from _host_settings(config)
    yield _disks(config, kit := GuestKit.find(config.deps))
    if kit:
        yield Finding("ok", "guest kit", f"Linux {kit.contents.kernel_release} in {kit.folder}")
    else:
        yield Finding("warn", "guest kit", "not built yet; run `aenvd setup`")
        yield from (_program(tool, "fail") for tool in _BUILD_TOOLS)
        if not Path("/usr/include/liburing.h").exists():
            yield Finding("fail", "liburing", "its headers are missing; run `apt-get install liburing-dev`")
    try:
        listen(config.api_addr).close()
        yield Finding("ok", "address", f"{config.api_addr} is free")
    except SetupError as error:
        yield Finding("warn", "address", f"unless aenvd is running already, it {error}")
