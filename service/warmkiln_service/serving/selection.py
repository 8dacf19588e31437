"""From the operator's settings and the hardware: which components get engines, and of what kind."""

from collections.abc import Iterable
from dataclasses import dataclass
from importlib.util import find_spec

import torch

from warmkiln.errors import FailedPreconditionError, InvalidArgumentError, quoted, suggestion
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
    precision: Precision

    def compiles(self, component: Component) -> bool:
        return component.name in self.settings.components

    def components(self, model: Model) -> list[str]:
        return list(dict.fromkeys(c.name for c in model.family.components if self.compiles(c)))

    def recipe(self, model: Model, component: Component) -> Recipe:
        if not self.compiles(component):
            return Recipe()  # no response lists it, so it must run as plain as can be
        # A VAE says so if its values overflow fp16.
        overflows = getattr(model.parts[component.part].config, "force_upcast", False)
        return Recipe(
            "fp32" if self.precision == "fp16" and overflows else self.precision,
            self.settings.disable_rewrites,
            self.settings.quantize.get(component.name),
            self.settings.quantize_layers,
        )


def select(settings: Settings, device: torch.device) -> Selection:
    _check_names("components", settings.components, COMPONENT_NAMES)
    _check_names("disable_rewrites", settings.disable_rewrites, EXACT)
    _check_names("quantize", settings.quantize, COMPONENT_NAMES)
    for name in settings.quantize:
        if name not in settings.components:
            raise InvalidArgumentError(
                f"quantize has {name}, and only engines are quantised: add it to components",
                field="quantize",
            )
    if settings.quantize and find_spec("torchao") is None:
        raise FailedPreconditionError("quantize needs torchao: pip install 'warmkiln[int8]'")
    precision = best_precision(device) if settings.precision == "auto" else settings.precision
    return Selection(settings, precision)


def _check_names(setting: str, given: Iterable[str], known: tuple[str, ...]) -> None:
    for name in given:
        if name not in known:
            raise InvalidArgumentError(
                f"{setting} has {quoted(name)}; {suggestion(name, known)}", field=setting
            )
