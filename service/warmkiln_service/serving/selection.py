"""From the operator's settings and the hardware: which components get engines, and of what kind."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from warmkiln.errors import FailedPreconditionError, InvalidArgumentError, quoted, suggestion
from warmkiln_service.backends.base import Backend, Manner
from warmkiln_service.model_settings import ModelSettings
from warmkiln_service.pipeline.calls import Call
from warmkiln_service.pipeline.components import Component
from warmkiln_service.pipeline.families import COMPONENT_NAMES
from warmkiln_service.pipeline.model import Model
from warmkiln_service.recipe import Precision, Recipe
from warmkiln_service.rewrites import EXACT
from warmkiln_service.serving.hardware import best_precision
from warmkiln_service.settings import Settings


@dataclass(frozen=True)
class Selection:
    settings: Settings
    models: Mapping[str, ModelSettings]
    best: Precision

    @property
    def precision(self) -> Precision:
        return self.best if self.settings.precision == "auto" else self.settings.precision

    def compiles(self, model: Model, component: Component) -> bool:
        return component.name in (self.models[model.name].components or ())

    def names_the_encoder(self, model: Model) -> bool:
        """As opposed to having it by default."""
        own = self.settings.models[model.name]
        is_set = "components" in self.settings.model_fields_set or (
            isinstance(own, ModelSettings) and own.components is not None
        )
        return is_set and "vae_encoder" in self.components(model)

    def components(self, model: Model) -> list[str]:
        present = {*model.parts, *["controlnet"] * bool(self.settings.controlnets)}
        chosen = (
            c for c in model.family.components if c.part in present and self.compiles(model, c)
        )
        return list(dict.fromkeys(each.name for each in chosen))

    def recipe(self, call: Call, manner: Manner | None = None) -> Recipe:
        name = call.component.name
        if call.model.family.eager_reason or not self.compiles(call.model, call.component):
            return Recipe()  # no response lists it, so it must run as plain as can be
        table = self.models[call.model.name].precision
        asked = table.get(name, table.get("default", self.settings.precision))
        precision = self._best_for(manner or Manner()) if asked == "auto" else asked
        # A VAE says so if its values overflow fp16.
        overflows = getattr(call.part.value.config, "force_upcast", False)
        return Recipe(
            "fp32" if precision == "fp16" and overflows else precision,
            self.settings.disable_rewrites,
            self.settings.quantize.get(name),
            self.settings.quantize_layers,
            lean=call.model.berths.is_tight,
        )

    def check(self, model: str, backend: Backend[Any]) -> None:
        """That the backend can do what the settings ask of this model."""
        known = backend.manner.precisions
        for asked in {self.settings.precision, *self.models[model].precision.values()}:
            if asked not in ("auto", *known):
                raise FailedPreconditionError(
                    f"precision is {asked}, which {backend.name} lacks here: "
                    f"use {' or '.join(known)}"
                )
        for component, method in self.settings.quantize.items():
            backend.adapt(Recipe(quantization=method), component)

    def _best_for(self, manner: Manner) -> Precision:
        suits = self.best in manner.precisions and not manner.is_elsewhere
        return self.best if suits else manner.precisions[0]


def select(settings: Settings, device: torch.device) -> Selection:
    _check_names("components", settings.components, COMPONENT_NAMES)
    _check_names("disable_rewrites", settings.disable_rewrites, EXACT)
    _check_names("quantize", settings.quantize, COMPONENT_NAMES)
    models = {name: settings.of_model(name) for name in settings.models}
    for name, model in models.items():
        chosen = model.components or ()
        _check_names(f"models.{name}.components", chosen, COMPONENT_NAMES)
        _check_names(f"models.{name}.precision", model.precision, ("default", *COMPONENT_NAMES))
        for component in model.precision.keys() - {"default", *chosen}:
            raise InvalidArgumentError(
                f"models.{name}.precision has {component}, and only engines have a precision: "
                "add it to components"
            )
    for name in settings.quantize:
        if not any(name in (model.components or ()) for model in models.values()):
            raise InvalidArgumentError(
                f"quantize has {name}, and only engines are quantised: add it to components",
                field="quantize",
            )
    return Selection(settings, models, best_precision(device))


def _check_names(setting: str, given: Iterable[str], known: tuple[str, ...]) -> None:
    for name in given:
        if name not in known:
            raise InvalidArgumentError(
                f"{setting} has {quoted(name)}; {suggestion(name, known)}", field=setting
            )
