"""From the operator's settings and the hardware: which components get engines, and of what kind."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from warmkiln.errors import FailedPreconditionError, InvalidArgumentError, quoted, suggestion
from warmkiln_service.backends.base import Backend, BackendCapabilities
from warmkiln_service.config.models import TEXT_ENCODERS, ModelSettings
from warmkiln_service.config.recipe import Precision, Recipe
from warmkiln_service.config.settings import Settings
from warmkiln_service.models.quantized.packed_layers import INT8_SCALES
from warmkiln_service.pipeline.call import Call
from warmkiln_service.pipeline.components import Component
from warmkiln_service.pipeline.components.language_models import LANGUAGE_MODEL
from warmkiln_service.pipeline.families import COMPONENT_NAMES
from warmkiln_service.pipeline.loading.add_on_kinds import ADD_ON_KINDS, UPSCALER
from warmkiln_service.pipeline.model import Model
from warmkiln_service.pipeline.placing import precision_of
from warmkiln_service.pipeline.precisions import PrecisionRule
from warmkiln_service.pipeline.upscaler import UPSCALERS
from warmkiln_service.rewrites import EXACT
from warmkiln_service.rewrites.int8 import INT8

_PACKED = "fp8", "int8_dynamic"  # the methods that take packed weights


@dataclass(frozen=True)
class EngineSettings:
    settings: Settings
    models: Mapping[str, ModelSettings]
    fast: tuple[Precision, ...]  # on this device
    on_a_cpu: bool

    def compiles(self, model: Model, component: Component) -> bool:
        """A language model has block plans by default, as one serves every prompt."""
        if component is LANGUAGE_MODEL and not self._names_components(model):
            return True
        return component.name in (self.models[model.settings_name].components or ())

    def names_the_encoder(self, model: Model) -> bool:
        """As opposed to having it by default."""
        return self._names_components(model) and "vae_encoder" in self.components(model)

    def _names_components(self, model: Model) -> bool:
        own = self.settings.models.get(model.settings_name)
        return "components" in self.settings.model_fields_set or (
            isinstance(own, ModelSettings) and own.components is not None
        )

    def components(self, model: Model) -> list[str]:
        offered = {each.name for each in ADD_ON_KINDS if each.is_offered(self.settings)}
        present = (
            c for c in model.family.components if c.part in model.parts or c.add_on in offered
        )
        chosen = (each for each in present if self.compiles(model, each))
        return list(dict.fromkeys(each.name for each in chosen))

    def precisions(self, model: str, backends: Sequence[Backend[Any]] = ()) -> PrecisionRule:
        """On the first of these backends."""
        own = self.models[model]
        capabilities = backends[0].capabilities if backends else BackendCapabilities()
        asked = {"default": self.settings.precision, **own.precision}
        able = capabilities.fast_elsewhere or tuple(
            p for p in self.fast if p in capabilities.precisions
        )
        compiled = own.components or ()
        methods = self.settings.quantize if backends else {}
        rounded = {n: each for n, each in methods.items() if n in compiled and each in _PACKED}
        widens = backends and not capabilities.unpacks
        widened = [name for name in compiled if widens or name in methods.keys() - rounded]
        measures = self.on_a_cpu and "bf16" in self.fast and not capabilities.fast_elsewhere
        return PrecisionRule(
            asked=asked,
            in_eager=self.fast,
            on_engines=able,
            compiled=compiled,
            widened=widened,
            rounded=rounded,
            measures=measures,
            compares_backends=len(backends) > 1,
        )

    def recipe(
        self, call: Call, backend: Backend[Any] | None = None, narrow: bool = False
    ) -> Recipe:
        """With no backend, for eager PyTorch. `narrow` is as if bf16 had been timed as faster."""
        model = call.model
        name = call.component.name
        precision = model.precision_of(call.part, call.component)
        if model.family.eager_reason or not self.compiles(model, call.component):
            return Recipe(precision)
        if backend:
            rule = self.precisions(model.settings_name, [backend])
            rule = rule if model.precisions.measures and not narrow else rule.unmeasured
            precision = precision_of(call.part, model.family, name, rule)
        packings = call.part.weights.packings.values() if call.part.weights else ()
        has_int8 = any(each.scales == INT8_SCALES for each in packings)
        method = self.settings.quantize.get(name)
        may_multiply = backend and backend.capabilities.multiplies_int8
        if (
            not method
            and has_int8
            and may_multiply
            and INT8.name not in self.settings.disable_rewrites
        ):
            method = "int8_dynamic"  # as its file intends
        return Recipe(
            precision,
            self.settings.disable_rewrites,
            method,
            self.settings.quantize_layers,
            lean=model.placed_modules.is_tight,
            packed_int8=has_int8,
        )

    def check(self, model: str, backend: Backend[Any]) -> None:
        """That the backend can do what the settings ask of this model."""
        known = backend.capabilities.precisions
        for asked in {self.settings.precision, *self.models[model].precision.values()}:
            if asked not in ("auto", *known):
                raise FailedPreconditionError(
                    f"precision is {asked}, which {backend.name} lacks here: "
                    f"use {' or '.join(known)}"
                )
        for component, method in self.settings.quantize.items():
            backend.adapt(Recipe(quantization=method), component)


def engine_settings_for(
    settings: Settings, device: torch.device, fast: tuple[Precision, ...]
) -> EngineSettings:
    _check_names("components", settings.components, COMPONENT_NAMES)
    _check_names("disable_rewrites", settings.disable_rewrites, (*EXACT, INT8.name))
    _check_names("quantize", settings.quantize, COMPONENT_NAMES)
    usual = settings
    if "components" not in settings.model_fields_set:
        # A GPU runs a text encoder's small kernels faster than eager PyTorch can launch them.
        more = *(TEXT_ENCODERS if device.type != "cpu" else ()), *settings.quantize
        components = tuple(dict.fromkeys([*settings.components, *more]))
        usual = settings.model_copy(update={"components": components})
    if UPSCALER.is_offered(settings):  # they have the server's own settings
        usual = usual.model_copy(update={"models": {**usual.models, UPSCALERS: UPSCALERS}})
    models = {name: usual.of_model(name) for name in usual.models}
    for name, model in models.items():
        _check_names(f"models.{name}.components", model.components or (), COMPONENT_NAMES)
        _check_names(f"models.{name}.precision", model.precision, ("default", *COMPONENT_NAMES))
    for name, method in settings.quantize.items():
        if method.startswith("int8") and INT8.name in settings.disable_rewrites:
            raise InvalidArgumentError(
                f"quantize has {method}, and disable_rewrites has int8: leave one of them out",
                field="quantize",
            )
        if method == "fp8" and name not in ("denoiser", *TEXT_ENCODERS):
            raise InvalidArgumentError(
                f"quantize has fp8 for {name}: use it for the denoiser or a text encoder",
                field="quantize",
            )
        if models and not any(name in (model.components or ()) for model in models.values()):
            raise InvalidArgumentError(
                f"quantize has {name}, and only engines are quantised: add it to components",
                field="quantize",
            )
    return EngineSettings(settings, models, fast, device.type == "cpu")


def _check_names(setting: str, given: Iterable[str], known: tuple[str, ...]) -> None:
    for name in given:
        if name not in known:
            raise InvalidArgumentError(
                f"{setting} has {quoted(name)}; {suggestion(name, known)}", field=setting
            )
