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
from warmkiln_service.engines.entries import EngineMiss, EngineUse
from warmkiln_service.engines.keys.code_digests import PlanCode
from warmkiln_service.engines.keys.keyed import environment_fields
from warmkiln_service.engines.keys.spec import ANY_SHAPE, EngineSpec
from warmkiln_service.engines.planning.requirements import Requirement
from warmkiln_service.engines.search import EngineSearch, EngineSources
from warmkiln_service.engines.warnings import collect_warnings
from warmkiln_service.memory.residency import Reservation, Residency


@dataclass(frozen=True)
class Prefetcher:
    _sources: EngineSources
    demand: DemandClient
    _residency: Residency
    _backends: Mapping[str, Backend[Any]]
    _code: PlanCode = field(default_factory=PlanCode)

    async def may_have_plans_for(self, demand: Demand) -> bool:
        """As far as can be told without its model, which a plan's whole key needs.

        The cache must have a plan for its size that suits this replica's hardware and versions.
        """
        reported = await self.demand.keys_of(demand.plans)
        shape = demand.kind.shape
        environments, architectures = await asyncio.to_thread(self._fields_here, reported)
        exact = {"width": str(shape.width), "height": str(shape.height)}
        for environment, size, architecture in product(
            environments, (exact, ANY_SHAPE), architectures
        ):
            if await self.demand.cached_keys({**environment, **size, **architecture}, 1):
                return True
        return False

    async def load_cached(self, requirements: Sequence[Requirement]) -> bool:
        """Whether any is loaded now. It builds nothing, and pushes nothing out of memory."""
        has_any = False
        search = EngineSearch(self._sources, requirements)
        with collect_warnings():
            for requirement in (each for each in requirements if each.runs_on_an_engine):
                prepared = await search.prepare(requirement)
                for variant in filter(None, (prepared.variant, prepared.exact)):
                    if self._has_room_for(search.spec(variant)):
                        has_any |= isinstance(await search.find(variant), EngineUse)
        return has_any

    async def build_wanted(
        self, requirements: Sequence[Requirement], plans: Collection[bytes]
    ) -> None:
        """As a miss here would, one at a time. Raises when the budget or the queue has no room.

        A plan that is not among `plans` is of no use to those who miss: they have other hardware,
        settings or code.
        """
        resolver = self._sources.resolver

        def is_wanted(requirement: Requirement) -> bool:
            digests = (bytes.fromhex(each.plan_digest) for each in requirement.specs)
            is_listed = any(each in plans for each in digests)
            return is_listed and resolver.can_build(requirement.usual)

        for requirement in (each for each in requirements if each.has_engine and is_wanted(each)):
            search = EngineSearch(self._sources, [requirement])
            with collect_warnings(), suppress(BuildFailedError):  # its entry shows it
                found = await search.find(await search.settle(requirement, on_a_miss=True))
                if isinstance(found, EngineMiss):
                    await resolver.start_build(found, on_a_miss=True)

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

    def _has_room_for(self, spec: EngineSpec) -> bool:
        registry = self._sources.registry
        if registry.entry(spec).engine:
            return True
        if registry.is_full:
            return False
        placed = spec.placed
        held = {_weights_of(each) for each in registry.loaded()}
        shares_weights = not spec.copies_weights and _weights_of(spec) in held
        # Before its plan is here, eager PyTorch's weights stand for an engine's.
        coming = {} if shares_weights else {placed.eager: placed.placement.lifetime}
        return self._residency.has_room_for(Reservation({**coming}, "check", spec.working_bytes))


def _weights_of(spec: EngineSpec) -> tuple[str, ...]:
    return spec.call.part.hash, spec.recipe.precision, spec.backend
