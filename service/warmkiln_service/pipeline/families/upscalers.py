"""Upscalers, which have one module and no pipeline."""

from warmkiln_service.pipeline.components.upscalers import UPSCALER
from warmkiln_service.pipeline.families.base import Defaults, Family, Traits

UPSCALING = Family(
    name="upscaler",
    classes=(),
    pipelines={},
    denoiser=UPSCALER,
    decoder=UPSCALER,
    traits=lambda parts, options: Traits(Defaults(0, 0, 0), 1, ("upscale",), "unused"),
    conditions=lambda context: {},
    takes_loras=False,
)
