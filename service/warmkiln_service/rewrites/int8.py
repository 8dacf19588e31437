"""Linear layers and 1×1 convolutions in int8, through torchao. Lossy, so only when asked for."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from types import MappingProxyType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node
from torch.overrides import TorchFunctionMode

from warmkiln_service.recipe import INT4_GROUP, INT8_METHODS, Quantization
from warmkiln_service.rewrites.base import Context, Rewrite
from warmkiln_service.rewrites.graph import Graph, arguments, aten, value
from warmkiln_service.rewrites.linear import Sample
from warmkiln_service.rewrites.tuning import Candidates, Tuner

_VALUES, _SCALES = "int8_values", "int8_scales"
_FEWEST_CHANNELS = 16  # narrower layers are a model's very first and last, and cost nothing


def quantize_rows(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """Symmetric, with a scale for each row."""
    from torchao.quantization import MappingType, choose_qparams_affine, quantize_affine

    rows = matrix.flatten(1).float()
    block = 1, rows.shape[1]
    scales, zeros = choose_qparams_affine(rows, MappingType.SYMMETRIC, block, torch.int8, -127, 127)
    return quantize_affine(rows, block, scales, zeros, torch.int8, -127, 127), scales.flatten()


def int8_weights(tokens: Tensor, weight: Tensor, scales: Tensor, bias: Tensor | None) -> Tensor:
    output = F.linear(tokens, weight.to(tokens.dtype)) * scales.to(tokens.dtype)
    return output if bias is None else output + bias


def int8_dynamic(tokens: Tensor, weight: Tensor, scales: Tensor, bias: Tensor | None) -> Tensor:
    from torchao.kernel import int_scaled_matmul

    rows, row_scales = quantize_rows(tokens.reshape(-1, tokens.shape[-1]))
    products = int_scaled_matmul(rows, weight.T, row_scales[:, None]) * scales
    output: Tensor = products.to(tokens.dtype).reshape(*tokens.shape[:-1], -1)
    return output if bias is None else output + bias


METHODS: Mapping[Quantization, Callable[..., Tensor]] = MappingProxyType(
    {"int8_weights": int8_weights, "int8_dynamic": int8_dynamic}
)


def _values(weight: Tensor) -> Tensor:
    return quantize_rows(weight)[0]


def _scales(weight: Tensor) -> Tensor:
    return quantize_rows(weight)[1]


def _is_faster(tuner: Tuner, sample: Sample, method: Quantization) -> bool:
    def candidates() -> Candidates:
        tokens, weight, bias, residual = sample.operands()
        quantized = partial(METHODS[method], tokens, *quantize_rows(weight), bias)
        return {**sample.candidates(tuner), method: lambda: quantized().add_(residual)}

    return tuner.fastest(f"{method} {sample}", candidates) == method


def _find(graph: Graph, context: Context) -> Iterator[tuple[Node, Node]]:
    method, every = context.recipe.quantization, context.recipe.quantize_layers == "all"
    for node in graph.calls(aten.linear.default):
        tokens, weight, bias = arguments(node).values()
        if not (method and graph.is_stored_weight(weight) and _is_wide(value(weight))):
            continue
        if every or _is_faster(context.tuner, Sample.of(node), method):
            values = graph.laid_out(weight, _VALUES, _values)
            scales = graph.laid_out(weight, _SCALES, _scales)
            yield node, graph.call(METHODS[method], tokens, values, scales, bias)


def _is_wide(weight: Tensor) -> bool:
    return min(weight.shape[:2]) >= _FEWEST_CHANNELS


class RoundedToInt8(TorchFunctionMode):
    """Eager PyTorch with the same rounding, on this thread only: it shows what error to expect."""

    def __init__(self, method: Quantization) -> None:
        super().__init__()
        self._method = method

    def __torch_function__(
        self, function: Any, types: object, given: Any = (), keywords: Any = None
    ) -> Any:
        is_pointwise = function is F.conv2d and given[1].shape[2:] == (1, 1)
        if (function is F.linear or is_pointwise) and _is_wide(given[1]):
            tokens, weight, *rest = given
            if self._method == "int8_dynamic":
                tokens = _rounded(tokens, 1 if is_pointwise else -1)
            narrow = _in_int4(weight) if self._method == "int4_weights" else _rounded(weight, 1)
            given = tokens, narrow, *rest
        return function(*given, **keywords or {})


def _rounded(tensor: Tensor, channels: int, largest: int = 127) -> Tensor:
    steps = tensor.float().abs().amax(channels, keepdim=True).clamp(min=1e-30) / largest
    return ((tensor / steps).round() * steps).to(tensor.dtype)


def _in_int4(weight: Tensor) -> Tensor:
    if weight.shape[1] % INT4_GROUP:
        return weight
    return _rounded(weight.unflatten(1, (-1, INT4_GROUP)), 2, 7).flatten(1, 2)


INT8 = Rewrite(
    "int8",
    _find,
    {_VALUES: _values, _SCALES: _scales},
    for_profiles=True,
    methods=(*INT8_METHODS, "int4_weights"),
)
