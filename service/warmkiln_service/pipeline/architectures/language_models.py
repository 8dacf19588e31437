"""transformers' language models, less the parts that image models never run and files leave out."""

from typing import Any

from torch import nn
from transformers import MistralModel, Qwen3VLModel


class MistralLayers(MistralModel):  # type: ignore[misc]
    """FLUX.2 reads only what layers give, so ComfyUI's file ends after the last that is read."""

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self.norm = nn.Identity()


class Qwen3VLEncoder(Qwen3VLModel):  # type: ignore[misc]
    @property
    def model(self) -> "Qwen3VLEncoder":
        """Qwen-Image 2.1's pipeline expects a head around it."""
        return self
