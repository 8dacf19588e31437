"""What both services record of every call: a span, a timing and a line in the log."""

import asyncio
import logging
import re
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import grpc
from opentelemetry import context as tracing
from opentelemetry import propagate
from opentelemetry.trace import SpanKind, StatusCode, Tracer
from prometheus_client import CollectorRegistry, Gauge, Histogram
from prometheus_client.registry import Collector

from warmkiln.context import Origin, span, working_for
from warmkiln.errors import WarmkilnError
from warmkiln.transport import REQUEST_ID_HEADER
from warmkiln_hosting.logs import fields

log = logging.getLogger(__name__)

REQUEST_ID = re.compile(r"[ -~]{1,128}")
SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2, 4, 8, 15, 30, 60, 120, 300, 900, 3600)
_CLOCK_SLACK = 0.05  # a caller's own timer can cancel a call just before the server's does
_MAY_QUOTE_A_PROMPT = grpc.StatusCode.INVALID_ARGUMENT, grpc.StatusCode.NOT_FOUND


@dataclass
class Ending:
    code: grpc.StatusCode = grpc.StatusCode.OK
    error: WarmkilnError | None = None


class Telemetry:
    """One for a process's servers. It touches neither library's global state."""

    def __init__(self, log_prompts: bool = False) -> None:
        self.registry = registry = CollectorRegistry()
        self.tracer: Tracer | None = None
        self.name_caller: Callable[[Any], str] = lambda context: ""
        self._log_prompts = log_prompts
        labels = "service", "method", "caller"
        self._open = Gauge("warmkiln_calls_open", "Calls under way", labels, registry=registry)
        self._seconds = Histogram(
            "warmkiln_call_seconds",
            "Calls that have ended",
            (*labels, "code"),
            buckets=SECONDS,
            registry=registry,
        )

    @contextmanager
    def collecting(self, collector: Collector) -> Iterator[None]:
        self.registry.register(collector)
        try:
            yield
        finally:
            self.registry.unregister(collector)

    @contextmanager
    def call(self, path: str, context: Any) -> Iterator[Ending]:
        headers = dict(context.invocation_metadata() or ())
        ending = Ending()
        service, _, method = path.removeprefix("/").partition("/")
        given = headers.get(REQUEST_ID_HEADER, "")
        started = time.perf_counter()
        identifier = given if REQUEST_ID.fullmatch(given) else uuid.uuid4().hex
        caller = self.name_caller(context)
        with (
            working_for(Origin(identifier, self.tracer, caller)),
            _inside(propagate.extract(headers)),
            span(f"{service}/{method}", SpanKind.SERVER) as current,
            self._open.labels(service, method, caller).track_inprogress(),
        ):
            try:
                yield ending
            except asyncio.CancelledError:
                left = context.time_remaining()
                is_late = left is not None and left < _CLOCK_SLACK
                ending.code = grpc.StatusCode["DEADLINE_EXCEEDED" if is_late else "CANCELLED"]
                raise
            finally:
                code = ending.code.name
                seconds = time.perf_counter() - started
                self._seconds.labels(service, method, caller, code).observe(seconds)
                facts = {"rpc.service": service, "rpc.method": method, "request_id": identifier}
                facts |= {"warmkiln.caller": caller} if caller else {}
                number = ending.code.value[0]
                current.set_attributes(
                    {**facts, "rpc.system": "grpc", "rpc.grpc.status_code": number}
                )
                if number:
                    current.set_status(StatusCode.ERROR, code)
                self._log(method, ending, seconds)

    def _log(self, method: str, ending: Ending, seconds: float) -> None:
        error = ending.error
        facts = {"code": ending.code.name, "seconds": round(seconds, 4)}
        if error:
            is_private = error.code in _MAY_QUOTE_A_PROMPT or error.field == "prompt"
            shown = "" if is_private and not self._log_prompts else str(error)
            facts |= {"field": error.field, "error": shown}
        # A server that is turning callers away has no time to write each one down.
        is_routine = ending.code is grpc.StatusCode.OK or (error and error.retry_after)
        stopped_watching = (method, ending.code) == ("AcquireBuild", grpc.StatusCode.CANCELLED)
        level = logging.DEBUG if is_routine or stopped_watching else logging.INFO
        log.log(level, "%s ended", method, extra=fields(**facts))


@contextmanager
def _inside(trace: tracing.Context) -> Iterator[None]:
    earlier = tracing.attach(trace)
    try:
        yield
    finally:
        tracing.detach(earlier)
