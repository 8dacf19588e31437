"""Typed errors. A service raises one, `to_status` sends it, and a client raises it again."""

import difflib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, ClassVar

import grpc
from google.protobuf.message import Message
from google.rpc import error_details_pb2 as details
from google.rpc import status_pb2

STATUS_TRAILER = "grpc-status-details-bin"
# Clients drop trailers over 8 KiB. The message travels twice, once percent-encoded.
MAX_MESSAGE_BYTES = 1500


class WarmkilnError(Exception):
    """The base of every error. Its message names the cause and the fix."""

    code: grpc.StatusCode = grpc.StatusCode.INTERNAL
    reason: ClassVar[str] = "INTERNAL"

    def __init__(
        self,
        message: str,
        *,
        field: str = "",
        mismatch: Sequence[str] = (),
        retry_after: float | None = None,
    ) -> None:
        super().__init__(message)
        self.field = field
        self.mismatch = tuple(mismatch)
        self.retry_after = retry_after


class InvalidArgumentError(WarmkilnError):
    """A bad or over-limit value. `field` names it."""

    code = grpc.StatusCode.INVALID_ARGUMENT
    reason = "INVALID_ARGUMENT"


class NotFoundError(WarmkilnError):
    """An unknown name. The message lists the known ones."""

    code = grpc.StatusCode.NOT_FOUND
    reason = "NOT_FOUND"


class AlreadyExistsError(WarmkilnError):
    """An idempotency key belongs to a job with another request."""

    code = grpc.StatusCode.ALREADY_EXISTS
    reason = "ALREADY_EXISTS"


class FailedPreconditionError(WarmkilnError):
    """The server cannot do this as it is set up, so trying again will not help."""

    code = grpc.StatusCode.FAILED_PRECONDITION
    reason = "FAILED_PRECONDITION"


class EngineMissError(FailedPreconditionError):
    """A build was needed under MISS_POLICY_FAIL. `mismatch` names the key fields that differ."""

    reason = "ENGINE_MISS"


class BuildFailedError(FailedPreconditionError):
    """An engine did not build, or did not match eager PyTorch."""

    reason = "BUILD_FAILED"


class ResourceExhaustedError(WarmkilnError):
    """A queue or a disk is full. `retry_after` is in seconds, if waiting can help."""

    code = grpc.StatusCode.RESOURCE_EXHAUSTED
    reason = "RESOURCE_EXHAUSTED"


class UnavailableError(WarmkilnError):
    """The server cannot be reached, or is starting or stopping."""

    code = grpc.StatusCode.UNAVAILABLE
    reason = "UNAVAILABLE"


class DeadlineExceededError(WarmkilnError):
    """The caller's timeout passed."""

    code = grpc.StatusCode.DEADLINE_EXCEEDED
    reason = "DEADLINE_EXCEEDED"


class DataLossError(WarmkilnError):
    """Bytes did not have the size or digest that they should."""

    code = grpc.StatusCode.DATA_LOSS
    reason = "DATA_LOSS"


class AbortedError(WarmkilnError):
    """Someone else got there first: a lease has ended, or an entry has been replaced."""

    code = grpc.StatusCode.ABORTED
    reason = "ABORTED"


class UnauthenticatedError(WarmkilnError):
    """The token is missing or unknown."""

    code = grpc.StatusCode.UNAUTHENTICATED
    reason = "UNAUTHENTICATED"


class PermissionDeniedError(WarmkilnError):
    """The caller's token lacks the right that this needs."""

    code = grpc.StatusCode.PERMISSION_DENIED
    reason = "PERMISSION_DENIED"


class MissingBlobsError(FailedPreconditionError):
    """A manifest names blobs that are not stored."""

    reason = "MISSING_BLOBS"


class UntrustedEntryError(DataLossError):
    """The cache's answer is not a manifest for this key that a trusted key has signed."""

    reason = "UNTRUSTED_ENTRY"


# General types come before their subtypes: a bare status code maps to the first that has it.
_TYPES = (
    InvalidArgumentError,
    NotFoundError,
    AlreadyExistsError,
    FailedPreconditionError,
    EngineMissError,
    BuildFailedError,
    ResourceExhaustedError,
    UnavailableError,
    DeadlineExceededError,
    DataLossError,
    AbortedError,
    UnauthenticatedError,
    PermissionDeniedError,
    MissingBlobsError,
)


