"""Nearest 2× upsampling and the 3×3 convolution after it, as one transposed convolution.

Its 4×4 weight needs 16 multiplications for each input pixel, in place of 36.
"""

import math
from collections.abc import Iterator
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from warmkiln_service.rewrites.base import Context, Rewrite
from warmkiln_service.rewrites.graph import Graph, arguments, aten, before_doubling, shape, value
from warmkiln_service.rewrites.tuning import PYTORCH, Candidates, noise

_LAYOUT = "transposed"
_MOST_TIMED_VALUES = 1 << 24  # enough to fill any GPU. A VAE's own would take gigabytes.


def _lay_out(weight: Tensor) -> Tensor:
    sums = weight.float()
    for axis in (2, 3):
        first, middle, last = sums.unbind(axis)
        sums = torch.stack([last, middle + last, first + middle, first], axis)
    return sums.to(weight.dtype).transpose(0, 1).contiguous(memory_format=torch.channels_last)


def _candidates(picture: Tensor, weight: Tensor, device: torch.device) -> Candidates:
    side = max(1, math.isqrt(_MOST_TIMED_VALUES // picture.shape[:2].numel()))
    picture, weight = (
        noise(*each.shape, dtype=each.dtype).to(device, memory_format=torch.channels_last)
        for each in (picture[..., :side, :side], weight)
    )
    return {
        _LAYOUT: partial(F.conv_transpose2d, picture, _lay_out(weight), None, 2, 1),
        PYTORCH: lambda: F.conv2d(F.interpolate(picture, scale_factor=2), weight, padding=1),
    }


def _find(graph: Graph, context: Context) -> Iterator[tuple[Node, Node]]:
    for node in graph.calls(aten.conv2d.default):
        given = arguments(node)
        picture = before_doubling(node)
        weight = given["weight"]
        plain = all(given[name] == [1, 1] for name in ("stride", "padding", "dilation"))
        if not (picture and plain and given["groups"] == 1 and graph.is_stored_weight(weight)):
            continue
        if shape(weight)[2:] != (3, 3):
            continue
        sample = f"upsampler {'x'.join(map(str, shape(picture)))} to {shape(node)[1]}"
        candidates = partial(_candidates, value(picture), value(weight), context.device)
        if context.tuner.fastest(sample, candidates) == _LAYOUT:
            wide = graph.laid_out(weight, _LAYOUT, _lay_out)
            convolve = aten.conv_transpose2d.input
            yield node, graph.call(convolve, picture, wide, given["bias"], [2, 2], [1, 1])


GPU_UPSAMPLER = Rewrite(
    "upsampler",
    _find,
    {_LAYOUT: _lay_out},
    enlarges_weights=True,
    targets=("gpu", "other"),
    for_profiles=True,
)
