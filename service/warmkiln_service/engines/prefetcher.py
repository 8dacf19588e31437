"""Gets engines that no request here has asked for yet, because the fleet's requests do."""

import asyncio
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import product
from typing import Any

import diffusers

from warmkiln.errors import BuildFailedError
from warmkiln.manifests import Key
from warmkiln.v1.cache_pb2 import Demand
from warmkiln_service.backends.base import Backend
from warmkiln_service.engines.cache.demand import DemandClient
from warmkiln_service.engines.comparer import EngineComparer
from warmkiln_service.engines.entries import EngineMiss, EngineUse
from warmkiln_service.engines.keys.code_digests import PlanCode
from warmkiln_service.engines.keys.spec import ANY_SHAPE, EngineSpec, environment_fields
from warmkiln_service.engines.registry import EngineRegistry
from warmkiln_service.engines.resolver import EngineResolver
from warmkiln_service.engines.warnings import collect_warnings
from warmkiln_service.memory.residency import Reservation, Residency


@dataclass(frozen=True)
class Prefetcher:
    _registry: EngineRegistry
    _resolver: EngineResolver
    _comparer: EngineComparer
    demand: DemandClient
    _residency: Residency
    _backends: Mapping[str, Backend[Any]]
    _code: PlanCode = field(default_factory=PlanCode)

    async def may_have_plans_for(self, demand: Demand) -> bool:
        """As far as can be told without its model, which a plan's whole key needs.

        The cache must have a plan for its size that suits this replica's hardware and versions.
        """
        reported, shape = await self.demand.keys_of(demand.plans), demand.kind.shape
        environments, architectures = await asyncio.to_thread(self._fields_here, reported)
        exact = {"width": str(shape.width), "height": str(shape.height)}
        for environment, size, architecture in product(
            environments, (exact, ANY_SHAPE), architectures
        ):
            if await self.demand.cached_keys({**environment, **size, **architecture}, 1):
                return True
        return False

    async def load_cached(self, specs: Sequence[EngineSpec]) -> bool:
        """Whether any is loaded now. It builds nothing, and pushes nothing out of memory."""
        has_any = False
        with collect_warnings():
            for asked in (each for each in specs if each.has_engine and not each.eager_reason):
                spec = await self._comparer.winner(asked.precisions) or asked
                spec = await self._comparer.winner(spec.candidates) or spec
                for each in filter(None, (spec, spec.exact)):
                    if self._has_room_for(each):
                        has_any |= isinstance(await self._resolver.find(each), EngineUse)
        return has_any

    async def build_wanted(self, specs: Sequence[EngineSpec], plans: Collection[bytes]) -> None:
        """As a miss here would, one at a time. Raises when the budget or the queue has no room.

        A plan that is not among `plans` is of no use to those who miss: they have other hardware,
        settings or code.
        """

        def is_wanted(spec: EngineSpec) -> bool:
            is_listed = any(bytes.fromhex(each.plan_digest) in plans for each in spec.choices)
            return is_listed and self._resolver.can_build(spec)

        for asked in (each for each in specs if each.has_engine and is_wanted(each)):
            with collect_warnings(), suppress(BuildFailedError):  # its entry shows it
                spec = await self._fastest(asked.precisions)
                found = await self._resolver.find(await self._fastest(spec.candidates))
                if isinstance(found, EngineMiss):
                    await self._resolver.start_build(found, on_a_miss=True)

    def _fields_here(self, reported: Sequence[Key]) -> tuple[list[Key], list[Key]]:
        """Those of each backend, and of each architecture that the model is known to have."""
        environments: list[Key] = [
            {**environment_fields(name, each.fingerprint()), "code": self._code.of_backend(name)}
            for name, each in self._backends.items()
        ]
        # Another version may give the same model another digest.
        architectures: list[Key] = [
            {"architecture": each["architecture"]}
            for each in reported
            if each.get("diffusers_version") == diffusers.__version__
            and self._code.could_make(each)
            and "architecture" in each
        ]
        return environments, architectures or [{}]

    async def _fastest(self, candidates: Sequence[EngineSpec]) -> EngineSpec:
        if not await self._comparer.winner(candidates):
            await self._comparer.tune(candidates, on_a_miss=True)
        return await self._comparer.winner(candidates) or candidates[0]

    def _has_room_for(self, spec: EngineSpec) -> bool:
        if self._registry.is_full_for(spec):
            return False
        placed, engines = spec.placed, (e for e in self._registry.entries() if e.engine)
        weights = spec.call.part.hash, spec.recipe.precision, spec.backend
        shares_weights = not self._backends[spec.backend].capabilities.copies_weights and any(
            (e.spec.call.part.hash, e.spec.recipe.precision, e.spec.backend) == weights
            for e in engines
        )
        # Before its plan is here, eager PyTorch's weights stand for an engine's.
        coming = {} if shares_weights else {placed.eager: placed.placement.lifetime}
        return self._residency.has_room_for(Reservation({**coming}, "check", spec.working_bytes))
