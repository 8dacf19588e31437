"""Z-Image's ControlNet, and the sections of the transformer's work that it builds on.

diffusers' class borrows the transformer's layers, and hands a growing stack from block to block.
Here the two modules take turns, so each keeps its own plans, LoRAs and place in memory.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from diffusers import ConfigMixin, ModelMixin
from diffusers.configuration_utils import register_to_config
from diffusers.models.transformers.transformer_z_image import (
    ADALN_EMBED_DIM,
    SEQ_MULTI_OF,
    ZImageTransformerBlock,
)
from torch import Tensor, nn

from warmkiln_service.backends.base import Tensors
from warmkiln_service.pipeline.components import SECTION, hints
from warmkiln_service.pipeline.components.z_image import keep_within_fp16

# The sections, in the order that they run. The transformer has the first and the third.
EMBED, REFINE_CONTROL, REFINE, HINTS = "embed", "refine control", "refine", "hints"
_PATCH, _EMBEDDER = 2, "2-1"
_NO_OMNI = None, None, None  # as the transformer calls its blocks, so that its plans take the call


class ZImageControlBlock(ZImageTransformerBlock):  # type: ignore[misc]
    def __init__(self, is_first: bool, *sizes: Any) -> None:
        super().__init__(0, *sizes)
        self.before_proj = nn.Linear(self.dim, self.dim) if is_first else None
        self.after_proj = nn.Linear(self.dim, self.dim)

    def forward(
        self, context: Tensor, base: Tensor | None, freqs: Tensor, time: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The next block's context, and a hint. The first block adds the transformer's tokens."""
        if self.before_proj:
            context = self.before_proj(context) + base
        context = super().forward(context, None, freqs, time)
        return context, self.after_proj(context)


class ZImageControlNetModel(ModelMixin, ConfigMixin):  # type: ignore[misc]
    """It has the name, the config and the tensors of diffusers' class."""

    @register_to_config  # type: ignore[untyped-decorator]
    def __init__(
        self,
        control_layers_places: Sequence[int] = (0,),
        control_refiner_layers_places: Sequence[int] | None = None,
        control_in_dim: int = 16,
        add_control_noise_refiner: str | None = None,  # the stack that gives the refiner's hints
        all_patch_size: Sequence[int] = (2,),
        all_f_patch_size: Sequence[int] = (1,),
        dim: int = 3840,
        n_refiner_layers: int = 2,
        n_heads: int = 30,
        n_kv_heads: int = 30,
        norm_eps: float = 1e-5,
        qk_norm: bool = True,
    ) -> None:
        super().__init__()
        sizes = dim, n_heads, n_kv_heads, norm_eps, qk_norm

        def stack(count: int) -> nn.ModuleList:
            return nn.ModuleList(ZImageControlBlock(not at, *sizes) for at in range(count))

        embedder = nn.Linear(_PATCH**2 * control_in_dim, dim)
        self.control_all_x_embedder = nn.ModuleDict({_EMBEDDER: embedder})
        self.control_layers = stack(len(control_layers_places))
        if add_control_noise_refiner == "control_noise_refiner":
            self.control_noise_refiner = stack(n_refiner_layers)
        elif add_control_noise_refiner is None:
            plain = (ZImageTransformerBlock(0, *sizes) for _ in range(n_refiner_layers))
            self.control_noise_refiner = nn.ModuleList(plain)
        elif add_control_noise_refiner != "control_layers":
            raise ValueError(f"add_control_noise_refiner is {add_control_noise_refiner!r}")
        for block in self.modules():
            if isinstance(block, ZImageTransformerBlock):
                keep_within_fp16(block)


