"""Which hosts may restore each other's memory images."""

import platform
from pathlib import Path
from types import SimpleNamespace

from aenvd.sandbox.template.memory_images import memory_image_key
from aenvd.vm.vmm.firecracker import Firecracker
from aenvd.vm.vmm.interface import kvm_traits

HOST = SimpleNamespace(
    kit=SimpleNamespace(id="kit"), config=SimpleNamespace(machine=SimpleNamespace(kernel_args=""))
)
DISK = SimpleNamespace(id="disk", vcpus=1, memory_mib=256)
FIRECRACKER = Firecracker(Path("firecracker"), Path("jailer"), (1, 16, 1), Path("mapper"))


def test_another_host_kernel_or_hypervisor_gets_its_own_memory_image(monkeypatch):
    def key(release, module):
        with monkeypatch.context() as patch:
            patch.setattr(platform, "release", lambda: release)
            patch.setattr(Path, "exists", lambda path: path == Path("/sys/module", module))
            kvm_traits.cache_clear()
            try:
                return memory_image_key(HOST, FIRECRACKER, DISK)
            finally:
                kvm_traits.cache_clear()

    usual = key("6.12.0", "kvm_amd")
    assert key("6.12.0", "kvm_amd") == usual
    assert key("6.18.0", "kvm_amd") != usual
    assert key("6.12.0", "kvm_pvm") != usual
