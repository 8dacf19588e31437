"""Which calls a request, a Compile or a reload needs engines for."""

import functools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from warmkiln_service.backends.base import Backend, ShapeRange
from warmkiln_service.engines.keys.spec import EngineSpec
from warmkiln_service.engines.planning.engine_settings import EngineSettings
from warmkiln_service.engines.planning.requirements import Requirement, distinct
from warmkiln_service.engines.planning.specs import SpecFactory
from warmkiln_service.engines.planning.traces import REMEMBERED_SHAPES, ShapeTraces
from warmkiln_service.models.parts import Part
from warmkiln_service.pipeline.job import RequestShape
from warmkiln_service.pipeline.model import Model
from warmkiln_service.pipeline.shape import Profile


class EnginePlanner:
    def __init__(
        self,
        engine_settings: EngineSettings,
        backends: Mapping[str, Sequence[Backend[Any]]],
        eager_reasons: Mapping[str, str],
        models: Iterable[Model],
        traces: ShapeTraces,
    ) -> None:
        """The tables are by model. One has no backend, one, or several for `fastest`. It blocks."""
        self.engine_settings = engine_settings
        self._specs = SpecFactory(engine_settings, backends, eager_reasons, models)
        self._traces = traces
        self.of = functools.lru_cache(REMEMBERED_SHAPES)(self._trace)

    def to_compile(self, request_shape: RequestShape, with_encoder: bool) -> list[Requirement]:
        plain = replace(request_shape, has_loras=False)
        requirements = list(self.of(plain))
        for each in self.of(plain):
            if each.has_factors and (request_shape.has_loras or self._cannot_merge(each.usual)):
                requirements.append(replace(each, needs_factors=True))
        if with_encoder and plain.task == "text":
            requirements += self._vae_encoder(plain)
        return distinct(each for each in requirements if each.is_selected)

    def to_cover(
        self, request_shape: RequestShape, profile: Profile, with_encoder: bool
    ) -> list[Requirement]:
        """A component that is the same all through the profile gets an exact engine."""
        general = profile.general(request_shape.model.traits.size_multiple)
        shapes = profile.min, profile.opt, profile.max, general
        traces = (self.to_compile(replace(request_shape, shape=s), with_encoder) for s in shapes)
        requirements = []
        for least, best, most, traced in zip(*traces, strict=True):
            own = Profile(least.call.shape, best.call.shape, most.call.shape)
            sides = ShapeRange(least.call.signature, most.call.signature, traced.call.signature)
            has_one_backend = len({each.backend for each in best.specs}) == 1
            is_free = best.needs_factors or (best.usual.sizes and has_one_backend)
            if is_free or sides.least == sides.most:
                requirements.append(best)
            else:
                requirements.append(Requirement(self._specs.of(best.call, own, sides)))
        return requirements

    def for_other_weights(
        self, earlier: EngineSpec, model: Model, part: Part
    ) -> Requirement | None:
        """The same engine for these, if they have the same architecture and need one."""
        if model.family is not earlier.model.family:
            return None
        call = replace(earlier.call, model=model, part=part)
        specs = self._specs.of(call, earlier.profile, earlier.shape_range)
        architecture = earlier.key["architecture"]
        if not any(each.has_engine and each.key["architecture"] == architecture for each in specs):
            return None
        return Requirement(specs, needs_factors=earlier.takes_factors)

    def _trace(self, request_shape: RequestShape) -> tuple[Requirement, ...]:
        """Every call that a request makes, selected for an engine or not."""
        compiles = self.engine_settings.compiles
        return tuple(
            Requirement(self._specs.of(call), is_selected=compiles(call.model, call.component))
            for call in self._traces.of(request_shape)
        )

    def _vae_encoder(self, from_text: RequestShape) -> list[Requirement]:
        tasks = from_text.model.traits.tasks
        if "image" in tasks:
            from_image = replace(from_text, task="image", references=0)
        elif "edit" in tasks:
            from_image = replace(from_text, task="edit", references=1)
        else:
            return []
        return [each for each in self.of(from_image) if each.call.component.name == "vae_encoder"]

    def _cannot_merge(self, spec: EngineSpec) -> bool:
        """Whether the server offers LoRAs that would need the plans for factors."""
        settings = self.engine_settings.settings
        placed = spec.placed
        is_packed = bool(placed.weights and spec.packings.keys() - placed.weights.unrounded.keys())
        # Merged copies get half of the room that is left.
        has_no_room = placed.size > (placed.budget - placed.size) // 2
        return bool(settings.loras or settings.lora_dir) and (is_packed or has_no_room)
