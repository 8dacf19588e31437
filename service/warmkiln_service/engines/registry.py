"""The state of a replica's engines. Nothing else changes it.

All of this runs on the event loop and never waits, so it needs no locks.
"""

import errno
import logging
import time
from collections import OrderedDict, deque
from collections.abc import Callable, Container
from dataclasses import replace
from typing import Any, Generic, TypeVar
from weakref import WeakKeyDictionary, WeakValueDictionary

from warmkiln.errors import BuildFailedError
from warmkiln.manifests import Key, nearest_mismatch
from warmkiln.transport import MAX_RETRY_SECONDS
from warmkiln_hosting.error_text import headline
from warmkiln_service.config.settings import Settings
from warmkiln_service.engines.cache.leases import FleetFailureError
from warmkiln_service.engines.entries import (
    Engine,
    EngineEntry,
    EngineMiss,
    EngineOutcome,
    EngineState,
    EngineUse,
    Plan,
)
from warmkiln_service.engines.keys.keyed import SpecT
from warmkiln_service.memory.residency import NoRoomError

log = logging.getLogger(__name__)

T = TypeVar("T", bound=EngineUse[Any] | EngineMiss[Any])
_REMEMBERED_SIZES = 1024
_SETTLED = EngineState.LOADED, EngineState.FAILED, EngineState.MISSING, EngineState.CACHED