def quoted(text: str, limit: int = 80) -> str:
    """Someone's text, made safe for one line of a message or a log."""
    return repr(text if len(text) <= limit else text[:limit] + "...")


def suggestion(given: str, known: Iterable[str]) -> str:
    """The rest of a message about an unknown name."""
    names = list(known)
    close = difflib.get_close_matches(given[:80].lower(), names, n=1)
    listed = ", ".join(names) or "none"
    return (f"did you mean {close[0]!r}? " if close else "") + f"Known: {listed}"


def to_status(error: WarmkilnError) -> Any:
    encoded = str(error).encode(errors="replace")
    if len(encoded) > MAX_MESSAGE_BYTES:
        half = MAX_MESSAGE_BYTES // 2 - 3
        encoded = encoded[:half] + b" ... " + encoded[-half:]
    status = status_pb2.Status(code=error.code.value[0], message=encoded.decode(errors="ignore"))
    for detail in _details_of(error):
        status.details.add().Pack(detail)
    return status


def _details_of(error: WarmkilnError) -> Iterator[Message]:
    facts = {"field": error.field, "mismatch": ",".join(error.mismatch)}
    metadata = {name: value for name, value in facts.items() if value}
    yield details.ErrorInfo(reason=error.reason, domain="warmkiln", metadata=metadata)
    if isinstance(error, InvalidArgumentError):
        violation = {"field": error.field, "description": str(error)[:200]}
        yield details.BadRequest(field_violations=[violation])
    if isinstance(error, NotFoundError):
        yield details.ResourceInfo(resource_type=error.field)
    if error.mismatch:
        violations = [{"type": error.reason, "subject": name} for name in error.mismatch]
        yield details.PreconditionFailure(violations=violations)
    if error.retry_after is not None:
        yield details.RetryInfo(retry_delay=timedelta(seconds=error.retry_after))


@contextmanager
def typed_errors(address: str) -> Iterator[None]:
    try:
        yield
    except grpc.RpcError as failure:
        raise _from_rpc(failure, address) from None


def from_status(status: Any) -> WarmkilnError:
    """The inverse of `to_status`."""
    codes = {each.value[0]: each for each in grpc.StatusCode}
    code = codes.get(status.code, grpc.StatusCode.UNKNOWN)
    return _typed(code, status.message, *_unpacked(status.details))


def _from_rpc(failure: Any, address: str) -> WarmkilnError:
    trailers = failure.trailing_metadata() or ()
    sent = (status_pb2.Status.FromString(v) for name, v in trailers if name == STATUS_TRAILER)
    info, retry = _unpacked(detail for status in sent for detail in status.details)
    code = failure.code()
    message = failure.details()
    if code == grpc.StatusCode.UNAVAILABLE and not info.reason:
        advice = "start the server, or check the address and any TLS settings"
        message = f"cannot reach {address}: {advice} ({message})"
    if code == grpc.StatusCode.INTERNAL and not info.reason:
        # It is not ours, which have a reason. A proxy resets the stream when a server dies.
        code = grpc.StatusCode.UNAVAILABLE
        message = f"the call to {address} was cut ({message})"
    return _typed(code, message, info, retry)


def _unpacked(packed: Iterable[Any]) -> tuple[Any, Any]:
    info = details.ErrorInfo()
    retry = details.RetryInfo()
    for detail in packed:
        detail.Unpack(info)  # each takes only a detail of its own type
        detail.Unpack(retry)
    return info, retry


def _typed(code: grpc.StatusCode, message: str, info: Any, retry: Any) -> WarmkilnError:
    candidates = [kind for kind in _TYPES if kind.reason == info.reason]
    candidates += [kind for kind in _TYPES if kind.code == code]
    error = (candidates[0] if candidates else WarmkilnError)(
        message,
        field=info.metadata.get("field", ""),
        mismatch=[name for name in info.metadata.get("mismatch", "").split(",") if name],
        retry_after=retry.retry_delay.ToTimedelta().total_seconds() or None,
    )
    error.code = code
    return error
