"""The errors that aenvd raises on purpose. The type says whose fault it is, and the text says what to do."""

import errno
from typing import ClassVar

# E2B's clients recognise a missing sandbox by these exact words.
SANDBOX_NOT_FOUND = "The sandbox was not found"

_SHORTAGE_ERRNOS = ("EMFILE", "ENFILE", "ENOMEM", "ENOBUFS", "ENOSPC", "EDQUOT", "EAGAIN")
_NO_THREAD = "can't start new thread"  # Python raises a plain RuntimeError, with this text


class AenvError(Exception):
    """The base of aenvd's errors.

    `reason` is a stable code for programs to match on, where the type alone does not say enough. A class's
    `REASON` is the default.
    """

    REASON: ClassVar[str | None] = None

    def __init__(self, message: str, *, reason: str | None = None) -> None:
        super().__init__(message)
        self.reason = reason or self.REASON


class SetupError(AenvError):
    """The operator's fault: a prerequisite is missing, or the configuration is wrong."""


class InvalidRequest(AenvError):
    """The caller's fault: the input is malformed, or asks for something unsupported."""


class TooLarge(InvalidRequest):
    """The caller's fault: the input exceeds a documented limit."""


class ImageError(InvalidRequest):
    """The caller's fault: an image or an archive is missing, unreachable or malformed."""


class StepFailed(InvalidRequest):
    """The caller's fault: a template's build step, start command or ready command failed."""


class StartFailed(StepFailed):
    """The caller's fault: a start command ended in failure, or its ready command never passed."""


class Unauthenticated(AenvError):
    """The caller's fault: a key, token or user is missing or wrong."""


class Forbidden(AenvError):
    """The caller's fault: its key may not do this, or the sandbox's owner has not given it access."""


class NotFound(AenvError):
    """The caller's fault: the request names something that does not exist."""


class Conflict(AenvError):
    """The caller's fault: the request's target is in a state that does not allow the request."""


class AlreadyExists(Conflict):
    """The caller's fault: the request would create something that exists already."""


class DeadlineExceeded(AenvError):
    """The time limit that the caller set has passed."""


class OutputDropped(AenvError):
    """The caller's fault: a command's output was read so slowly that some of it could not be kept."""


class Unavailable(AenvError):
    """aenvd's fault, and temporary: the node is starting, stopping or busy."""


class OutcomeUnknown(Unavailable):
    """aenvd's fault: another node stopped answering, and may or may not have carried out the request."""


class AtCapacity(AenvError):
    """The node cannot start another sandbox: it is full, or is being drained."""


class QuotaExceeded(AenvError):
    """The request would take its team past a quota. Unlike with AtCapacity, no other node would do."""

    REASON_PREFIX = "quota_"


class NodeBusy(AenvError):
    """A sandbox timed out in the node's start queue, and its client has no time left to queue again."""

    REASON: ClassVar[str] = "node_busy"


class NodeStalled(AenvError):
    """The operator's fault: a guest missed a time limit, as it waited for a CPU, a disk or the store."""

    REASON = "node_stalled"


class HookFailed(AenvError):
    """The operator's fault: the operator's extension service refused a hook's call, or did not answer."""

    REASON = "hook_failed"


class StorageError(AenvError):
    """aenvd's fault: stored bytes could not be read or written."""


class RegistryDown(AenvError):
    """An OCI registry's fault, and perhaps temporary."""

    REASON = "registry_unavailable"


class DataLost(StorageError):
    """Data that should be in storage is missing, and trying again will not help."""


class DiskFull(StorageError):
    """The operator's fault: there is no room left on the host. A full disk in a guest is a GuestOsError."""

    REASON = "node_disk_full"


class VmError(AenvError):
    """aenvd's fault: a VMM, or the network around it, failed."""


class LoadFailed(VmError):
    """A VMM could not load saved memory, or the restored guest died before its agent had answered."""


class GuestError(AenvError):
    """The guest's fault: its agent broke the protocol, or did not answer in time."""


class GuestGone(AenvError):
    """The sandbox is not running, or stopped during the request."""


def is_shortage(error: BaseException | None) -> bool:
    """Whether the error means that the host ran out of descriptors, memory, space, processes or threads."""
    if isinstance(error, OSError):
        return errno.errorcode.get(error.errno or 0) in _SHORTAGE_ERRNOS
    return isinstance(error, MemoryError) or (type(error), str(error)) == (RuntimeError, _NO_THREAD)


def not_installed(program: object) -> SetupError:
    return SetupError(f"{program} is not installed; `aenvd doctor` names what is missing, and its package")


def idempotency_mismatch() -> Conflict:
    return Conflict("this idempotency key came with another request", reason="idempotency_request_mismatch")
