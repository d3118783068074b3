"""The client's exceptions. The type says whose fault it is. All can be pickled, to pass between workers."""

from collections.abc import Mapping
from typing import Any

import httpx

from aenvd.client.records import Run

# With these, the server says that it lost track of a request.
_UNSETTLED_CODES = ("outcome_unknown", "idempotency_outcome_unknown", "idempotency_in_progress")
# A guest can bring about aenvd's 502, 504 and 507, by stalling its agent or filling its disk, but not these.
_HOST_FAULT_CODES = ("node_disk_full", "node_stalled", "registry_unavailable", "hook_failed")
# The causes of crashes that are not the guest's doing. A request that one cuts off has it as its code.
_HOST_CRASH_CODES = ("host_oom", "vmm_crash", "storage", "node_lost", "power_loss")


class ApiError(Exception):
    """A request failed. `status` is the HTTP status, and `code` is the reply's `error_code`."""

    def __init__(self, status: int, message: str, code: str | None = None) -> None:
        super().__init__(f"{status}: {message}" if status else message)
        self.status, self.message, self.code = status, message, code

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.status, self.message, self.code), vars(self)


class ForkError(ApiError):
    """Some children of a fork did not start. `started` has the IDs of the others, for the caller to kill."""

    started: list[str]


class PlatformError(ApiError):
    """The server or the network failed. Neither the caller nor the guest is to blame."""


class _PlatformForkError(ForkError, PlatformError):
    """A ForkError for which the platform is to blame, as when there was no room for a child."""


class Unreachable(PlatformError):
    """No reply came, so `status` is 0. `code` is `outcome_unknown` if the request may have taken effect."""


class NodeLost(PlatformError):
    """The sandbox's node does not answer the gateway. `recover` can bring the sandbox back on another."""


class StillPaused(Exception):
    """Nobody resumed the sandbox of a run that was waited for. After a resume, `wait(error.run)` goes on."""

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self.run = run

    def __str__(self) -> str:
        run = self.run
        return f"run {run.id} cannot end while sandbox {run.sandbox_id} is paused ({run.cause})"


def _is_platform_fault(status: int, code: str | None) -> bool:
    return status in (429, 500, 503) or code in (*_UNSETTLED_CODES, *_HOST_FAULT_CODES, *_HOST_CRASH_CODES)


def fork_error(failure: Mapping[str, Any], started: list[str]) -> ForkError:
    """The exception for a child that did not start. `failure` is its `error` in the fork's reply."""
    status, code = failure["code"], failure.get("error_code")
    kind = _PlatformForkError if _is_platform_fault(status, code) else ForkError
    error = kind(status, failure["message"], code)
    error.started = started
    return error


def error_for(response: httpx.Response) -> ApiError:
    status = response.status_code
    try:
        body = response.json()
        message, code = str(body["message"]), body.get("error_code")
    except (ValueError, TypeError, KeyError):  # the reply is from something in front of aenvd
        kind = PlatformError if status == 429 or status >= 500 else ApiError
        return kind(status, response.text[:200] or response.reason_phrase)
    if code == "node_unreachable":
        return NodeLost(status, message, code)
    return (PlatformError if _is_platform_fault(status, code) else ApiError)(status, message, code)
