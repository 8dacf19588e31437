"""Log lines, as text or as JSON. `extra=fields(...)` adds fields, and the call's ids are added."""

import json
import logging
import re
from datetime import UTC, datetime

from opentelemetry.trace import format_trace_id, get_current_span

from warmkiln.context import origin

_PLAIN = re.compile(r"[A-Za-z0-9_./:,-]+")


def fields(**values: object) -> dict[str, object]:
    return {"warmkiln_fields": values}


class TextFormatter(logging.Formatter):
    def __init__(self) -> None:
        super().__init__("%(asctime)s %(levelname)s %(message)s")

    def formatMessage(self, record: logging.LogRecord) -> str:
        pairs = (f" {name}={_word(value)}" for name, value in _fields_of(record).items())
        # Only a record's first line starts at the margin, so no text can pass for another record.
        return (super().formatMessage(record) + "".join(pairs)).replace("\n", "\n  ")


class JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        entry = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
            **_fields_of(record),
        }
        if record.exc_info:
            entry["exception"] = self.formatException(record.exc_info)
        return json.dumps(entry, default=str)


def start_logging(level: str, form: str = "text") -> None:
    """For a command's own process: our messages at `level`, and libraries' warnings."""
    handler = logging.StreamHandler()
    handler.setFormatter(JsonFormatter() if form == "json" else TextFormatter())
    logging.basicConfig(handlers=[handler], level=logging.WARNING)
    logging.captureWarnings(True)
    for package in ("warmkiln_hosting", "warmkiln_cache", "warmkiln_service"):
        logging.getLogger(package).setLevel(level.upper())


def _fields_of(record: logging.LogRecord) -> dict[str, object]:
    trace = get_current_span().get_span_context()
    ids = {
        "request_id": origin().request_id,
        "caller": origin().caller,
        "trace_id": format_trace_id(trace.trace_id) if trace.is_valid else "",
    }
    given = {**getattr(record, "warmkiln_fields", {}), **ids}
    return {name: value for name, value in given.items() if value != ""}


def _word(value: object) -> str:
    is_plain = isinstance(value, str) and _PLAIN.fullmatch(value)
    return str(value) if is_plain else json.dumps(value, default=str, separators=(",", ":"))
