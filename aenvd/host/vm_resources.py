"""What a VM takes from the host besides its disks: a network, a VMM, and room for its captures."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from attrs import frozen

from aenvd._util.addresses import split_address
from aenvd._util.pools import Pools
from aenvd.config.schema import Config
from aenvd.host.claim import HostClaim
from aenvd.host.guest_kit import GuestKit
from aenvd.host.staging import Staging
from aenvd.host.vmm_pool import VmmPool
from aenvd.vm.net.network import NodeNetwork, open_network
from aenvd.vm.net.node_policy import NodePolicy


@frozen
class VmResources:
    network: NodeNetwork
    vmm_pool: VmmPool
    staging: Staging


@asynccontextmanager
async def open_vm_resources(
    config: Config, claim: HostClaim, kit: GuestKit, pools: Pools
) -> AsyncIterator[VmResources]:
    resolvers = [split_address(server, 53) for server in config.network.dns_servers]
    policy = NodePolicy(config.network.egress)
    async with open_network(claim.number, policy, resolvers, config.limits) as network:
        staging = Staging(claim.folder.staging, claim.runtime, config.max_runners)
        launcher = kit.folder / "launcher"
        vmm_pool = VmmPool(config, claim.runtime, launcher, network, staging, claim.cgroups, pools)
        yield VmResources(network, vmm_pool, staging)
