"""A linear layer on rounded tokens and int8 weights, with what comes after it."""

import torch
import torch.nn.functional as F
from torch import Tensor

from warmkiln_service.kernels.base import finished, kernel
from warmkiln_service.kernels.int8.rounding import apart


@kernel
def int8_linear(
    rounded: Tensor,
    weight: Tensor,
    scales: Tensor,
    bias: Tensor | None,
    gate: Tensor | None,
    residual: Tensor | None,
    in_bf16: bool,
) -> Tensor:
    """The reference of product.cpp. `scales` and `gate` are in fp32."""
    codes, token_scales = apart(rounded)
    sums = F.linear(codes.double(), weight.double())  # exact, and much faster than in integers
    output = finished(sums.float() * (token_scales * scales.flatten()), bias, gate, residual)
    return output.bfloat16() if in_bf16 else output


@int8_linear.register_fake
def _(rounded: Tensor, weight: Tensor, *rest: object) -> Tensor:
    *_, in_bf16 = rest
    dtype = torch.bfloat16 if in_bf16 else torch.float32
    return rounded.new_empty(*rounded.shape[:-1], weight.shape[0], dtype=dtype)
