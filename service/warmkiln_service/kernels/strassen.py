"""A large linear layer in fp32, with what comes after it."""

import torch.nn.functional as F
from torch import Tensor

from warmkiln_service.kernels.base import finished, kernel, wide


@kernel
def strassen_linear(
    tokens: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    gate: Tensor | None,
    residual: Tensor | None,
) -> Tensor:
    """The reference of strassen.cpp. The weight may be in bf16."""
    return finished(F.linear(tokens, wide(weight)), bias, gate, residual)


@strassen_linear.register_fake
def _(tokens: Tensor, weight: Tensor, *rest: object) -> Tensor:
    return tokens.new_empty(*tokens.shape[:-1], weight.shape[0])
