"""From a request's pictures to the further inputs of its UNet."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from PIL import Image
from torch import Tensor
from transformers import CLIPImageProcessorPil

from warmkiln.manifests import key_digest
from warmkiln_service.backends.base import Tensors
from warmkiln_service.models.parts import Part
from warmkiln_service.pipeline.components import Component, adapters
from warmkiln_service.pipeline.components.image_attention import KEYS, VALUES
from warmkiln_service.pipeline.shape import Shape

_WIDEST_RATIO = 8
Run = Callable[[Component, Part, Tensors], Tensors]


@dataclass(frozen=True)
class LoadedAdapter:
    adapter: Part
    encoder: Part

    @property
    def hash(self) -> str:
        return key_digest({"adapter": self.adapter.hash, "encoder": self.encoder.hash})

    def pixels_of(self, picture: Image.Image) -> Tensor:
        """As CLIP reads it. All of a thin picture would be enlarged, so its ends go first."""
        side = self.encoder.value.config.image_size
        most = _WIDEST_RATIO * min(picture.size)
        left, top = (max(0, each - most) // 2 for each in picture.size)
        middle = picture.crop((left, top, picture.width - left, picture.height - top))
        processor = CLIPImageProcessorPil(size=side, crop_size=side)
        return torch.as_tensor(processor(middle, return_tensors="pt").pixel_values)


@dataclass(frozen=True, eq=False)
class ImagePrompt:
    loaded: LoadedAdapter
    pixels: Tensor
    scale: float


def unet_inputs(prompts: Sequence[ImagePrompt], shape: Shape, run: Run) -> Tensors:
    if not prompts:
        return {}
    halves = [[_projected(each, is_blank, run) for each in prompts] for is_blank in _halves(shape)]
    return {
        name: torch.cat(
            [
                torch.stack([each[at] for each in half], 1)
                for half in halves
                for _ in range(shape.batch_size)
            ]
        )
        for at, name in enumerate((KEYS, VALUES))
    }


def _halves(shape: Shape) -> list[bool]:
    return [True, False] if shape.guided else [False]


def _projected(prompt: ImagePrompt, is_blank: bool, run: Run) -> tuple[Tensor, Tensor]:
    """A Plus adapter was trained with a blank picture for its negative, and a plain one zeros."""
    adapter = prompt.loaded.adapter
    encoder = prompt.loaded.encoder
    if adapter.value.config.resampler:
        pixels = torch.zeros_like(prompt.pixels) if is_blank else prompt.pixels
        embedding = run(adapters.IMAGE_PATCHES, encoder, {"pixel_values": pixels})["output"]
    elif is_blank:
        embedding = torch.zeros(1, adapter.value.config.image_width)
    else:
        embedding = run(adapters.POOLED_IMAGE, encoder, {"pixel_values": prompt.pixels})["output"]
    made = run(adapters.IP_ADAPTER, adapter, {"embedding": embedding})
    return made["output"], made["values"] * prompt.scale
