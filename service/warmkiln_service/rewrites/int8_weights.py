"""Linear layers and 1×1 convolutions whose weights alone are in int8. Lossy, so only when asked."""

from collections.abc import Iterator
from functools import partial

import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from warmkiln_service.models.quantized.int8 import in_int8
from warmkiln_service.rewrites.base import Context, Rewrite
from warmkiln_service.rewrites.graph import Graph, arguments, aten, value
from warmkiln_service.rewrites.linear import Sample
from warmkiln_service.rewrites.tuning import Candidates, Tuner

_METHOD, _VALUES, _SCALES = "int8_weights", "int8_values", "int8_scales"
_FEWEST_CHANNELS = 16  # narrower layers are a model's very first and last, and cost nothing


def int8_weights(tokens: Tensor, weight: Tensor, scales: Tensor, bias: Tensor | None) -> Tensor:
    output = F.linear(tokens, weight.to(tokens.dtype)) * scales.to(tokens.dtype)
    return output if bias is None else output + bias


def is_wide(weight: Tensor) -> bool:
    return min(weight.shape[:2]) >= _FEWEST_CHANNELS


def _values(weight: Tensor) -> Tensor:
    return in_int8(weight.flatten(1))[0]


def _scales(weight: Tensor) -> Tensor:
    return in_int8(weight.flatten(1))[1].flatten()


def _is_faster(tuner: Tuner, sample: Sample) -> bool:
    def candidates() -> Candidates:
        tokens, weight, bias, residual = sample.operands()
        quantized = partial(int8_weights, tokens, _values(weight), _scales(weight), bias)
        return {**sample.candidates(tuner), _METHOD: lambda: quantized().add_(residual)}

    return tuner.fastest(f"{_METHOD} {sample}", candidates) == _METHOD


def _find(graph: Graph, context: Context) -> Iterator[tuple[Node, Node]]:
    for node in graph.calls(aten.linear.default):
        tokens, weight, bias = arguments(node).values()
        if not (graph.is_stored_weight(weight) and is_wide(value(weight))):
            continue
        if context.recipe.quantize_layers == "all" or _is_faster(context.tuner, Sample.of(node)):
            values = graph.laid_out(weight, _VALUES, _values)
            scales = graph.laid_out(weight, _SCALES, _scales)
            yield node, graph.call(int8_weights, tokens, values, scales, bias)


INT8_WEIGHTS = Rewrite(
    "int8",
    _find,
    {_VALUES: _values, _SCALES: _scales},
    for_profiles=True,
    methods=("int8_weights",),
)
