"""Tokens turned by ConvRot's matrix and rounded to int8, with the norm or the gate before that."""

from enum import IntEnum

import torch
import torch.nn.functional as F
from torch import Tensor

from warmkiln_service.kernels.base import for_each_token, kernel
from warmkiln_service.models.quantized.convrot import turned
from warmkiln_service.models.quantized.int8 import in_int8

SCALE_BYTES = 16  # a rounded row ends in its scale in fp32, and then zeros


class Norm(IntEnum):
    NONE, RMS, LAYER = range(3)


class Activation(IntEnum):
    SILU, GELU, GELU_BY_TANH = range(3)


def with_scales(codes: Tensor, scales: Tensor) -> Tensor:
    return torch.cat([codes, F.pad(scales.view(torch.int8), (0, SCALE_BYTES - 4))], -1)


def apart(rounded: Tensor) -> tuple[Tensor, Tensor]:
    """The codes, and their scales."""
    codes = rounded[..., :-SCALE_BYTES]
    ending = rounded[..., -SCALE_BYTES:]
    return codes, ending.contiguous().view(torch.float32)[..., :1]


@kernel
def rounded_tokens(
    tokens: Tensor,
    gain: Tensor | None,
    offset: Tensor | None,
    norm: int,
    epsilon: float,
    group: int,
) -> Tensor:
    """A reference of rounding.cpp. `gain` and `offset` are in fp32."""
    tokens = tokens.float()
    if norm == Norm.LAYER:
        tokens = tokens - tokens.mean(-1, keepdim=True)
    if norm != Norm.NONE:
        tokens = F.rms_norm(tokens, tokens.shape[-1:], eps=epsilon)
    if gain is not None:
        tokens = tokens * for_each_token(gain, tokens)
    if offset is not None:
        tokens = tokens + for_each_token(offset, tokens)
    return with_scales(*in_int8(turned(tokens, group)))


@rounded_tokens.register_fake
def _(tokens: Tensor, *rest: object) -> Tensor:
    return tokens.new_empty(*tokens.shape[:-1], tokens.shape[-1] + SCALE_BYTES, dtype=torch.int8)


@kernel
def rounded_gate(
    leading: Tensor | None,
    gates: Tensor,
    values: Tensor | None,
    gate_start: int,
    value_start: int,
    width: int,
    activation: int,
    group: int,
) -> Tensor:
    """A reference of rounding.cpp. The channels of `leading` come before the gated ones."""
    tokens = gates.narrow(-1, gate_start, width).float()
    if activation == Activation.SILU:
        tokens = F.silu(tokens)
    else:
        tokens = F.gelu(tokens, approximate="none" if activation == Activation.GELU else "tanh")
    if values is not None:
        tokens = tokens * values.narrow(-1, value_start, width)
    if leading is not None:
        tokens = torch.cat([leading.float(), tokens], -1)
    return with_scales(*in_int8(turned(tokens, group)))


@rounded_gate.register_fake
def _(leading: Tensor | None, gates: Tensor, values: object, *settings: int) -> Tensor:
    _, _, width, *_ = settings
    channels = width + (0 if leading is None else leading.shape[-1])
    return gates.new_empty(*gates.shape[:-1], channels + SCALE_BYTES, dtype=torch.int8)
