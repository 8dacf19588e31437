"""A loaded upscaler. It is a model of its own, so that one engine serves it after any other."""

from typing import Any

import torch

from warmkiln_service.memory.placed_modules import PlacedModules
from warmkiln_service.models.parts import Part
from warmkiln_service.pipeline.components.upscalers import UPSCALER
from warmkiln_service.pipeline.families.upscalers import UPSCALING
from warmkiln_service.pipeline.model import Model
from warmkiln_service.pipeline.precisions import PrecisionRule

UPSCALERS = "the upscalers"  # stands for them all, in tables that are by model


class Upscaler(Model):
    def __init__(
        self,
        name: str,
        part: Part,
        device: torch.device,
        placed_modules: PlacedModules,
        precisions: PrecisionRule,
    ) -> None:
        super().__init__(
            name, UPSCALING, {UPSCALER.part: part}, device, {}, placed_modules, precisions
        )
        self.config: Any = part.value.config

    @property
    def settings_name(self) -> str:
        return UPSCALERS

    def _read_its_pipeline(self, distilled: bool | None) -> None:
        self.traits = self.family.traits(self.parts, {})
        self.defaults = self.traits.defaults
