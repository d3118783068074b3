"""Turns exceptions into HTTP and Connect error replies.

This is the only module that maps errors to statuses, except that `proxy/refusals.py` has the replies that the
server sends before it has read a request.
"""

import errno
import re

from attrs import frozen
from werkzeug.exceptions import HTTPException

from aenvd import errors
from aenvd.api.formatting import printable
from aenvd.log import log
from aenvd.proxy.exchange import Exchange, Handler
from aenvd.vm.agent_client.link import GuestOsError

# The HTTP status and the Connect code of each type of error. The first match wins, so a subclass must come
# before its base.
_BY_TYPE: dict[type[Exception], tuple[int, str]] = {
    errors.TooLarge: (413, "invalid_argument"),
    errors.InvalidRequest: (400, "invalid_argument"),
    errors.Unauthenticated: (401, "unauthenticated"),
    errors.Forbidden: (403, "permission_denied"),
    errors.NotFound: (404, "not_found"),
    errors.AlreadyExists: (409, "already_exists"),
    errors.Conflict: (409, "failed_precondition"),
    errors.DeadlineExceeded: (504, "deadline_exceeded"),
    # Not 502 or 503: the Harbor harness retries a create after those, whatever the headers say.
    errors.OutcomeUnknown: (504, "unavailable"),
    errors.OutputDropped: (410, "data_loss"),
    errors.Unavailable: (503, "unavailable"),
    errors.AtCapacity: (429, "resource_exhausted"),
    errors.QuotaExceeded: (429, "resource_exhausted"),
    errors.NodeBusy: (429, "resource_exhausted"),
    errors.NodeStalled: (502, "unavailable"),
    errors.HookFailed: (502, "unavailable"),
    errors.DiskFull: (507, "resource_exhausted"),
    errors.RegistryDown: (502, "unavailable"),
    errors.GuestGone: (502, "unavailable"),
    errors.GuestError: (502, "unavailable"),
    errors.AenvError: (500, "internal"),
}
# The HTTP status and the Connect code for a system call that failed in a guest, by the errno's name.
_BY_ERRNO = {
    (404, "not_found"): "ENOENT ESRCH",
    (409, "already_exists"): "EEXIST",
    (409, "failed_precondition"): "EPIPE EBUSY ETXTBSY",
    (403, "permission_denied"): "EACCES EPERM EROFS",
    (507, "resource_exhausted"): "ENOSPC EDQUOT",
    (429, "resource_exhausted"): "ENOMEM EAGAIN EMFILE ENFILE",
    (400, "invalid_argument"): "EINVAL ENOTDIR EISDIR ENAMETOOLONG ELOOP E2BIG ENOTTY ENOTEMPTY EXDEV ERANGE",
}
_CREATE_PATHS = re.compile(r"(/v2)?/sandboxes(-cold|/[^/]+/(fork|recover))?")
_CODES_BY_STATUS = {404: "unimplemented", 405: "unimplemented", 415: "unimplemented", 501: "unimplemented"}


@frozen
class ErrorReply:
    """An error as a client will see it. `code` is Connect's code, and `reason` is sent as `error_code`."""

    status: int
    code: str
    message: str
    reason: str | None = None

    @property
    def headers(self) -> dict[str, str]:
        if self.reason == "idempotency_in_progress":
            return {"Retry-After": "1", "Should-Retry": "true"}
        # An SDK's retries share one timeout, which would expire during a second wait in the start queue.
        if self.reason == errors.NodeBusy.REASON:
            return {"Retry-After": "1", "Should-Retry": "false"}
        # E2B's SDKs retry most 5xx replies unless told not to, which could make a second snapshot or fork.
        return {"Retry-After": "1"} if self.status in (429, 503) else {"Should-Retry": "false"}

    def as_http(self) -> dict[str, object]:
        reason = {"error_code": self.reason} if self.reason else {}
        return {"code": self.status, "message": self.message, **reason}

    def as_connect(self) -> dict[str, object]:
        return {"code": self.code, "message": self.message}


def failure_for(error: Exception) -> ErrorReply:
    """Choose the reply for an exception, and log the exception if the fault is the node's."""
    if isinstance(error, HTTPException):
        status = error.code or 500
        return ErrorReply(status, _CODES_BY_STATUS.get(status, "unknown"), error.description or error.name)
    if errors.is_shortage(error):
        is_full = getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT)
        what = getattr(error, "strerror", None) or str(error) or "out of memory"
        error = (errors.DiskFull if is_full else errors.AenvError)(
            f"the node ran short of a resource: {what}"
        )
    if not isinstance(error, errors.AenvError):
        log.error("request failed", exc_info=error)
        return ErrorReply(
            500, "internal", f"internal error ({type(error).__name__}); the daemon's log has more"
        )
    status, code = next(reply for kind, reply in _BY_TYPE.items() if isinstance(error, kind))
    if isinstance(error, GuestOsError):
        name = errno.errorcode[error.errno]
        status, code = next(
            (reply for reply, names in _BY_ERRNO.items() if name in names.split()), (status, code)
        )
    elif status in (500, 507):
        log.error("request failed", error=str(error))
    return ErrorReply(status, code, printable(str(error)), error.reason)


def log_if_create(method: str, path: str, failure: ErrorReply) -> None:
    """Log a failed create or fork, even a client's error (except 401): harnesses often discard the reply."""
    if method == "POST" and failure.status != 401 and _CREATE_PATHS.fullmatch(path):
        log.warning("create failed", status=failure.status, error=failure.message)


async def reply_with_failure(exchange: Exchange, error: Exception, *, named_code: bool = False) -> None:
    """Send the reply for `error`. If a reply has already started, send nothing: its connection will be cut.

    With `named_code`, the body's `code` is Connect's name for the error instead of the HTTP status.
    """
    failure = failure_for(error)
    log_if_create(exchange.method, exchange.path, failure)
    if not exchange.started:
        content = failure.as_connect() if named_code else failure.as_http()
        await exchange.reply(failure.status, content, failure.headers)


async def reply_sandbox_gone(exchange: Exchange, id: str, message: str = errors.SANDBOX_NOT_FOUND) -> None:
    """Send the 502 that tells E2B's clients that a sandbox is not running.

    If a reply has already started, its connection is cut instead. The client then gets this 502 from /health.
    """
    if not exchange.started:
        await exchange.reply(502, {"code": 502, "message": message, "sandboxId": id})


def answering_failures(handler: Handler) -> Handler:
    """Wrap a handler so that any exception that it raises is sent to the client as an error reply."""

    async def handle(exchange: Exchange) -> None:
        try:
            await handler(exchange)
        except Exception as error:
            await reply_with_failure(exchange, error)

    return handle
