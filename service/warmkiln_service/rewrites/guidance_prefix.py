"""Under guidance both halves of the batch are the same until the prompt first reaches them."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor, fx
from torch.fx import Node

from warmkiln_service.rewrites.base import Context, Rewrite
from warmkiln_service.rewrites.graph import (
    Graph,
    aten,
    shape,
    to_channels_first,
    to_channels_last,
    value,
)

_HEAVY = (aten.conv2d.default, aten.linear.default, aten.scaled_dot_product_attention.default)
_VIEWS = (aten.permute.default, aten.reshape.default, aten.transpose.int)
_LIGHT = (aten.add.Tensor, aten.group_norm.default, aten.layer_norm.default, aten.silu.default)


def _find(graph: Graph, context: Context) -> Iterator[tuple[Node, Node]]:
    repeated = set(graph.inputs(context.repeated))
    if not repeated:
        return
    rows = shape(next(iter(repeated)))[0]
    constant = {node for node, source in graph.sources.items() if source.kind == "weight"}
    halves: dict[Node, Node] = {}

    def half(node: Node) -> Node:
        if node in repeated and node not in halves:
            halves[node] = graph.call(aten.slice.Tensor, node, 0, 0, rows // 2)
        return halves.get(node, node)

    halved: set[Node] = set()
    for node in graph.calls():
        inputs = node.all_input_nodes
        if all(each in constant for each in inputs):
            constant.add(node)
        elif all(each in constant or each in repeated for each in inputs) and _has(node, rows):
            # A denoiser never mixes its rows, so what comes of repeated rows is repeated too.
            repeated.add(node)
            is_heavy = node.target in _HEAVY and value(node).ndim > 2  # not a time embedding
            if is_heavy or (node.target in (*_LIGHT, *_VIEWS) and halved.intersection(inputs)):
                given: list[Any] = list(fx.map_arg(node.args, half))
                if node.target == aten.reshape.default:
                    given[1] = [rows // 2, *shape(node)[1:]]
                halves[node] = graph.call(node.target, *given, **fx.map_arg(node.kwargs, half))
                halved.add(node)
    # Doubling before the last views keeps whole the pattern that `attention` looks for.
    for node in reversed(halves):
        if node.target in _VIEWS and halved.isdisjoint(node.users):
            halved.discard(node)
    for node in graph.calls():
        if node in halved and node.users.keys() - halved:
            yield node, _twice(graph, halves[node])


def _twice(graph: Graph, half: Node) -> Node:
    if value(half).ndim != 4:
        return graph.call(aten.cat.default, [half] * 2)
    # Joined as it stands, a picture would be stored channels-first.
    pixels = graph.call(aten.cat.default, [to_channels_last(graph, half)] * 2)
    return to_channels_first(graph, pixels)


def _has(node: Node, rows: int) -> bool:
    return isinstance(value(node), Tensor) and shape(node)[:1] == (rows,)


GUIDANCE_PREFIX = Rewrite("guidance_prefix", _find, targets=("cpu", "gpu", "onnx", "other"))
