"""Which engines a request or a profile needs, on each backend that its model may use."""

import functools
import logging
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, cast

from warmkiln_service.backends import EAGER
from warmkiln_service.backends.base import Backend, ShapeRange, Shared
from warmkiln_service.backends.blocks import BlockSpecs
from warmkiln_service.config.recipe import Precision, Recipe
from warmkiln_service.engines.keys import free_sizes
from warmkiln_service.engines.keys.code_digests import PlanCode
from warmkiln_service.engines.keys.spec import (
    SCHEMA_VERSION,
    EngineSpec,
    environment_fields,
    over_profile,
    spec_for,
)
from warmkiln_service.engines.planning.assignment import backends_in_use
from warmkiln_service.engines.planning.engine_settings import EngineSettings
from warmkiln_service.engines.planning.traces import REMEMBERED_SHAPES, ShapeTraces
from warmkiln_service.memory.block_engine import unavailable_reason
from warmkiln_service.models.parts import Part
from warmkiln_service.pipeline.calls import Call
from warmkiln_service.pipeline.components import Component
from warmkiln_service.pipeline.families.base import Task
from warmkiln_service.pipeline.job import RequestShape
from warmkiln_service.pipeline.model import Model
from warmkiln_service.pipeline.shape import Profile, Shape
from warmkiln_service.pipeline.tracing.block_probe import NoBlockPlansError, find_blocks

