"""Attention on [batch, tokens, channels], with no copy to split or join the heads."""

import torch.nn.functional as F
from torch import Tensor

from warmkiln_service.kernels.base import kernel


@kernel
def block_attention(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    query_start: int,
    key_start: int,
    value_start: int,
    heads: int,
    size: int,
    scale: float,
) -> Tensor:
    """The reference of attention.cpp. A start is a first channel, so one tensor holds all."""
    q, k, v = (
        tensor.narrow(2, start, heads * size).unflatten(2, (heads, size)).transpose(1, 2)
        for tensor, start in ((queries, query_start), (keys, key_start), (values, value_start))
    )
    output = F.scaled_dot_product_attention(q, k, v, scale=scale)
    return output.transpose(1, 2).flatten(2).contiguous()


@block_attention.register_fake
def _(queries: Tensor, keys: Tensor, values: Tensor, *settings: int) -> Tensor:
    *_, heads, size, _ = settings
    return queries.new_empty(*queries.shape[:2], heads * size)
