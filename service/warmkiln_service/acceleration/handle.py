"""Puts engines into one pipeline, and takes them out again."""

import os
import threading
import weakref
from collections.abc import Callable, Mapping
from functools import partial, wraps
from typing import Any

from torch import nn

from warmkiln.errors import InvalidArgumentError
from warmkiln.v1.engine_pb2 import EngineUse
from warmkiln_service.acceleration.engine_table import EngineTable
from warmkiln_service.acceleration.forward import Common, EngineForward
from warmkiln_service.acceleration.layers import CodeWalks
from warmkiln_service.acceleration.reports import Reports
from warmkiln_service.acceleration.settings import read_settings
from warmkiln_service.acceleration.targets import Unplanned, targets_of

_PLAIN_CLASS = "_warmkiln_plain_class"


class Handle:
    def __init__(self, pipeline: object, wait: bool, given: Mapping[str, object]) -> None:
        found = targets_of(pipeline)
        settings = read_settings(given, os.environ)
        if not (targets := [each for each in found if each.component in settings.components]):
            raise InvalidArgumentError(
                f"this {type(pipeline).__name__} has no transformer, UNet or VAE among components: "
                "load its models first",
                field="pipeline",
            )
        is_bare = isinstance(pipeline, nn.Module)
        self._pipeline = pipeline
        unplanned = Unplanned(pipeline, targets, settings.components)
        self._reports = Reports(is_bare, unplanned.targets)
        self._table = EngineTable(settings, wait, self._reports.warn)
        shared = Common(self._table, self._reports, CodeWalks(), os.getpid())
        self._close = weakref.finalize(shared, _close, self._table, self._reports, shared.process)
        # By `atexit`, Python has shut down the thread pools that ending a build needs.
        threading._register_atexit(self._close)  # type: ignore[attr-defined]
        # Weakly, so that a script can free a model.
        self._forwards = weakref.WeakSet(EngineForward(each, shared) for each in targets)
        self._class = None if is_bare else _mark_calls(pipeline, self._reports.begin_call)

    @property
    def engines(self) -> list[EngineUse]:
        return self._reports.engines()

    def wait(self) -> None:
        self._table.wait()

    def remove(self) -> None:
        while self._forwards:
            self._forwards.pop().remove()
        if type(self._pipeline) is self._class:
            self._pipeline.__class__ = getattr(self._class, _PLAIN_CLASS)
        self._close()


def _close(table: EngineTable, reports: Reports, process: int) -> None:
    if process == os.getpid() and (dropped := table.close()):  # a fork has none of its threads
        reports.warn(
            f"the build of {' and of '.join(dropped)} was dropped before it ended. "
            "To finish it, pass wait=True to accelerate, or call the handle's wait()"
        )


def _mark_calls(pipeline: Any, begin: Callable[[], None]) -> type:
    """Python looks `__call__` up on the class, so this pipeline alone gets a subclass."""
    plain = getattr(pipeline, _PLAIN_CLASS, type(pipeline))

    @wraps(plain.__call__)
    def call(self: object, *arguments: object, **keywords: object) -> object:
        begin()
        return plain.__call__(self, *arguments, **keywords)

    def as_a_plain_one(self: object, protocol: int) -> object:
        return partial(object.__new__, plain), (), vars(self)

    members = {"__call__": call, "__reduce_ex__": as_a_plain_one, _PLAIN_CLASS: plain}
    named = {"__module__": plain.__module__, "__qualname__": plain.__qualname__}
    marked = type(plain.__name__, (plain,), members | named)
    object.__setattr__(pipeline, "__class__", marked)
    return marked
