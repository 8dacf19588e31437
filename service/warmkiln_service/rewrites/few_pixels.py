"""A layer with far more weights than pixels or tokens, as its weight times their columns.

PyTorch's CPU operators repack a weight at each call, unless it is frozen into the graph. For such a
layer that takes longer than the arithmetic. As the left factor of a product, it is read in place.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from warmkiln_service.rewrites.base import Context, Rewrite
from warmkiln_service.rewrites.graph import Graph, arguments, aten, shape, value
from warmkiln_service.rewrites.tuning import PYTORCH, Candidates, noise

_OUTPUTS_A_ROW = 4
Call = Callable[..., Any]  # runs an operator, or adds it to a graph


def _product(call: Call, size: tuple[int, ...], rows: Any, matrix: Any) -> Any:
    columns = call(aten.t.default, call(aten.flatten.using_ints, rows, 0, -2))
    result = call(aten.t.default, call(aten.mm.default, matrix, columns))
    return call(aten.reshape.default, result, list(size))


def _convolution(call: Call, size: tuple[int, ...], picture: Any, weight: Any) -> Any:
    batch, channels, height, width = size
    pixels = call(aten.permute.default, picture, [0, 2, 3, 1])
    padded = call(aten.constant_pad_nd.default, pixels, [0, 0, 1, 1, 1, 1])
    bands = [call(aten.slice.Tensor, padded, 1, y, y + height) for y in range(3)]
    taps = [call(aten.slice.Tensor, band, 2, x, x + width) for band in bands for x in range(3)]
    # It is stored channels-last, so this is no copy.
    matrix = call(aten.flatten.using_ints, call(aten.permute.default, weight, [0, 2, 3, 1]), 1)
    rows = call(aten.cat.default, taps, 3)
    return _product(call, (batch, height, width, channels), rows, matrix)


def _candidates(node: Node, form: Callable[..., Any]) -> Candidates:
    def like(tensor: Tensor) -> Tensor:
        made = noise(*tensor.shape, dtype=tensor.dtype)
        is_picture = form is _convolution
        return made.contiguous(memory_format=torch.channels_last) if is_picture else made

    data, weight, _, *others = arguments(node).values()
    data = like(value(data))
    weight = like(value(weight))
    target = node.target
    assert callable(target)
    return {
        "product": partial(form, lambda run, *given: run(*given), shape(node), data, weight),
        PYTORCH: partial(target, data, weight, None, *others),
    }


def _find(graph: Graph, context: Context) -> Iterator[tuple[Node, Node]]:
    if context.device.type != "cpu":
        return
    for node in graph.calls(aten.conv2d.default, aten.linear.default):
        given = arguments(node)
        is_linear = node.target == aten.linear.default
        data, weight, bias, *_ = given.values()
        outputs = shape(weight)[0]
        if value(node).numel() // outputs * _OUTPUTS_A_ROW > outputs:
            continue
        if not is_linear and not (
            all(given[name] == [1, 1] for name in ("stride", "padding", "dilation"))
            and (given["groups"], shape(weight)[2:]) == (1, (3, 3))
            and value(weight).is_contiguous(memory_format=torch.channels_last)
        ):
            continue
        form = _product if is_linear else _convolution
        sample = f"few pixels {'x'.join(map(str, shape(data)))} to {outputs}"
        if context.tuner.fastest(sample, partial(_candidates, node, form)) == PYTORCH:
            continue
        result = form(graph.call, shape(node), data, weight)
        result = graph.call(aten.add.Tensor, result, bias) if bias else result
        yield node, result if is_linear else graph.call(aten.permute.default, result, [0, 3, 1, 2])


FEW_PIXELS = Rewrite("few_pixels", _find, targets=("other",))
