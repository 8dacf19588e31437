"""Group norm that reads a channels-last picture in the order that it is stored.

Inductor's own sums each group by itself: a few channels of every pixel, far apart in memory.
Here strips of pixels are summed for all channels at once, and groups are made of those results.
"""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.fx import Node

from warmkiln_service.rewrites.base import Context, Rewrite
from warmkiln_service.rewrites.graph import Graph, arguments, aten, shape

_LONGEST_STRIP = 64


def group_norm(
    picture: Tensor, groups: int, gain: Tensor, offset: Tensor, epsilon: float
) -> Tensor:
    pixels = picture.movedim(1, -1)
    batch = len(pixels)
    channels = pixels.shape[-1]
    count = pixels.shape[1:-1].numel()
    strip = max(length for length in range(1, _LONGEST_STRIP + 1) if count % length == 0)
    strips = pixels.reshape(batch, count // strip, strip, channels).float()
    within, means = (
        each.unflatten(-1, (groups, -1)) for each in torch.var_mean(strips, 2, correction=0)
    )
    between, mean = torch.var_mean(means, (1, 3), correction=0)
    scale = torch.rsqrt(within.mean((1, 3)) + between + epsilon)

    def by_channel(by_group: Tensor) -> Tensor:
        each = by_group[..., None].expand(batch, groups, channels // groups)
        return each.reshape(batch, *[1] * (pixels.ndim - 2), channels)

    normed = (pixels.float() - by_channel(mean)) * by_channel(scale) * gain + offset
    return normed.to(picture.dtype).movedim(-1, 1)


def _find(graph: Graph, context: Context) -> Iterator[tuple[Node, Node]]:
    for node in graph.calls(aten.group_norm.default):
        picture, groups, gain, offset, epsilon, _ = arguments(node).values()
        if gain is not None and offset is not None and len(shape(node)) > 2:
            yield node, graph.call(group_norm, picture, groups, gain, offset, epsilon)


GPU_GROUP_NORM = Rewrite("group_norm", _find, targets=("gpu",))