def run_control(net: Any, inputs: Any) -> Tensors:
    config = net.config
    time = inputs["time"]
    scale = inputs["scale"]
    if inputs[SECTION] == HINTS:
        context, base = (torch.cat([inputs[n], inputs["text"]], 1) for n in ("context", "image"))
        freqs = torch.view_as_complex(torch.cat([inputs["image_freqs"], inputs["text_freqs"]], 1))
        _, made = _through(net.control_layers, context, base, freqs, time)
        placed = zip(config.control_layers_places, (each * scale for each in made), strict=True)
        return hints.with_output(hints.named_hints(hints.BLOCKS, placed))
    image = inputs["image"]
    freqs = torch.view_as_complex(inputs["image_freqs"])
    # Its further channels are for inpainting.
    latents = inputs["condition"]
    latents = F.pad(latents, (0, 0, 0, 0, 0, config.control_in_dim - latents.shape[1]))
    patches = latents.unfold(2, _PATCH, _PATCH).unfold(3, _PATCH, _PATCH).permute(0, 2, 3, 4, 5, 1)
    context = net.control_all_x_embedder[_EMBEDDER](patches.flatten(3).flatten(1, 2))
    context = torch.cat([context, image[:, context.shape[1] :]], 1)  # the transformer's padding
    if not config.add_control_noise_refiner:
        for block in net.control_noise_refiner:
            context = block(context, None, freqs, time)
        return {"output": context}
    context, made = _through(
        getattr(net, config.add_control_noise_refiner), context, image, freqs, time
    )
    placed = zip(config.control_refiner_layers_places, (e * scale for e in made), strict=False)
    return {"output": context, **hints.named_hints(hints.BLOCKS, placed)}


def _through(
    blocks: nn.ModuleList, context: Tensor, base: Tensor, freqs: Tensor, time: Tensor
) -> tuple[Tensor, list[Tensor]]:
    made = []
    for at, block in enumerate(blocks):
        context, hint = block(context, None if at else base, freqs, time)
        made.append(hint)
    return context, made


def run_section(transformer: Any, inputs: Any) -> Tensors:
    """All rows have one size and one prompt, so none needs a mask."""
    if inputs[SECTION] == EMBED:
        return _embedded(transformer, inputs["x"], inputs["t"], inputs["cap_feats"])
    image = inputs["image"]
    freqs = torch.view_as_complex(inputs["image_freqs"])
    added = hints.as_arguments(inputs).get(hints.BLOCKS, {})
    for at, block in enumerate(transformer.noise_refiner):
        image = block(image, None, freqs, inputs["time"], *_NO_OMNI)
        image = image + added[at] if at in added else image
    return {"output": image}


def _embedded(transformer: Any, x: Tensor, t: Tensor, cap_feats: Tensor) -> Tensors:
    patches, texts, _, image_ids, text_ids, image_padding, text_padding = (
        transformer.patchify_and_embed(list(x), list(cap_feats), _PATCH, 1)
    )
    image = transformer.all_x_embedder[_EMBEDDER](torch.stack(patches))
    image, image_freqs, *_ = transformer._prepare_sequence(
        list(image), image_ids, image_padding, transformer.x_pad_token, None, x.device
    )
    text = transformer.cap_embedder(torch.stack(texts))
    text, text_freqs, *_ = transformer._prepare_sequence(
        list(text), text_ids, text_padding, transformer.cap_pad_token, None, x.device
    )
    for block in transformer.context_refiner:
        text = block(text, None, text_freqs)
    return {
        "output": image,
        "text": text,
        "image_freqs": torch.view_as_real(image_freqs),
        "text_freqs": torch.view_as_real(text_freqs),
        "time": transformer.t_embedder(t * transformer.t_scale).type_as(x),
    }


def blank_section(config: Any, inputs: Any) -> Tensors:
    """Of either module."""
    if inputs[SECTION] != EMBED:
        return {"output": inputs["image"]}
    rows, _, _, height, width = inputs["x"].shape
    counts = height * width // _PATCH**2, inputs["cap_feats"].shape[1]
    image, text = (count + -count % SEQ_MULTI_OF for count in counts)
    pairs = config.dim // config.n_heads // 2
    zero = inputs["x"].new_zeros(())
    return {
        "output": zero.expand(rows, image, config.dim),
        "text": zero.expand(rows, text, config.dim),
        "image_freqs": zero.new_zeros(rows, image, pairs, 2),
        "text_freqs": zero.new_zeros(rows, text, pairs, 2),
        "time": zero.expand(rows, min(config.dim, ADALN_EMBED_DIM)),
    }
