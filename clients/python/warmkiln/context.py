"""Whose work this is: a request id and a trace, which follow a call from service to service."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

from opentelemetry import propagate
from opentelemetry.trace import Span, SpanKind, StatusCode, Tracer
from opentelemetry.trace.span import INVALID_SPAN

from warmkiln.errors import InvalidArgumentError, WarmkilnError
from warmkiln.transport import REQUEST_ID_HEADER, TOKEN, TOKEN_HEADER, TOKEN_RULE

Headers = tuple[tuple[str, str], ...]


class Origin(NamedTuple):
    request_id: str = ""
    tracer: Tracer | None = None
    caller: str = ""


_ORIGIN = ContextVar[Origin]("warmkiln_origin")


def origin() -> Origin:
    return _ORIGIN.get(Origin())


@contextmanager
def working_for(caller: Origin) -> Iterator[None]:
    earlier = _ORIGIN.set(caller)
    try:
        yield
    finally:
        _ORIGIN.reset(earlier)


@contextmanager
def span(name: str, kind: SpanKind = SpanKind.INTERNAL) -> Iterator[Span]:
    """A failure is recorded without its message, which may quote a prompt."""
    if not (tracer := origin().tracer):
        yield INVALID_SPAN
        return
    with tracer.start_as_current_span(
        name, kind=kind, record_exception=False, set_status_on_exception=False
    ) as current:
        try:
            yield current
        except WarmkilnError as error:
            current.set_status(StatusCode.ERROR, error.reason)
            raise


def token_headers(token: str | None) -> Headers:
    if token is not None and not TOKEN.fullmatch(token):
        raise InvalidArgumentError(f"token must be {TOKEN_RULE}", field="token")
    return ((TOKEN_HEADER, f"Bearer {token}"),) if token else ()


def onward_headers() -> Headers:
    identifier = origin().request_id
    headers = {REQUEST_ID_HEADER: identifier} if identifier else {}
    propagate.inject(headers)
    return tuple((name.lower(), value) for name, value in headers.items())
