"""Convolutions that the Winograd kernel cannot take keep their weights channels-last."""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.fx import Node

from warmkiln_service.rewrites.base import Context, Rewrite
from warmkiln_service.rewrites.convolutions import suits_kernel
from warmkiln_service.rewrites.graph import Graph, arguments, aten

_LAYOUT = "channels_last"


def _lay_out(weight: Tensor) -> Tensor:
    return weight.contiguous(memory_format=torch.channels_last)


def _find(graph: Graph, context: Context) -> Iterator[tuple[Node, Node]]:
    # At bf16, PyTorch may keep most of them, and would lay each out again at every call.
    has_kernels = (context.recipe.target, context.recipe.precision) == ("cpu", "fp32")
    for node in graph.calls(aten.conv2d.default):
        given = arguments(node)
        # Another shape's engine may have this weight in panels, and one copy is enough.
        has_a_layout = has_kernels and suits_kernel(graph, context, given)
        if graph.is_stored_weight(given["weight"]) and not has_a_layout:
            given["weight"] = graph.laid_out(given["weight"], _LAYOUT, _lay_out)
            yield node, graph.call(aten.conv2d.default, *given.values())


CHANNELS_LAST = Rewrite(
    "channels_last", _find, {_LAYOUT: _lay_out}, targets=("cpu", "gpu", "other"), for_profiles=True
)
