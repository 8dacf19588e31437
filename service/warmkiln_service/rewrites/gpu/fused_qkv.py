"""Linear layers that read the same tokens, as attention's three do, in one multiplication."""

from collections.abc import Iterator

from torch.fx import Node

from warmkiln_service.rewrites.base import Context, Rewrite
from warmkiln_service.rewrites.graph import Graph, arguments, aten, shape


def _siblings(graph: Graph, node: Node) -> list[Node]:
    tokens, weight, bias = arguments(node).values()

    def is_alike(other: Node) -> bool:
        their_tokens, their_weight, their_bias = arguments(other).values()
        return (
            their_tokens is tokens
            and shape(their_weight) == shape(weight)
            and graph.is_stored_weight(their_weight)
            and (their_bias is None if bias is None else graph.is_stored_weight(their_bias))
        )

    return [each for each in tokens.users if each.target == node.target and is_alike(each)]


def _find(graph: Graph, context: Context) -> Iterator[tuple[Node, Node]]:
    for node in graph.calls(aten.linear.default):
        siblings = _siblings(graph, node)
        if len(siblings) < 2 or node not in siblings:
            continue
        tokens, weights, biases = zip(*(arguments(each).values() for each in siblings), strict=True)
        bias = None if biases[0] is None else graph.stacked(biases)
        joined = graph.call(aten.linear.default, tokens[0], graph.stacked(weights), bias)
        width = shape(node)[-1]
        pieces = [
            graph.call(aten.slice.Tensor, joined, -1, at * width, (at + 1) * width)
            for at in range(len(siblings))
        ]
        yield from zip(siblings, pieces, strict=True)


GPU_FUSED_QKV = Rewrite("fused_qkv", _find, targets=("gpu",), for_profiles=True)
