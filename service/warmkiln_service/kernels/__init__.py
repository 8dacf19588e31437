"""C++ kernels for fp32 or bf16 on a CPU. A reference in PyTorch defines the result of each."""

import torch

from warmkiln_service.kernels import attention, group_norm, linear, winograd

__all__ = ["attention", "group_norm", "linear", "winograd"]

ATTENTION = torch.ops.warmkiln.block_attention.default
GROUP_NORM = torch.ops.warmkiln.fused_group_norm.default
LINEAR = torch.ops.warmkiln.fused_linear.default
WINOGRAD = torch.ops.warmkiln.winograd_conv.default
KERNELS = (ATTENTION, GROUP_NORM, LINEAR, WINOGRAD)
