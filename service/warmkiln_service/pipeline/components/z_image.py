"""Z-Image's transformer, kept within fp16's range.

A norm follows each block's attention and its feed-forward, so training let them grow past 65,504.
At fp16 their last layers get each token scaled down, and give it back in fp32 for the norm.
"""

from functools import partial, wraps
from typing import Any

import torch
import torch.nn.functional as F
from diffusers.models.transformers import transformer_z_image as usual
from torch import Tensor, nn

from warmkiln_service.models.module_copies import with_children


def _within_fp16(layer: nn.Module, tokens: Tensor) -> Tensor:
    """The layer has no bias, so the scaling changes only the rounding."""
    scale = tokens.abs().amax(-1, keepdim=True).float().clamp(min=1)
    result: Tensor = layer((tokens / scale).half())
    return result.float() * scale


class _FeedForward(usual.FeedForward):  # type: ignore[misc]
    stands_for = usual.FeedForward

    def forward(self, x: Tensor) -> Any:
        if x.dtype != torch.float16:
            return super().forward(x)
        return _within_fp16(self.w2, F.silu(self.w1(x)).float() * self.w3(x))


class _AttentionProcessor(usual.ZSingleStreamAttnProcessor):  # type: ignore[misc]
    stands_for = usual.ZSingleStreamAttnProcessor

    def __call__(
        self,
        attn: Any,
        hidden_states: Tensor,
        encoder_hidden_states: Tensor | None = None,
        attention_mask: Tensor | None = None,
        freqs_cis: Tensor | None = None,
    ) -> Any:
        if hidden_states.dtype == torch.float16:
            attn = with_children(attn, to_out=[partial(_within_fp16, attn.to_out[0])])
        return super().__call__(
            attn, hidden_states, encoder_hidden_states, attention_mask, freqs_cis
        )


def keep_within_fp16(block: Any) -> None:
    block.feed_forward.__class__ = _FeedForward
    block.attention.set_processor(_AttentionProcessor())


class ZImageTransformer2DModel(usual.ZImageTransformer2DModel):  # type: ignore[misc]
    """It keeps diffusers' name, by which configs and converters know it."""

    # diffusers reads a config by the signature.
    @wraps(usual.ZImageTransformer2DModel.__init__)  # type: ignore[misc]
    def __init__(self, *arguments: Any, **settings: Any) -> None:
        super().__init__(*arguments, **settings)
        for block in self.modules():
            if isinstance(block, usual.ZImageTransformerBlock):
                keep_within_fp16(block)
