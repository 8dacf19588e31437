"""All that a reload replaces. A call takes the current snapshot once, and keeps it to its end."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace

from warmkiln_service.config.callers import Caller
from warmkiln_service.config.recipe import Precision
from warmkiln_service.config.settings import Settings
from warmkiln_service.engines.keys.spec import EngineSpec
from warmkiln_service.engines.planning.engine_settings import EngineSettings
from warmkiln_service.engines.planning.planner import EnginePlanner
from warmkiln_service.engines.planning.requirements import Requirement, distinct
from warmkiln_service.models.parts import Part
from warmkiln_service.pipeline.loading.add_on_kinds import UPSCALER
from warmkiln_service.pipeline.model import Model
from warmkiln_service.serving.catalog.repository import ModelRepository


@dataclass(frozen=True, eq=False)
class ServingSnapshot:
    settings: Settings
    repository: ModelRepository
    planner: EnginePlanner
    _views: dict[Caller, "ServingSnapshot"] = field(default_factory=dict, init=False)

    def seen_by(self, caller: Caller) -> "ServingSnapshot":
        """With only what the caller is granted. The first call for each blocks."""
        if not caller.settings:
            return self
        if caller not in self._views:
            self._views[caller] = replace(self, repository=self.repository.granted_to(caller))
        return self._views[caller]

    @property
    def engine_settings(self) -> EngineSettings:
        return self.planner.engine_settings

    @property
    def models(self) -> list[Model]:
        return list(self.repository.models.loaded.values())

    @property
    def upscalers(self) -> list[Model]:
        return self.repository.loaded(UPSCALER)

    def precision(self, loaded: Iterable[EngineSpec]) -> Precision:
        """Of the default model's denoiser, or of the next model's if that one did not load."""
        if not self.models:  # no checkpoint is open yet
            return "fp32" if self.settings.precision == "auto" else self.settings.precision
        model = self.repository.models.loaded.get(self.repository.default_model) or self.models[0]
        denoiser = model.family.denoiser
        part = model.held[denoiser.part]
        own = (each.recipe.precision for each in loaded if each.call.part is part)
        return min(own, default=model.precision_of(part, denoiser))  # bf16, once an engine has it

    def parts(self) -> Iterator[tuple[Model, Part]]:
        """Each model with each part that its requests can use."""
        for model in self.models:
            yield from (
                (model, each) for each in (*model.held.values(), *self.repository.add_on_parts)
            )
        for model in self.upscalers:
            yield from ((model, each) for each in model.held.values())

    def successor_to(self, spec: EngineSpec) -> EngineSpec | None:
        """The same engine, in this snapshot's terms, if anything here has its weights."""
        alike = [(m, part) for m, part in self.parts() if part.hash == spec.call.part.hash]
        if (spec.model, spec.call.part) in alike:
            return spec
        for model, part in sorted(alike, key=lambda each: each[0].name != spec.model.name):
            return replace(spec, call=replace(spec.call, model=model, part=part))
        return None

    def engines_like(
        self, earlier: "ServingSnapshot", kind: str, name: str, loaded: Iterable[EngineSpec]
    ) -> list[Requirement]:
        """For a name's new version: the engines that its earlier one has loaded."""
        old, new = (each.repository.by_kind[kind].loaded.get(name) for each in (earlier, self))
        if not (old and new):
            return []
        # By the hash of an earlier part: the part that takes its place.
        successors = {old.hash: new}
        is_a_model = isinstance(new, Model)  # as an upscaler is too
        if is_a_model:
            successors = {part.hash: new.held[n] for n, part in old.held.items() if n in new.held}
        requirements = []
        for spec in loaded:
            model = new if is_a_model else self.repository.models.loaded.get(spec.model.name)
            if model and (part := successors.get(spec.call.part.hash)):
                requirements.append(self.planner.for_other_weights(spec, model, part))
        return distinct(filter(None, requirements))
