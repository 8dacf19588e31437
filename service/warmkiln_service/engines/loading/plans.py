"""The steps that make an engine: download or compile its plan, open it, and check it."""

import logging
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Generic, NamedTuple

from warmkiln.cache_client import Hit
from warmkiln.manifests import Key, number_in
from warmkiln_service.backends.base import Backend
from warmkiln_service.engines.cache.client import EngineCache
from warmkiln_service.engines.entries import (
    Engine,
    Plan,
)
from warmkiln_service.engines.keys.keyed import SpecT
from warmkiln_service.memory.bound_engine import BoundEngine
from warmkiln_service.memory.residency import Allocation
from warmkiln_service.system.scratch import Scratch

log = logging.getLogger(__name__)


class OpenedPlan(NamedTuple):
    plan: Plan
    engine: Allocation[BoundEngine] | None
    started: float  # when binding began


class PlanLoader(ABC, Generic[SpecT]):
    """A subclass says how a plan is built, and how it meets its weights."""

    def __init__(
        self, backends: Mapping[str, Backend[Any]], cache: EngineCache, scratch: Scratch
    ) -> None:
        self._backends = backends
        self._cache = cache
        self._scratch = scratch

    def cannot_build(self, spec: SpecT) -> str:
        return self._backend(spec).availability().cannot_build

    def cannot_load(self, spec: SpecT) -> str:
        return self._backend(spec).availability().cannot_load

    async def fetch(self, spec: SpecT, hit: Hit) -> Engine | None:
        """An engine that its builder has checked with these weights. None if it does not load."""
        if not (opened := await self._open_cached(spec, hit)):
            return None
        error = number_in(hit.manifest, "relative_error")
        sizes = {name: hit.manifest.metadata.get(name, "") for name in spec.sizes}
        return Engine(opened.plan, opened.engine, error, time.monotonic() - opened.started, sizes)

    async def fetch_plan(self, spec: SpecT) -> OpenedPlan | None:
        found = await self._cache.lookup(spec.plan_key, follow_up=True)
        return await self._open_cached(spec, found) if isinstance(found, Hit) else None

    async def download(self, key: Key, *, follow_up: bool = False) -> Plan | None:
        found = await self._cache.lookup(key, follow_up=follow_up)
        return await self._download(found) if isinstance(found, Hit) else None

    async def compile(
        self, spec: SpecT, mismatch: Sequence[str], is_awaited: Callable[[], bool]
    ) -> Plan:
        cause = f"; it differs in {', '.join(mismatch)}" if mismatch else ""
        log.info("building %s%s", spec, cause)
        plan = Plan(self._scratch.new_folder())
        started = time.monotonic()
        for key, _ in spec.shared:  # what other builds left, such as the ONNX graph
            if other := await self.download(key, follow_up=True):
                for file in other.files():
                    file.replace(plan.folder / file.name)
        await self._build(spec, plan.folder, is_awaited)
        plan.build_seconds = time.monotonic() - started
        return plan

    @abstractmethod
    async def open(self, spec: SpecT, plan: Plan) -> OpenedPlan: ...

    async def check(self, spec: SpecT, opened: OpenedPlan) -> Engine:
        """Raises BuildFailedError if its result is too far from eager PyTorch's."""
        error = await self._relative_error(spec, opened)
        seconds = time.monotonic() - opened.started
        return Engine(opened.plan, opened.engine, error, seconds, spec.sizes)

    @abstractmethod
    async def _build(self, spec: SpecT, folder: Path, is_awaited: Callable[[], bool]) -> None: ...

    @abstractmethod
    async def _prepare(self, spec: SpecT, opened: OpenedPlan) -> None:
        """What a cached plan needs before its first call."""

    @abstractmethod
    async def _relative_error(self, spec: SpecT, opened: OpenedPlan) -> float: ...

    def _backend(self, spec: SpecT) -> Backend[Any]:
        return self._backends[spec.backend]

    async def _download(self, hit: Hit) -> Plan | None:
        plan = Plan(self._scratch.new_folder())
        plan.build_seconds = number_in(hit.manifest, "build_seconds")
        return plan if await self._cache.download(hit, plan) else None

    async def _open_cached(self, spec: SpecT, hit: Hit) -> OpenedPlan | None:
        if not (plan := await self._download(hit)):
            return None
        try:
            opened = await self.open(spec, plan)
            await self._prepare(spec, opened)
            return opened
        except (OSError, ValueError, KeyError) as error:
            await self._cache.discard(hit, f"{spec} did not load: {error!r}")
            return None
