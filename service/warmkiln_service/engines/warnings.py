"""Warnings for a caller, such as that the cache is down. Each call has one collector for them.

A lookup or a build that callers share has its own collector. Its result carries the warnings, and
each caller that waited for it repeats them.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field


@dataclass(frozen=True)
class _Collector:
    on_warning: Callable[[str], None]
    texts: list[str] = field(default_factory=list)


_COLLECTOR: ContextVar[_Collector | None] = ContextVar("warnings", default=None)


@contextmanager
def collect_warnings(on_warning: Callable[[str], None] = lambda text: None) -> Iterator[None]:
    """A task inherits its creator's collector, so one that outlives the call must start its own."""
    token = _COLLECTOR.set(_Collector(on_warning))
    try:
        yield
    finally:
        _COLLECTOR.reset(token)


def warn(text: str) -> None:
    """Each text is collected once. Work that no caller asked for has no collector."""
    if (collector := _COLLECTOR.get()) and text not in collector.texts:
        collector.texts.append(text)
        collector.on_warning(text)


def collected_warnings() -> tuple[str, ...]:
    return tuple(collector.texts) if (collector := _COLLECTOR.get()) else ()
