"""Attention with no mask, on whichever of PyTorch's CUDA kernels is fastest for its shape."""

from collections.abc import Iterator, Sequence
from functools import partial
from types import MappingProxyType

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.backends import cuda
from torch.fx import Node

from warmkiln_service.rewrites.base import Context, Rewrite
from warmkiln_service.rewrites.graph import Graph, arguments, aten, shape, value
from warmkiln_service.rewrites.tuning import PYTORCH, Candidates, noise

_ALIGNMENT = 8  # for other sizes of head, only PyTorch's own choice pads them


def cudnn(query: Tensor, key: Tensor, values: Tensor, scale: float | None) -> Tensor:
    found: Sequence[Tensor] = aten._scaled_dot_product_cudnn_attention(
        query, key, values, None, False, scale=scale
    )
    return found[0]


def flash(query: Tensor, key: Tensor, values: Tensor, scale: float | None) -> Tensor:
    found: Sequence[Tensor] = aten._scaled_dot_product_flash_attention(
        query, key, values, scale=scale
    )
    return found[0]


def efficient(query: Tensor, key: Tensor, values: Tensor, scale: float | None) -> Tensor:
    found: Sequence[Tensor] = aten._scaled_dot_product_efficient_attention(
        query, key, values, None, False, scale=scale
    )
    return found[0]


_KERNELS = MappingProxyType(
    {
        "cudnn": (cudnn, cuda.can_use_cudnn_attention),
        "flash": (flash, cuda.can_use_flash_attention),
        "efficient": (efficient, cuda.can_use_efficient_attention),
    }
)


def _candidates(examples: list[Tensor], device: torch.device) -> Candidates:
    # As the projections leave them: tokens first, and then heads.
    query, key, values = (
        noise(*each.transpose(1, 2).shape, dtype=each.dtype).to(device).transpose(1, 2)
        for each in examples
    )
    work = cuda.SDPAParams(query, key, values, None, 0.0, False, False)
    usable = {
        name: partial(kernel, query, key, values, None)
        for name, (kernel, can_use) in _KERNELS.items()
        if can_use(work)
    }
    return usable or {PYTORCH: partial(F.scaled_dot_product_attention, query, key, values)}


def _find(graph: Graph, context: Context) -> Iterator[tuple[Node, Node]]:
    if context.device.type != "cuda":
        return
    for node in graph.calls(aten.scaled_dot_product_attention.default):
        given = arguments(node)
        tensors = [given[name] for name in ("query", "key", "value")]
        is_special = given["attn_mask"] or given["is_causal"] or given["enable_gqa"]
        if is_special or len(shape(node)) != 4 or shape(node)[-1] % _ALIGNMENT:
            continue
        (rows, heads, queries, size), keys = shape(node), shape(given["key"])[2]
        chosen = context.tuner.fastest(
            f"attention {rows} rows, {queries} queries, {keys} keys, {heads} heads of {size}",
            partial(_candidates, list(map(value, tensors)), context.device),
        )
        if chosen != PYTORCH:
            yield node, graph.call(_KERNELS[chosen][0], *tensors, given["scale"])


GPU_ATTENTION = Rewrite("attention", _find, targets=("gpu",), for_profiles=True)
