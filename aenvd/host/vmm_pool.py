"""Prepares VMMs ahead of need, each with its network slot, jail and cgroup, but no disks or memory yet."""

import math
import secrets
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path
from typing import NamedTuple

from attrs import frozen

from aenvd import metrics
from aenvd._util.files import MIB, storage_errors
from aenvd._util.pools import Pool, PoolBounds, Pools
from aenvd.config.schema import Config
from aenvd.host.staging import IN_MEMORY, ON_DISK, Staging
from aenvd.vm.net.network import NodeNetwork, Slot
from aenvd.vm.vmm.cgroups import Cgroups, Limits
from aenvd.vm.vmm.interface import LaunchedVmm, Vmm, VmShape
from aenvd.vm.vmm.jail import Jail, open_jail


def part_pool_bounds(config: Config, enabled: bool) -> PoolBounds:
    """The size bounds for one process's pool of network slots, VMMs or ublk devices."""
    limit = math.ceil(config.pool.high_watermark / config.max_runners) if enabled else 0
    return PoolBounds(config.pool.low_watermark, limit, limit)


class VmmPoolKey(NamedTuple):
    """What is fixed when a VMM is launched. A restore may take any prepared VMM that has an equal key."""

    vmm: Vmm
    shape: VmShape


@frozen
class PreparedVmm:
    """A jail in a network slot. `launched` is a VMM that waits for files to restore, or None for a boot."""

    slot: Slot
    jail: Jail
    launched: LaunchedVmm | None = None


class VmmPool:
    """Hands out prepared VMMs through `for_restore` and `for_boot`. `jails` has every jail that exists."""

    def __init__(
        self,
        config: Config,
        runtime: Path,
        launcher: Path,
        network: NodeNetwork,
        staging: Staging,
        cgroups: Cgroups,
        pools: Pools,
    ) -> None:
        self.jails: set[Jail] = set()
        self._config, self._runtime, self._launcher = config, runtime, launcher
        self._staging, self._cgroups = staging, cgroups
        self._slots: Pool[None, Slot] = Pool(
            pools,
            "slots",
            part_pool_bounds(config, config.pool.network.maintenance_enabled),
            lambda _: network.slot(),
        )
        self._launched: Pool[VmmPoolKey, PreparedVmm] = Pool(
            pools,
            "vmms",
            part_pool_bounds(config, config.pool.firecracker.enabled),
            self._launch,
            lambda prepared: prepared.jail.is_alive,
        )
        self.for_restore = self._launched.acquire

    def _limits(self, key: VmmPoolKey) -> Limits:
        extra, memory = self._config.cgroup, key.shape.memory_mib * MIB
        # A diff that a VMM writes to a tmpfs is charged to the VMM's cgroup, so the limit must allow for it.
        diff = self._staging.max_in_memory(memory) if key.vmm.writes_diffs else 0
        return Limits(
            key.shape.vcpus + extra.extra_cpus,
            memory + memory // 128 + diff + extra.extra_memory_mib * MIB,  # page tables grow with the guest
            key.shape.vcpus + extra.extra_tasks,
        )

    async def remove_leftovers(self) -> None:
        """Remove the cgroups and folders that could not be removed when their VMMs ended."""
        self._cgroups.remove_leftovers()
        await self._staging.remove_leftovers()

    @asynccontextmanager
    async def for_boot(self, key: VmmPoolKey) -> AsyncIterator[PreparedVmm]:
        """Prepare a slot, a cgroup and a jail, but no VMM: for a boot, its launch needs kernel arguments."""
        name = secrets.token_hex(6)
        async with AsyncExitStack() as cleanup:
            with metrics.phase("network"):
                slot = await cleanup.enter_async_context(self._slots.acquire(None))
            entrances = cleanup.enter_context(self._cgroups.limited(name, self._limits(key)))
            cleanup.callback(self._staging.note_leftovers, self._runtime / name, self._staging.folder / name)
            jail = await cleanup.enter_async_context(
                open_jail(self._runtime / name, key.vmm.program, self._launcher, slot.uid, slot.fd)
            )
            jail.join_cgroups(entrances)
            with storage_errors("furnish a jail"):
                jail.add_output_folder(IN_MEMORY)
                jail.add_output_folder(ON_DISK, self._staging.folder / name)
            self.jails.add(jail)
            cleanup.callback(self.jails.remove, jail)
            yield PreparedVmm(slot, jail)

    @asynccontextmanager
    async def _launch(self, key: VmmPoolKey) -> AsyncIterator[PreparedVmm]:
        async with self.for_boot(key) as prepared:
            with metrics.phase("launch"):
                launched = await key.vmm.launch(key.shape, prepared.jail, None)
            yield PreparedVmm(prepared.slot, prepared.jail, launched)
