"""Whom the client blames for each error that the server can send. A trainer scores only the guest's."""

import errno

import httpx
import pytest

from aenvd import errors
from aenvd.api.failures import failure_for
from aenvd.client.errors import PlatformError, error_for
from aenvd.sandbox.states import Cause
from aenvd.vm.agent_client.link import GuestOsError

_HOST_CRASHES = (Cause.HOST_OOM, Cause.VMM_CRASH, Cause.STORAGE, Cause.NODE_LOST, Cause.POWER_LOSS)


@pytest.mark.parametrize(
    "error, is_platform_fault",
    [
        (OSError(errno.ENOSPC, "No space left on device"), True),
        (errors.DiskFull("full"), True),
        (errors.RegistryDown("down"), True),
        (errors.HookFailed("refused"), True),
        *((errors.GuestGone("gone", reason=cause), True) for cause in _HOST_CRASHES),
        (errors.GuestGone("gone", reason=Cause.GUEST_PANIC), False),
        (errors.GuestGone("gone", reason=Cause.GUEST_SHUTDOWN), False),
        (errors.GuestError("stalled"), False),
        (GuestOsError(errno.ENOSPC, "/file"), False),
    ],
)
def test_a_host_fault_is_a_platform_error_whatever_its_status(error, is_platform_fault):
    reply = failure_for(error)
    raised = error_for(httpx.Response(reply.status, json=reply.as_http()))
    assert isinstance(raised, PlatformError) == is_platform_fault
