"""ESRGAN's joins of channels, leaky ReLUs and gains, done by the convolution next to each.

Its layers are narrow and its pictures large, so those copies take longer than the arithmetic.
"""

from collections.abc import Iterator
from typing import Any

from torch.fx import Node

from warmkiln_service import kernels
from warmkiln_service.kernels.base import LINE
from warmkiln_service.kernels.winograd import FURTHER_INPUTS
from warmkiln_service.rewrites.base import Context, Rewrite
from warmkiln_service.rewrites.graph import (
    Graph,
    arguments,
    aten,
    only_call,
    shape,
    to_channels_first,
    to_channels_last,
)


def _with_its_pieces(graph: Graph, context: Context, node: Node) -> Node | None:
    given = arguments(node)
    turned = only_call(given["pixels"], aten.permute.default)
    joined = only_call(turned["self"], aten.cat.default) if turned else None
    if not joined or joined["dim"] != 1 or len(joined["tensors"]) > 1 + len(FURTHER_INPUTS):
        return None
    pieces = joined["tensors"]
    if not context.suits_kernels(*pieces) or any(shape(each)[1] % LINE for each in pieces):
        return None
    laid_out = (to_channels_last(graph, each) for each in pieces)
    given.update(zip(("pixels", *FURTHER_INPUTS), laid_out, strict=False))
    return graph.call(kernels.WINOGRAD, *given.values())


def _finished(graph: Graph, node: Node, name: str) -> Node | None:
    """`node` has a convolution's result and a number, which becomes the argument `name`."""
    picture, number, *_ = arguments(node).values()
    given = _plain_convolution(picture)
    if not given or not isinstance(number, int | float) or given[name] != 1:
        return None
    fused = graph.call(kernels.WINOGRAD, *(given | {name: float(number)}).values())
    return to_channels_first(graph, fused)


def _plain_convolution(picture: Node) -> dict[str, Any] | None:
    turned = only_call(picture, aten.permute.default)
    given = only_call(turned["self"], kernels.WINOGRAD) if turned else None
    return given if given and given["residual"] is None and given["gain"] == 1 else None


def _find(graph: Graph, context: Context) -> Iterator[tuple[Node, Node]]:
    for node in graph.calls(kernels.WINOGRAD):
        if fused := _with_its_pieces(graph, context, node):
            yield node, fused
    activations = aten.leaky_relu.default, aten.leaky_relu_.default
    for targets, name in ((activations, "slope"), ((aten.mul.Tensor,), "gain")):
        for node in graph.calls(*targets):
            if fused := _finished(graph, node, name):
                yield node, fused


DENSE_BLOCKS = Rewrite("dense_blocks", _find, uses_kernels=True, for_profiles=True)
