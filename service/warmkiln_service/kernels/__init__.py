"""C++ kernels for fp32 or bf16 on a CPU. A reference in PyTorch defines the result of each."""

import torch

from warmkiln_service.kernels import attention, group_norm, linear, strassen, winograd
from warmkiln_service.kernels.int8 import product, rounding

__all__ = ["attention", "group_norm", "linear", "product", "rounding", "strassen", "winograd"]

ATTENTION = torch.ops.warmkiln.block_attention.default
GROUP_NORM = torch.ops.warmkiln.fused_group_norm.default
LINEAR = torch.ops.warmkiln.fused_linear.default
STRASSEN = torch.ops.warmkiln.strassen_linear.default
WINOGRAD = torch.ops.warmkiln.winograd_conv.default
ROUNDED_TOKENS = torch.ops.warmkiln.rounded_tokens.default
ROUNDED_GATE = torch.ops.warmkiln.rounded_gate.default
INT8_LINEAR = torch.ops.warmkiln.int8_linear.default
KERNELS = (
    *(ATTENTION, GROUP_NORM, LINEAR, STRASSEN, WINOGRAD),
    *(ROUNDED_TOKENS, ROUNDED_GATE, INT8_LINEAR),
)
