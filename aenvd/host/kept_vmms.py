"""Keeps a copy of each version of Firecracker that this node has run.

Saved memory resumes only under the major and minor version that saved it, so an upgrade needs the old ones.
"""

import filecmp
import re
import shutil
from pathlib import Path

from attrs import evolve

from aenvd._util.files import replacing, storage_errors
from aenvd.config.schema import Config
from aenvd.vm.vmm.firecracker import Firecracker


def _keep(vmm: Firecracker, folder: Path) -> Firecracker:
    """Copy `vmm` into `folder`, over any other build of the same version. Returns the copy."""
    folder.mkdir(parents=True, exist_ok=True)
    for name, program in (("jailer", vmm.jailer), ("firecracker", vmm.program)):
        if not ((folder / name).exists() and filecmp.cmp(program, folder / name, shallow=False)):
            with replacing(folder / name) as draft:
                shutil.copy(program, draft)
    return evolve(vmm, program=folder / "firecracker", jailer=folder / "jailer")


def with_earlier_versions(vmm: Firecracker, config: Config) -> Firecracker:
    """Keep a copy of `vmm`, and return the copy, with all kept versions in `earlier`. This call blocks.

    The node runs the copy because the installed file can be replaced at any time, and memory that the new
    version saved would then be recorded as the old version's.

    The copies go in the home folder, which survives when a container's image is replaced.
    """
    kept = config.home / "vmms"
    with storage_errors("keep a copy of Firecracker"):
        vmm = _keep(vmm, kept / f"firecracker-v{'.'.join(map(str, vmm.version))}")
    earlier = [
        evolve(
            vmm, program=program, jailer=program.with_name("jailer"), version=tuple(map(int, name.groups()))
        )
        for folder in (kept, config.deps)  # `deps` has the versions that `aenvd setup` downloaded
        for program in folder.glob("firecracker-v*/firecracker")
        if (name := re.fullmatch(r"firecracker-v(\d+)\.(\d+)\.(\d+)", program.parent.name))
    ]
    return evolve(
        vmm, earlier=tuple(sorted(earlier, key=lambda firecracker: firecracker.version, reverse=True))
    )
