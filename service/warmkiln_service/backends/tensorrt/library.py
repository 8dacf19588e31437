"""TensorRT or TensorRT-RTX, which say that they failed only by None or False and a log."""

import importlib
import logging
from collections import deque
from typing import Any, Literal, TypeVar

from pydantic import Field

from warmkiln.errors import BuildFailedError
from warmkiln_service.backends.base import Options

log = logging.getLogger(__name__)

T = TypeVar("T")
Package = Literal["tensorrt", "tensorrt_rtx"]
ENGINE_FILE, TIMINGS_FILE = "engine.plan", "timings.cache"
_KEPT_ERRORS = 5


class TensorRtOptions(Options, frozen=True):
    package: Package | None = None  # by default, the first of them that is installed
    weights: Literal["refit", "inputs"] = "refit"
    optimization_level: int = Field(default=3, ge=0, le=5)


class TensorRtLibrary:
    def __init__(self, package: Package) -> None:
        self.api: Any = importlib.import_module(package)
        self.is_rtx = package == "tensorrt_rtx"
        self._errors: deque[str] = deque(maxlen=_KEPT_ERRORS)
        base = self.api.ILogger
        errors = self._errors

        class Logger(base):  # type: ignore[misc, valid-type]
            def log(self, severity: Any, message: str) -> None:
                if int(severity) <= int(base.Severity.ERROR):
                    errors.append(message)
                elif severity == base.Severity.WARNING:
                    log.warning("TensorRT: %s", message)

        self.logger = Logger()

    def must(self, task: str, result: T | None) -> T:
        if result is None or result is False:
            cause = "; ".join(self._errors) or "it gave no reason"
            self._errors.clear()
            raise BuildFailedError(f"TensorRT could not {task}: {cause}")
        return result
