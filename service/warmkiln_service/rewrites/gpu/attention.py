"""Attention with no mask, on whichever CUDA kernel is fastest for its shape."""

from collections.abc import Iterator, Sequence
from functools import partial
from types import MappingProxyType

import torch
from torch import Tensor
from torch.backends import cuda
from torch.fx import Node

from warmkiln_service.rewrites.base import Context, Rewrite
from warmkiln_service.rewrites.gpu import flash_libraries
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


def from_library(
    query: Tensor, key: Tensor, values: Tensor, scale: float | None, release: int
) -> Tensor:
    by_token = (each.transpose(1, 2) for each in (query, key, values))
    factor = query.shape[-1] ** -0.5 if scale is None else scale
    found: Tensor = flash_libraries.LIBRARY_ATTENTION(*by_token, release, factor)
    return found.transpose(1, 2)


# The earlier wins a tie. cuDNN is last, because it prepares a kernel for each new length.
_OF_PYTORCH = MappingProxyType(
    {
        "flash": (flash, cuda.can_use_flash_attention),
        "efficient": (efficient, cuda.can_use_efficient_attention),
        "cudnn": (cudnn, cuda.can_use_cudnn_attention),
    }
)


def _libraries() -> dict[str, int]:
    return {f"flash_attention_{release}": release for release in flash_libraries.installed()}


def _candidates(examples: list[Tensor], device: torch.device, more_tokens: int = 0) -> Candidates:
    def like(example: Tensor) -> Tensor:
        """As the projections leave them: tokens first, and then heads."""
        rows, heads, tokens, size = example.shape
        made = noise(rows, tokens + more_tokens, heads, size, dtype=example.dtype)
        return made.to(device).transpose(1, 2)

    query, key, values = map(like, examples)
    given = query, key, values, None
    work = cuda.SDPAParams(*given, 0.0, False, False)
    return {
        **{name: partial(from_library, *given, each) for name, each in _libraries().items()},
        **{n: partial(run, *given) for n, (run, can_use) in _OF_PYTORCH.items() if can_use(work)},
    }


def _find(graph: Graph, context: Context) -> Iterator[tuple[Node, Node]]:
    if context.device.type != "cuda":
        return
    for node in graph.calls(aten.scaled_dot_product_attention.default):
        given = arguments(node)
        tensors = [given[name] for name in ("query", "key", "value")]
        is_special = given["attn_mask"] or given["is_causal"] or given["enable_gqa"]
        if is_special or len(shape(node)) != 4 or shape(node)[-1] % _ALIGNMENT:
            continue
        (rows, heads, queries, size) = shape(node)
        keys = shape(given["key"])[2]
        candidates = partial(_candidates, list(map(value, tensors)), context.device)
        chosen = context.tuner.fastest(
            f"attention {rows} rows, {queries} queries, {keys} keys, {heads} heads of {size}",
            candidates,
            partial(candidates, more_tokens=1) if context.recipe.for_profile else None,
        )
        if chosen in _OF_PYTORCH:
            yield node, graph.call(_OF_PYTORCH[chosen][0], *tensors, given["scale"])
        elif chosen != PYTORCH:
            yield node, graph.call(from_library, *tensors, given["scale"], _libraries()[chosen])


GPU_ATTENTION = Rewrite("attention", _find, targets=("gpu",), for_profiles=True)
