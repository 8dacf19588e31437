"""Up to three linear layers on one input, with what comes before and after them."""

import torch
import torch.nn.functional as F
from torch import Tensor

from warmkiln_service.kernels.base import kernel, wide


@kernel
def fused_linear(
    tokens: Tensor,
    weight: Tensor,
    second: Tensor | None,
    third: Tensor | None,
    bias: Tensor | None,
    gain: Tensor | None,
    offset: Tensor | None,
    residual: Tensor | None,
    epsilon: float,
    gated: bool,
    depth: int,
) -> Tensor:
    """The reference of linear.cpp. `depth` words of input channels are multiplied at a time."""
    if gain is not None and offset is not None:
        normed = F.layer_norm(wide(tokens), gain.shape, wide(gain), wide(offset), epsilon)
        tokens = normed.to(tokens.dtype)
    weights = torch.cat([each for each in (weight, second, third) if each is not None])
    output = F.linear(wide(tokens), wide(weights), None if bias is None else wide(bias))
    if gated:
        values, gates = output.chunk(2, -1)
        output = values * F.gelu(gates)
    return (output if residual is None else output + residual).to(tokens.dtype)


@fused_linear.register_fake
def _(tokens: Tensor, weight: Tensor, second: object, third: object, *rest: object) -> Tensor:
    *_, gated, _ = rest
    rows = weight.shape[0] * (1 + (second is not None) + (third is not None))
    return tokens.new_empty(*tokens.shape[:-1], rows // 2 if gated else rows)