log = logging.getLogger(__name__)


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
        self._eager_reasons = dict(eager_reasons)
        self._engine_settings, self._code, self._traces = engine_settings, PlanCode(), traces
        self._backends = dict(backends)
        self._blocks: dict[tuple[str, ...], BlockSpecs | str] = {}  # or why there are none
        for model in models:
            self._prepare(model)
        fingerprints: dict[str, Mapping[str, str]] = {EAGER: {}}
        for backend in backends_in_use(backends).values():
            fingerprints[backend.name] = backend.fingerprint()
            fingerprints |= {each.name: each.fields for each in backend.capabilities.shared}
        self._environments = {n: environment_fields(n, each) for n, each in fingerprints.items()}
        for name in self._environments.keys() - {EAGER}:  # so that no request has to parse them
            self._code.of_backend(name)
        self.of = functools.lru_cache(REMEMBERED_SHAPES)(self._trace)

    def selected(self, specs: Iterable[EngineSpec]) -> list[EngineSpec]:
        chosen = (n for n in specs if self._engine_settings.compiles(n.model, n.call.component))
        return list({spec.digest: spec for spec in chosen}.values())

    def to_compile(self, request_shape: RequestShape, with_encoder: bool) -> list[EngineSpec]:
        has_loras, request_shape = request_shape.has_loras, replace(request_shape, has_loras=False)
        specs, tasks = list(self.of(request_shape)), request_shape.model.traits.tasks
        specs += [
            replace(each.factored, narrow=each.narrow and each.narrow.factored)
            for each in specs
            if each.factored and (has_loras or self._cannot_merge(each))
        ]
        if (
            with_encoder
            and request_shape.task == "text"
            and (task := next((each for each in ("image", "edit") if each in tasks), None))
        ):
            other = replace(request_shape, task=cast(Task, task), references=int(task == "edit"))
            from_image = self.of(other)
            specs += (spec for spec in from_image if spec.call.component.name == "vae_encoder")
        return self.selected(specs)

    def to_cover(
        self, request_shape: RequestShape, profile: Profile, with_encoder: bool
    ) -> list[EngineSpec]:
        """A component that is the same all through the profile gets an exact engine."""
        general = profile.general(request_shape.model.traits.size_multiple)
        shapes = profile.min, profile.opt, profile.max, general
        traces = (self.to_compile(replace(request_shape, shape=s), with_encoder) for s in shapes)
        specs = []
        for least, best, most, traced in zip(*traces, strict=True):
            own = Profile(least.call.shape, best.call.shape, most.call.shape)
            shape_range = ShapeRange(
                least.call.signature, most.call.signature, traced.call.signature
            )
            specs.append(
                best
                if shape_range.least == shape_range.most or (best.sizes and not best.alternatives)
                else self._spec(best.call, own, shape_range)
            )
        return specs

    def like(self, earlier: EngineSpec, model: Model, part: Part) -> EngineSpec | None:
        """The same engine for other weights, if they have the same architecture and need one."""
        if model.family is not earlier.model.family:
            return None
        call = replace(earlier.call, model=model, part=part)
        spec = self._spec(call, earlier.profile, earlier.shape_range)
        spec = spec.narrow if spec.narrow and earlier.recipe.precision == "bf16" else spec
        spec = spec.factored or spec if earlier.takes_factors else spec
        is_alike = spec.key["architecture"] == earlier.key["architecture"]
        return spec if is_alike and spec.has_engine else None

    def _cannot_merge(self, spec: EngineSpec) -> bool:
        """Whether the server offers LoRAs that would need the plans for factors."""
        settings, placed = self._engine_settings.settings, spec.placed
        is_packed = bool(placed.weights and spec.packings.keys() - placed.weights.unrounded.keys())
        # Merged copies get half of the room that is left.
        has_no_room = placed.size > (placed.budget - placed.size) // 2
        return bool(settings.loras or settings.lora_dir) and (is_packed or has_no_room)

    def _prepare(self, model: Model) -> None:
        """Keeps the backends that can serve its family, and finds its blocks."""
        family, name, offered = model.family, model.name, self._backends.get(model.name, ())
        able = [b for b in offered if b.capabilities.frees_sizes or not family.needs_free_sizes]
        self._backends[name] = [] if family.eager_reason or family.runtime else able
        if family.eager_reason or family.runtime:
            self._eager_reasons[name] = family.eager_reason or "its files are ONNX graphs"
            return
        if offered and not able:
            self._eager_reasons[name] = (
                f"a {family.name} model needs block plans, which {offered[0].name} lacks, so it "
                "runs in eager PyTorch: use the backend inductor"
            )
            log.warning("model %s: %s", name, self._eager_reasons[name])
        wanted = [
            c for c in family.components if c.blocks and self._engine_settings.compiles(model, c)
        ]
        for backend in (each for each in able if each.capabilities.frees_sizes):
            for component in (each for each in wanted if model.held[each.part].weights):
                call = Call(component, model.held[component.part], Shape(0, 0, 1, None, 0), model)
                recipes = (self._engine_settings.recipe(call, backend, n) for n in (False, True))
                for precision in {each.precision for each in recipes}:
                    key = name, component.name, backend.name, precision
                    self._blocks[key] = _blocks_of(model, component, precision)

    def _trace(self, request_shape: RequestShape) -> tuple[EngineSpec, ...]:
        """Every component that a request runs, selected for an engine or not."""
        return tuple(map(self._spec, self._traces.of(request_shape)))

    def _spec(
        self, call: Call, profile: Profile | None = None, shape_range: ShapeRange | None = None
    ) -> EngineSpec:
        eager_reason = self._eager_reasons.get(call.model.name, "")
        if runtime := call.model.family.runtime:
            spec = spec_for(call, Recipe(target="other"), self._environments[EAGER])
            (precision, *_) = (each.precision for each in call.part.value.graphs.values())
            own = {"backend": runtime, "precision": precision}
            return replace(spec, plan_key={**spec.plan_key, **own}, eager_reason=eager_reason)
        backends = self._backends.get(call.model.name)
        if backends and self._engine_settings.compiles(call.model, call.component):
            usual = self._among(backends, call, profile, shape_range, False)
            if isinstance(usual, str):
                eager_reason = usual
            elif eager_reason or not call.model.precisions.measures:
                return usual
            else:
                narrow = self._among(backends, call, profile, shape_range, True)
                is_other = not isinstance(narrow, str) and narrow.recipe != usual.recipe
                return replace(usual, narrow=cast(EngineSpec, narrow) if is_other else None)
        spec = spec_for(call, self._engine_settings.recipe(call), self._environments[EAGER])
        return replace(spec, eager_reason=eager_reason)

    def _among(
        self,
        backends: Sequence[Backend[Any]],
        call: Call,
        profile: Profile | None,
        shape_range: ShapeRange | None,
        narrow: bool,
    ) -> EngineSpec | str:
        """On those that can serve it, or else why none can."""
        # With a reason, a backend here can build the plan and cannot run it.
        eager_reason = self._eager_reasons.get(call.model.name, "")
        specs = (self._on(each, call, profile, shape_range, narrow) for each in backends)
        reasons = [(_with_reason(each, eager_reason), self._why_not(each)) for each in specs]
        able = [spec for spec, reason in reasons if not reason]
        return replace(able[0], alternatives=tuple(able[1:])) if able else reasons[0][1]

    def _why_not(self, spec: EngineSpec) -> str:
        if spec.blocks:
            return unavailable_reason(spec.placed, spec.blocks)
        if spec.packings and not self._unpacks(spec):
            return f"its weights are stored narrow, and {spec.backend} cannot widen them"
        key = spec.model.name, spec.call.component.name, spec.backend, spec.recipe.precision
        found = self._blocks.get(key)
        return found if isinstance(found, str) else spec.placed.engine_unavailable_reason()

    def _unpacks(self, spec: EngineSpec) -> bool:
        own = self._backends[spec.model.name]
        return next(each for each in own if each.name == spec.backend).capabilities.unpacks

    def _on(
        self,
        backend: Backend[Any],
        call: Call,
        profile: Profile | None,
        shape_range: ShapeRange | None,
        narrow: bool,
    ) -> EngineSpec:
        asked = self._engine_settings.recipe(call, backend, narrow)
        keyed = functools.partial(self._keyed, backend, call)
        free = replace(asked, for_profile=True)
        key = call.model.name, call.component.name, backend.name, asked.precision
        blocks = self._blocks.get(key)
        if isinstance(blocks, BlockSpecs):
            return free_sizes.of_blocks(keyed(free), blocks, self._code.of_blocks())
        is_free = backend.capabilities.frees_sizes and call.model.family.denoiser.blocks
        if is_free and call.component.part == "vae":
            return free_sizes.of_vae(keyed(free), keyed(asked))
        return keyed(free if shape_range else asked, profile, shape_range)

    def _keyed(
        self,
        backend: Backend[Any],
        call: Call,
        asked: Recipe,
        profile: Profile | None = None,
        shape_range: ShapeRange | None = None,
    ) -> EngineSpec:
        recipe = backend.adapt(asked, call.component.name)

        def keyed(name: str, is_graph: bool = False) -> EngineSpec:
            own = recipe.of_graph() if is_graph else recipe
            spec = spec_for(call, own, self._environments[name], self._code)
            return over_profile(spec, profile, shape_range) if profile and shape_range else spec

        def key_of(shared: Shared) -> Mapping[str, str]:
            if shared.is_graph:
                return keyed(shared.name, is_graph=True).plan_key
            common = {"schema_version": str(SCHEMA_VERSION), "component": "all"}
            return {**common, "backend": shared.name, **shared.fields}

        shared = tuple((key_of(each), each.files) for each in backend.capabilities.shared)
        return replace(keyed(backend.name), shared=shared)


def _blocks_of(model: Model, component: Component, precision: Precision) -> BlockSpecs | str:
    """Or why it has none."""
    key = component.name, precision
    try:
        found: BlockSpecs = model.probed.get(key) or find_blocks(model, component, precision)
    except NoBlockPlansError as error:
        log.warning("model %s: its %s runs in eager PyTorch, as %s", model.name, key[0], error)
        return str(error)
    model.probed[key] = found
    return found


def _with_reason(spec: EngineSpec, eager_reason: str) -> EngineSpec:
    factored = spec.factored and replace(spec.factored, eager_reason=eager_reason)
    return replace(spec, eager_reason=eager_reason, factored=factored)
