"""Changes a sandbox's timeout, egress policy, services, retention, durability and extension parameters."""

from collections.abc import Mapping
from datetime import timedelta

from attrs import evolve

from aenvd._util.clock import now
from aenvd.errors import Conflict
from aenvd.host.hooks import ExtensionParams
from aenvd.sandbox.model import DurabilityPolicy, Options, deletion_time
from aenvd.sandbox.operations.capture import save_with_pause_checkpoint
from aenvd.sandbox.operations.start import resume_if_suspended
from aenvd.sandbox.sandbox import Sandbox
from aenvd.sandbox.states import Action, Status
from aenvd.vm.net.policy import Policy


async def save_options(sandbox: Sandbox, options: Options) -> None:
    """The caller must be in a transition."""
    await sandbox.stored.save(evolve(sandbox.record, options=options), flush=True)


async def save_timeout(sandbox: Sandbox, timeout: float, *, may_shorten: bool) -> None:
    """The caller must be in a transition, and the sandbox must be running."""
    end_at = now() + timedelta(seconds=timeout)
    if may_shorten or end_at > sandbox.record.end_at:
        await sandbox.stored.save(evolve(sandbox.record, end_at=end_at))
        sandbox.instances.current.timer.expire_in(timeout)


async def set_timeout(sandbox: Sandbox, timeout: float, *, may_shorten: bool = True) -> None:
    async with sandbox.transition(Action.ADJUST):
        await resume_if_suspended(sandbox)
        await save_timeout(sandbox, timeout, may_shorten=may_shorten)


def check_policy_is(sandbox: Sandbox, expected: Policy) -> None:
    if sandbox.record.options.egress != expected:
        raise Conflict(f"the network policy of sandbox {sandbox.id} has changed", reason="policy_changed")


async def set_policy(sandbox: Sandbox, policy: Policy, *, replacing: Policy | None = None) -> None:
    async with sandbox.transition(Action.CONFIGURE):
        if replacing:
            check_policy_is(sandbox, replacing)
        previous, instance = sandbox.record.options, sandbox.instances.active
        await save_options(sandbox, evolve(previous, egress=policy))
        try:
            if instance:
                await instance.enforce(policy)
        except BaseException:
            await sandbox.stored.force(evolve(sandbox.record, options=previous), None)
            raise


async def set_services(sandbox: Sandbox, services: Mapping[str, int]) -> None:
    async with sandbox.transition(Action.CONFIGURE):
        previous, instance = sandbox.record.options, sandbox.instances.active
        await save_options(sandbox, evolve(previous, services=services))
        try:
            if instance:
                await instance.grant(services, strict=True)
        except BaseException:
            await sandbox.stored.force(evolve(sandbox.record, options=previous), None)
            raise


async def set_retention(sandbox: Sandbox, retention: int) -> None:
    async with sandbox.transition(Action.CONFIGURE):
        record = evolve(sandbox.record, options=evolve(sandbox.record.options, retention=retention))
        if record.status is Status.PAUSED:
            record = evolve(record, delete_at=deletion_time(record.end_at, retention))
        await sandbox.stored.save(record, flush=True)


async def set_durability(sandbox: Sandbox, policy: DurabilityPolicy) -> None:
    async with sandbox.transition(Action.CONFIGURE):
        record = evolve(sandbox.record, options=evolve(sandbox.record.options, durability=policy))
        await save_with_pause_checkpoint(sandbox, record, flush=True)


async def patch_extension(sandbox: Sandbox, patch: ExtensionParams) -> ExtensionParams:
    """Pass `patch` to the operator's extension, and store the parameters that it answers with."""
    async with sandbox.transition(Action.CAPTURE):
        await resume_if_suspended(sandbox)
        params = await sandbox.context.host.hooks.patch(sandbox.id, patch)
        await save_options(sandbox, evolve(sandbox.record.options, extension=params))
        return params