class EngineRegistry(Generic[SpecT]):
    def __init__(self, settings: Settings) -> None:
        self._max_engines = settings.max_engines
        self._retry_seconds = settings.build_retry_seconds
        self._cache_is_shared = bool(settings.cache)
        self._entries: OrderedDict[str, EngineEntry[SpecT]] = (
            OrderedDict()
        )  # least recently used first
        self._plans: WeakValueDictionary[str, Plan] = WeakValueDictionary()
        self._served_sizes: WeakKeyDictionary[Any, deque[Key]] = WeakKeyDictionary()

    def entries(self) -> list[EngineEntry[SpecT]]:
        """Any thread may call it."""
        return [each for each in list(self._entries.values()) if each.state != EngineState.MISSING]

    def entry(self, spec: SpecT) -> EngineEntry[SpecT]:
        return self._entries.get(spec.digest) or EngineEntry(spec, EngineState.MISSING)

    def plan(self, spec: SpecT) -> Plan | None:
        """If an engine here has its plan, with any weights."""
        return self._plans.get(spec.plan_digest)

    def loaded(self) -> list[SpecT]:
        return [each.spec for each in self.entries() if each.engine]

    @property
    def is_full(self) -> bool:
        """Whether one more engine would push another out."""
        return len(self.loaded()) >= self._max_engines

    def at_size_of(self, spec: SpecT, found: T) -> T:
        """An engine that serves any size is REBOUND the first time that it meets each."""
        if not spec.sizes:
            return found
        found = replace(found, spec=spec)
        if isinstance(found, EngineMiss) or not found.plan:
            return found
        served = self._served_sizes.get(found.engine)
        if served is None or spec.sizes in served:
            return found
        mismatch = tuple(nearest_mismatch(spec.sizes, reversed(served)))
        served.append(spec.sizes)
        return replace(found, outcome=EngineOutcome.REBOUND, mismatch=mismatch)

    def nearest_mismatch(self, spec: SpecT) -> tuple[str, ...]:
        loaded = (each.spec.key for each in reversed(self._entries.values()) if each.engine)
        peers = (key for key in loaded if key["component"] == spec.key["component"])
        return tuple(nearest_mismatch(spec.key, peers))

    def retry_seconds(self, spec: SpecT) -> int:
        """The wait if it fails now. Each failure doubles it, so a doomed build does not loop."""
        return min(self._retry_seconds << min(self.entry(spec).failures, 20), MAX_RETRY_SECONDS)

    def touch(self, spec: SpecT) -> EngineEntry[SpecT]:
        """Makes it the most recently used. Models that share an engine share the first's spec."""
        entry = self.entry(spec)
        if spec.sizes and entry.state is EngineState.MISSING:  # the size of whoever may build it
            entry = replace(entry, spec=spec)
        self._entries[spec.digest] = entry
        self._entries.move_to_end(spec.digest)
        return entry

    def use(self, spec: SpecT) -> EngineUse[SpecT] | None:
        """None unless it is loaded."""
        if not (engine := self.entry(spec).engine):
            return None
        own = self.touch(spec).spec
        return EngineUse(own, EngineOutcome.LOADED, engine.bound, plan=engine.plan)

    def enter(self, spec: SpecT, state: EngineState) -> None:
        if self.entry(spec).state is not state:
            self._update(spec, state=state, since=time.monotonic())

    def set_mismatch(self, spec: SpecT, fields: tuple[str, ...]) -> None:
        self._update(spec, mismatch=fields)

    def install(
        self, spec: SpecT, engine: Engine, outcome: EngineOutcome, is_published: bool
    ) -> EngineUse[SpecT]:
        self._plans[spec.plan_digest] = engine.plan
        if spec.sizes:
            self._served_sizes[engine.bound] = deque([engine.first_sizes], _REMEMBERED_SIZES)
        self._update(spec, engine=engine, published=is_published, failure="", retry_at=0)
        self.enter(spec, EngineState.LOADED)
        log.info("loaded the engine for %s", spec)
        return EngineUse(
            spec,
            outcome,
            engine.bound,
            mismatch=self.entry(spec).mismatch,
            bind_seconds=engine.bind_seconds,
            plan=engine.plan,
        )

    def set_published(self, spec: SpecT) -> None:
        if spec.digest in self._entries:
            self._update(spec, published=True)

    def fail(self, spec: SpecT, error: Exception) -> None:
        wait = error.retry_after if isinstance(error, FleetFailureError) else None
        self._update(
            spec,
            failure=_logged(spec, error),
            failures=self.entry(spec).failures + 1,
            retry_at=time.monotonic() + (self.retry_seconds(spec) if wait is None else wait),
            fleet_remembers=self._cache_is_shared and isinstance(error, FleetFailureError),
        )
        self.enter(spec, EngineState.FAILED)

    def fleet_has_no_failure(self, spec: SpecT) -> None:
        """If it had one, an operator has cleared it, and the build may be tried at once."""
        if self.entry(spec).fleet_remembers:
            self._update(spec, retry_at=0, fleet_remembers=False)

    def unload(self, spec: SpecT) -> None:
        """A request that is using the engine keeps it to its end."""
        if (entry := self.entry(spec)).engine and entry.published:
            del self._entries[spec.digest]

    def hand_over(self, successor: Callable[[SpecT], SpecT | None], busy: Container[str]) -> None:
        """Each entry whose digest is not `busy` passes to its successor, or else is dropped."""
        for digest, entry in list(self._entries.items()):
            if digest in busy:
                continue
            if spec := successor(entry.spec):
                self._entries[digest] = replace(entry, spec=spec)
            else:
                del self._entries[digest]

    def trim(self, busy: Container[str]) -> None:
        """Each state has its own limit, so that misses push out no built engine."""
        for state in _SETTLED:
            held = [digest for digest, each in self._entries.items() if each.state is state]
            for digest in held[: -self._max_engines]:
                if digest not in busy:
                    del self._entries[digest]

    def _update(self, spec: SpecT, **changes: Any) -> None:
        self._entries[spec.digest] = replace(self.entry(spec), **changes)


def _logged(spec: SpecT, error: Exception) -> str:
    """Logs a failure, and gives the text that callers may see."""
    if isinstance(error, BuildFailedError):
        log.warning("%s: %s", spec, headline(error))
        return str(error)
    if isinstance(error, NoRoomError):
        fix = "raise memory_budget, or build it on another replica"
        log.warning("%s has no engine, because %s: %s", spec, error, fix)
        return f"{spec.unnamed} has no engine, because {error}: {fix}"
    log.error("could not prepare %s", spec, exc_info=error)
    code = errno.errorcode.get(error.errno or 0) if isinstance(error, OSError) else None
    cause = code or type(error).__name__
    return f"{spec.unnamed} could not be prepared ({cause}): see the server's log"
