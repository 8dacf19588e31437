"""What a job's stages call out to. A real run and a dry run differ only in these."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Protocol

import torch
from torch import Tensor

from warmkiln_service.models.parts import Part
from warmkiln_service.pipeline.call import Compute
from warmkiln_service.pipeline.clock import TimedStage
from warmkiln_service.pipeline.images.pictures import Pixels
from warmkiln_service.pipeline.shape import Shape
from warmkiln_service.pipeline.videos.clips import Clip

PassName = Literal["prior", "base", "hires", "refiner", "upscale"]


class WithModules(Protocol):
    def __call__(
        self, parts: Sequence[Part], stage: TimedStage, work: Callable[..., Any], working: int = 0
    ) -> Any:
        """Calls `work` on the device with the parts' own modules, which take and give fp32."""


@dataclass(frozen=True)
class Progress:
    pass_name: PassName
    step: int
    total: int
    shape: Shape
    latents: Tensor | None  # None where they are not a picture yet
    frame: Callable[[], Pixels] | None = None  # decodes a video's preview
    index: int = 0  # of the seed, where they are drawn in turn


@dataclass(frozen=True)
class Hooks:
    compute: Compute  # a component's call
    device: torch.device
    with_modules: WithModules  # for those that are no component
    is_dry: bool = False  # then no tensor has values
    remembered: Callable[[Hashable, Callable[[], Any]], Any] = lambda key, encode: encode()
    on_stage: Callable[[], None] = lambda: None  # as each begins
    on_step: Callable[[Progress], None] = lambda progress: None
    on_clip: Callable[[Clip], None] = lambda clip: None  # it reads all the frames before it returns
    warn: Callable[[str], None] = lambda text: None
    safety_checker: Any = None
