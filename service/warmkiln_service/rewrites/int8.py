"""Linear layers multiplied in rotated int8. Lossy, so only when asked for, or if a file is made so.

A large module has its int8 layers packed already. Any other's weights are rounded as a layout.
"""

import math
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from warmkiln_service import kernels
from warmkiln_service.kernels.int8.rounding import Norm
from warmkiln_service.models.quantized.convrot import turned
from warmkiln_service.models.quantized.int8 import can_multiply, group_for, in_int8, rounded_weight
from warmkiln_service.models.quantized.packed_layers import INT8_SCALES, VALUES
from warmkiln_service.models.quantized.rounded_layers import stays_wide
from warmkiln_service.rewrites.base import Context, Rewrite
from warmkiln_service.rewrites.graph import Graph, arguments, aten, shape, value
from warmkiln_service.rewrites.linear import Sample
from warmkiln_service.rewrites.tuning import PYTORCH, Candidates, Tuner, noise

_METHOD = "int8_dynamic"
_CODES, _SCALES = "rotated_int8_values", "rotated_int8_scales"
_LAYOUTS = {
    _CODES: lambda weight: rounded_weight(weight)[0],
    _SCALES: lambda weight: rounded_weight(weight)[1],
}
_SPARE_ROWS = 16  # CUDA's product takes no fewer than 17 rows


class _Int8Layer(NamedTuple):
    tokens: Node  # as they are before they are turned
    group: int
    packed: tuple[Node, Node] | None  # its codes and their scales


def rounded_by_operators(tokens: Tensor, group: int) -> tuple[Tensor, Tensor]:
    codes, scales = in_int8(turned(tokens, group).float())
    return F.pad(codes.reshape(-1, codes.shape[-1]), (0, 0, 0, _SPARE_ROWS)), scales


def product_by_operators(
    rounded: tuple[Tensor, Tensor],
    weight: Tensor,
    scales: Tensor,
    bias: Tensor | None,
    dtype: torch.dtype,
) -> Tensor:
    """On a GPU's integer tensor cores. The compiler fuses all after the product with its reader."""
    codes, token_scales = rounded
    sums = torch._int_mm(codes, weight.T)[: token_scales.numel()]
    output = sums.view(*token_scales.shape[:-1], -1) * (token_scales * scales.flatten())
    return (output if bias is None else output + bias).to(dtype)


def _layer_of(graph: Graph, context: Context, node: Node) -> _Int8Layer | None:
    tokens, weight, _ = arguments(node).values()
    if INT8_SCALES in (held := graph.weights_behind(weight)):
        product = tokens.args[0]  # `turned` splits the channels into groups, and joins them again
        groups, matrix = product.args
        return _Int8Layer(groups.args[0], shape(matrix)[0], (held[VALUES], held[INT8_SCALES]))
    if context.recipe.packed_int8 or not graph.is_stored_weight(weight):
        return None
    if stays_wide(graph.sources[weight].name) or not can_multiply(*shape(weight)):
        return None
    return _Int8Layer(tokens, group_for(shape(weight)[1]), None)


def _on_kernels(tuner: Tuner, sample: Sample, layer: _Int8Layer) -> Candidates:
    tokens, weight, bias, residual = sample.operands()
    codes, scales = in_int8(weight)

    def in_integers() -> Tensor:
        plain = None, None, Norm.NONE, 0.0, layer.group
        rounded = tuner.run_kernel(kernels.ROUNDED_TOKENS, tokens, *plain)
        rest = bias, None, residual, sample.dtype == torch.bfloat16
        return tuner.run_kernel(kernels.INT8_LINEAR, rounded, codes, scales, *rest)

    def widened() -> Tensor:
        return F.linear(turned(tokens, layer.group), (codes * scales).to(sample.dtype), bias)

    # The earlier wins a tie: a packed weight is rounded already, and another need not be.
    if layer.packed:
        return {_METHOD: in_integers, PYTORCH: widened}
    return {**sample.candidates(tuner), _METHOD: in_integers}


def _by_operators(device: torch.device, sample: Sample, layer: _Int8Layer) -> Candidates:
    """The rounding and the scales are left out, as the compiler fuses them with other work."""
    tokens = noise(sample.tokens + _SPARE_ROWS, sample.inputs, dtype=sample.dtype).to(device)
    weight = noise(sample.outputs, sample.inputs, dtype=sample.dtype).to(device)
    token_codes = in_int8(tokens)[0]
    codes = in_int8(weight)[0]
    matrix = noise(layer.group, layer.group, dtype=sample.dtype).to(device)

    def turn() -> Tensor:
        return tokens.view(-1, layer.group) @ matrix

    def widened() -> Tensor:
        return F.linear(turn().view(tokens.shape), codes.to(sample.dtype))

    def in_integers() -> Tensor:
        turn()
        return torch._int_mm(token_codes, codes.T)

    if layer.packed:
        return {_METHOD: in_integers, PYTORCH: widened}
    return {PYTORCH: partial(F.linear, tokens, weight), _METHOD: in_integers}


def _is_faster(context: Context, node: Node, layer: _Int8Layer, has_kernels: bool) -> bool:
    sample = Sample.of(node)
    if context.recipe.target == "gpu":  # a part of the work would leave most of it idle
        sample = Sample(math.prod(shape(node)[:-1]), sample.inputs, shape(node)[-1], sample.dtype)
    if has_kernels:
        candidates = partial(_on_kernels, context.tuner, sample, layer)
    else:
        candidates = partial(_by_operators, context.device, sample, layer)
    return context.tuner.fastest(f"{_METHOD} {sample}", candidates) == _METHOD


def _find(graph: Graph, context: Context) -> Iterator[tuple[Node, Node]]:
    recipe, rounded = context.recipe, dict[object, Node]()  # several layers may read one input
    for node in graph.calls(aten.linear.default):
        if not (layer := _layer_of(graph, context, node)):
            continue
        has_kernels = recipe.target == "cpu" and recipe.precision != "fp16"
        has_kernels &= context.suits_kernels(node)
        if recipe.quantize_layers != "all" and not _is_faster(context, node, layer, has_kernels):
            continue
        _, weight, bias = arguments(node).values()
        held = layer.packed or [graph.laid_out(weight, *each) for each in _LAYOUTS.items()]
        key = (layer.tokens, layer.group)
        dtype = value(node).dtype
        if not has_kernels:
            rounded[key] = rounded.get(key) or graph.call(rounded_by_operators, *key)
            yield node, graph.call(product_by_operators, rounded[key], *held, bias, dtype)
            continue
        plain = layer.tokens, None, None, Norm.NONE.value, 0.0, layer.group
        rounded[key] = rounded.get(key) or graph.call(kernels.ROUNDED_TOKENS, *plain)
        rest = bias, None, None, dtype == torch.bfloat16
        yield node, graph.call(kernels.INT8_LINEAR, rounded[key], *held, *rest)


INT8 = Rewrite(
    "int8", _find, _LAYOUTS, targets=("cpu", "gpu"), for_profiles=True, methods=("int8_dynamic",)
)
