"""What every VMM offers. A VM is handed paths, and knows nothing of layers."""

import platform
from abc import ABC, abstractmethod
from contextlib import AbstractAsyncContextManager
from pathlib import Path
from typing import Protocol

from attrs import frozen

from aenvd.config import VmmName
from aenvd.vm.addresses import AGENT_PORT, LINK_NIC, PUBLIC_NIC
from aenvd.vm.jail import Jail

IS_X86 = platform.machine() == "x86_64"


@frozen
class Boot:
    kernel: Path
    initrd: Path
    runs_init: bool = False
    extra_arguments: str = ""


@frozen
class Restore:
    memory: Path  # mapped privately, so it is never written
    device_state: bytes


@frozen
class Drive:
    path: Path
    read_only: bool = False


@frozen
class VmSpec:
    vcpus: int
    memory_mib: int
    drives: tuple[Drive, ...]  # the guest sees them in this order: root, kernel modules, any others
    start: Boot | Restore


def kernel_arguments(boot: Boot, *extra: str) -> str:
    # A panic or a reboot ends the VMM. Huge pages would turn a small write into 2 MiB of snapshot.
    common = "quiet panic=-1 transparent_hugepage=madvise raid=noautodetect"
    agent = f"{PUBLIC_NIC.guest} {PUBLIC_NIC.host} {LINK_NIC.guest} {AGENT_PORT}"
    return " ".join([common, *extra, boot.extra_arguments, "--", agent, *["init"] * boot.runs_init])


class Machine(ABC):
    """A running VM. Its methods raise VmError."""

    @abstractmethod
    async def pause(self) -> None:
        """Stop the vCPUs."""

    @abstractmethod
    async def resume(self) -> None: ...

    @abstractmethod
    async def save(self, memory_file: str, state_file: str) -> None:
        """Write the device state, and a sparse file of the pages changed since the last save or the start.

        The VM must be paused. The paths are inside the jail. After a success the caller must keep the
        pages, as they are not written again. After a failure the next save makes up for it.
        """

    @abstractmethod
    def save_estimate(self) -> int:
        """Roughly the most that `save` could write now, in bytes."""

    @abstractmethod
    async def set_balloon(self, mib: int) -> None:
        """Ask the guest to hand this much of its memory back to the host."""

    @abstractmethod
    async def balloon(self) -> int:
        """How many MiB the guest has handed back so far."""


class Vmm(Protocol):
    @property
    def name(self) -> VmmName: ...

    @property
    def build(self) -> str:
        """Equal for two VMMs only if each can load what the other saved."""

    @property
    def program(self) -> Path: ...

    def run(self, spec: VmSpec, jail: Jail) -> AbstractAsyncContextManager[Machine]:
        """The guest runs for the length of the block. If its VMM ends first, the block raises VmmExited."""
