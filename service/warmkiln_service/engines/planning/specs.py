"""Every engine that could serve a call: on each backend, at each precision, and in each form."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from warmkiln_service.backends import EAGER
from warmkiln_service.backends.base import Backend, ShapeRange, Shared
from warmkiln_service.backends.blocks import BlockSpecs
from warmkiln_service.config.recipe import Precision, Recipe
from warmkiln_service.engines.keys import free_sizes
from warmkiln_service.engines.keys.code_digests import PlanCode
from warmkiln_service.engines.keys.keyed import SCHEMA_VERSION, environment_fields
from warmkiln_service.engines.keys.spec import (
    EngineSpec,
    over_profile,
    spec_for,
)
from warmkiln_service.engines.planning.assignment import backends_in_use
from warmkiln_service.engines.planning.engine_settings import EngineSettings
from warmkiln_service.memory.block_engine import unavailable_reason
from warmkiln_service.pipeline.call import Call
from warmkiln_service.pipeline.model import Model
from warmkiln_service.pipeline.shape import Profile, Shape
from warmkiln_service.pipeline.tracing.block_probe import NoBlockPlansError, find_blocks

log = logging.getLogger(__name__)


class SpecFactory:
    def __init__(
        self,
        engine_settings: EngineSettings,
        backends: Mapping[str, Sequence[Backend[Any]]],
        eager_reasons: Mapping[str, str],
        models: Iterable[Model],
    ) -> None:
        self._settings = engine_settings
        self._backends = dict(backends)
        self._eager_reasons = dict(eager_reasons)
        self._code = PlanCode()
        self._blocks: dict[tuple[str, ...], BlockSpecs | str] = {}  # or why there are none
        for model in models:
            self._keep_able_backends(model)
            self._find_blocks(model)
        fingerprints: dict[str, Mapping[str, str]] = {EAGER: {}}
        for backend in backends_in_use(backends).values():
            fingerprints[backend.name] = backend.fingerprint()
            fingerprints |= {each.name: each.fields for each in backend.capabilities.shared}
        self._environments = {n: environment_fields(n, each) for n, each in fingerprints.items()}
        for name in self._environments.keys() - {EAGER}:  # so that no request has to parse them
            self._code.of_backend(name)

    def of(
        self, call: Call, profile: Profile | None = None, shape_range: ShapeRange | None = None
    ) -> tuple[EngineSpec, ...]:
        """A call that no engine can serve has one spec, which names eager PyTorch."""
        model = call.model
        eager_reason = self._eager_reasons.get(model.settings_name, "")
        if model.family.runtime:
            return (replace(self._on_its_runtime(call), eager_reason=eager_reason),)
        if not (
            self._backends.get(model.settings_name)
            and self._settings.compiles(model, call.component)
        ):
            return (self._in_eager(call, eager_reason),)
        if call.component.add_on and call.component.blocks:
            self._find_blocks_of(call)
        usual, obstacle = self._on_each_backend(call, profile, shape_range, narrow=False)
        if not usual:
            return (self._in_eager(call, obstacle),)
        if eager_reason:  # a backend here can build the plan, and cannot run it
            return tuple(replace(each, eager_reason=eager_reason) for each in usual)
        if not model.precisions.measures:
            return tuple(usual)
        narrow, _ = self._on_each_backend(call, profile, shape_range, narrow=True)
        if not narrow or narrow[0].recipe == usual[0].recipe:
            return tuple(usual)
        return *usual, *(replace(each, is_narrow=True) for each in narrow)

    def _keep_able_backends(self, model: Model) -> None:
        family = model.family
        offered = self._backends.get(model.name, ())
        if family.eager_reason or family.runtime:
            self._backends[model.name] = []
            self._eager_reasons[model.name] = family.eager_reason or "its files are ONNX graphs"
            return
        if family.is_opaque and not family.denoiser.blocks:
            self._backends[model.name] = []
            self._eager_reasons[model.name] = "its denoiser lists no repeated blocks"
            return
        able = [b for b in offered if b.capabilities.frees_sizes or not family.needs_free_sizes]
        self._backends[model.name] = able
        if offered and not able:
            self._eager_reasons[model.name] = (
                f"a {family.name} model needs block plans, which {offered[0].name} lacks, so it "
                "runs in eager PyTorch: use the backend inductor"
            )
            log.warning("model %s: %s", model.name, self._eager_reasons[model.name])

    def _find_blocks(self, model: Model) -> None:
        """An add-on's are found when a request first names it."""
        for each in model.family.components:
            if each.blocks and not each.add_on and self._settings.compiles(model, each):
                part = model.held[each.part]
                self._find_blocks_of(Call(each, part, Shape(0, 0, 1, None, 0), model))

    def _find_blocks_of(self, call: Call) -> None:
        backends = self._backends[call.model.name] if call.part.weights else ()
        for backend in (each for each in backends if each.capabilities.frees_sizes):
            recipes = (self._settings.recipe(call, backend, narrow) for narrow in (False, True))
            for precision in {each.precision for each in recipes}:
                if (key := _blocks_key(call, backend, precision)) not in self._blocks:
                    self._blocks[key] = _blocks_of(call, precision)

    def _in_eager(self, call: Call, reason: str) -> EngineSpec:
        spec = spec_for(call, self._settings.recipe(call), self._environments[EAGER])
        return replace(spec, eager_reason=reason)

    def _on_its_runtime(self, call: Call) -> EngineSpec:
        spec = spec_for(call, Recipe(target="other"), self._environments[EAGER])
        first_graph = next(iter(call.part.value.graphs.values()))
        own = {"backend": call.model.family.runtime, "precision": first_graph.precision}
        return replace(spec, plan_key={**spec.plan_key, **own})

    def _on_each_backend(
        self, call: Call, profile: Profile | None, shape_range: ShapeRange | None, narrow: bool
    ) -> tuple[list[EngineSpec], str]:
        """Those on the backends that can serve it, and why the first that cannot is left out."""
        specs: list[EngineSpec] = []
        first_obstacle = ""
        for backend in self._backends[call.model.settings_name]:
            recipe = self._settings.recipe(call, backend, narrow)
            forms = self._forms(backend, call, recipe, profile, shape_range)
            if obstacle := self._obstacle(forms[0], backend):
                first_obstacle = first_obstacle or obstacle
            else:
                specs += forms
        return specs, first_obstacle

    def _obstacle(self, spec: EngineSpec, backend: Backend[Any]) -> str:
        if spec.blocks:
            return unavailable_reason(spec.placed, spec.blocks)
        if spec.packings and not backend.capabilities.unpacks:
            return f"its weights are stored narrow, and {backend.name} cannot widen them"
        found = self._blocks.get(_blocks_key(spec.call, backend, spec.recipe.precision))
        return found if isinstance(found, str) else spec.placed.engine_unavailable_reason()

    def _forms(
        self,
        backend: Backend[Any],
        call: Call,
        recipe: Recipe,
        profile: Profile | None,
        shape_range: ShapeRange | None,
    ) -> list[EngineSpec]:
        """The usual one first."""
        for_a_range = replace(recipe, for_profile=True)
        blocks = self._blocks.get(_blocks_key(call, backend, recipe.precision))
        if isinstance(blocks, BlockSpecs):
            spec = self._keyed(backend, call, for_a_range)
            return free_sizes.of_blocks(spec, blocks, self._code.of_blocks())
        if call.component.name == "upscaler" and call.part.value.config.takes_any_size:
            return [free_sizes.of_upscaler(self._keyed(backend, call, for_a_range))]
        has_block_plans = backend.capabilities.frees_sizes and call.model.family.denoiser.blocks
        if has_block_plans and call.component.part == "vae":
            free = free_sizes.of_vae(self._keyed(backend, call, for_a_range))
            # A reference image's size is in no key, so no exact plan can be made for it.
            return [free, self._keyed(backend, call, recipe)] if call.shape.has_size else [free]
        own = for_a_range if shape_range else recipe
        return [self._keyed(backend, call, own, profile, shape_range)]

    def _keyed(
        self,
        backend: Backend[Any],
        call: Call,
        asked: Recipe,
        profile: Profile | None = None,
        shape_range: ShapeRange | None = None,
    ) -> EngineSpec:
        recipe = backend.adapt(asked, call.component.name)

        def keyed(name: str, own: Recipe) -> EngineSpec:
            spec = spec_for(call, own, self._environments[name], self._code)
            return over_profile(spec, profile, shape_range) if profile and shape_range else spec

        def key_of(shared: Shared) -> Mapping[str, str]:
            if shared.is_graph:
                return keyed(shared.name, recipe.of_graph()).plan_key
            common = {"schema_version": str(SCHEMA_VERSION), "component": "all"}
            return {**common, "backend": shared.name, **shared.fields}

        return replace(
            keyed(backend.name, recipe),
            shared=tuple((key_of(each), each.files) for each in backend.capabilities.shared),
            copies_weights=backend.capabilities.copies_weights,
        )


def _blocks_key(call: Call, backend: Backend[Any], precision: Precision) -> tuple[str, ...]:
    return call.model.name, call.component.name, call.part.hash, backend.name, precision


def _blocks_of(call: Call, precision: Precision) -> BlockSpecs | str:
    """Or why it has none."""
    model = call.model
    component = call.component
    add_on = call.part if component.add_on else None
    key = component.name, call.part.hash, precision
    try:
        found: BlockSpecs = model.probed.get(key) or find_blocks(
            model, component, precision, add_on
        )
    except NoBlockPlansError as error:
        name = component.name
        log.warning("model %s: its %s runs in eager PyTorch, as %s", model.name, name, error)
        return str(error)
    model.probed[key] = found
    return found
