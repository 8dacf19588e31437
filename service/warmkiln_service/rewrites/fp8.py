"""Linear layers multiplied in fp8. Lossy, so only when asked for.

Their weights are packed already. The tokens are scaled and rounded as they come, by plain
operators, which the compiler fuses with the norm or the gate before them.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, nn
from torch.fx import Node

from warmkiln_service.models.quantized.fp8 import in_fp8, row_scales
from warmkiln_service.models.quantized.packed_layers import FP8_SCALES, VALUES, packed_layers
from warmkiln_service.rewrites.base import Context, Rewrite
from warmkiln_service.rewrites.graph import Graph, arguments, aten, value


def on_a_gpu(tokens: Tensor, scales: Tensor, weight: Tensor, weight_scales: Tensor) -> Tensor:
    """bf16 is the one result that every GPU gives with a scale for each row."""
    both = scales.reshape(-1, 1), weight_scales.reshape(1, -1)
    rows = tokens.reshape(-1, weight.shape[1])
    product = torch._scaled_mm(rows, weight.T, *both, out_dtype=torch.bfloat16, use_fast_accum=True)
    return product.reshape(*tokens.shape[:-1], -1)


def on_a_cpu(tokens: Tensor, scales: Tensor, weight: Tensor, weight_scales: Tensor) -> Tensor:
    """It takes only one scale for a whole tensor."""
    one = scales.new_ones(())
    rows = tokens.reshape(-1, weight.shape[1])
    product = torch._scaled_mm(rows, weight.T, one, one, out_dtype=torch.float32)
    return product.reshape(*tokens.shape[:-1], -1) * scales * weight_scales.flatten()


def finished(product: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    return (product if bias is None else product + bias).to(dtype)


def _find(graph: Graph, context: Context) -> Iterator[tuple[Node, Node]]:
    multiply = on_a_gpu if context.recipe.target == "gpu" else on_a_cpu
    rounded = dict[Node, tuple[Node, Node]]()  # attention's three layers read the same tokens
    for node in graph.calls(aten.linear.default):
        tokens, weight, bias = arguments(node).values()
        if FP8_SCALES not in (held := graph.weights_behind(weight)):
            continue
        if tokens not in rounded:
            scales = graph.call(row_scales, tokens)
            rounded[tokens] = graph.call(in_fp8, tokens, scales), scales
        product = graph.call(multiply, *rounded[tokens], held[VALUES], held[FP8_SCALES])
        yield node, graph.call(finished, product, bias, value(node).dtype)


@contextmanager
def rounding_to_fp8(module: nn.Module) -> Iterator[None]:
    """The twin in plain PyTorch: meanwhile, those layers round their tokens as an engine does."""

    def rounded(layer: nn.Module, given: tuple[Tensor]) -> Tensor:
        scales = row_scales(given[0])
        return (in_fp8(given[0], scales).float() * scales).to(given[0].dtype)

    with ExitStack() as hooks:
        for layer in packed_layers(module).values():
            if layer.packing.scales == FP8_SCALES:
                hooks.enter_context(layer.register_forward_pre_hook(rounded))
        yield


FP8 = Rewrite("fp8", _find, targets=("cpu", "gpu"), for_profiles=True, methods=("fp8",))
