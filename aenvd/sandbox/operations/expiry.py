"""What happens when a sandbox's timeout or a paused sandbox's retention ends."""

from aenvd._util.clock import now
from aenvd.errors import GuestError, NodeStalled, Unavailable
from aenvd.sandbox.model import Stop
from aenvd.sandbox.operations.capture import capture_and_stop, paused_record, save_with_pause_checkpoint
from aenvd.sandbox.operations.kill import delete
from aenvd.sandbox.sandbox import Sandbox
from aenvd.sandbox.states import Cause, State, Status


async def expire_running(sandbox: Sandbox) -> None:
    """Pause or kill a running sandbox, unless its timeout was extended while this waited for the lock."""
    async with sandbox.transition():
        instance, options = sandbox.instances.active, sandbox.record.options
        if not instance or not instance.timer.expired:
            return
        if options.on_expiry == "kill":
            await delete(sandbox, Cause.EXPIRED)
            return
        # A guest that does not answer cannot sync its files, so keep its memory, which has the writes.
        memory = options.expiry_keeps_memory or not await _agent_answers(sandbox)
        await capture_and_stop(sandbox, Cause.EXPIRED, memory=memory)


async def _agent_answers(sandbox: Sandbox) -> bool:
    try:
        await sandbox.instances.current.ping()
    except (Unavailable, GuestError, NodeStalled):
        return False
    return True


async def expire_stopped(sandbox: Sandbox) -> None:
    """Delete a paused sandbox whose retention has ended, or apply the timeout of a suspended one."""
    if sandbox.is_in_transition:  # waiting would delay other sandboxes, and the next check will try again
        return
    async with sandbox.transition():
        record = sandbox.record
        if not record.due_at or record.due_at > now():
            return
        if record.state is not State.SUSPENDED:
            await delete(sandbox, Cause.RETENTION)
        elif record.options.on_expiry == "kill":
            await delete(sandbox, Cause.EXPIRED)
        else:
            paused = paused_record(sandbox, record, Cause.EXPIRED)
            await save_with_pause_checkpoint(sandbox, paused, Stop(Cause.EXPIRED, Status.PAUSED))
