"""Self-attention's three projections in one call, which packs their common input once."""

from collections.abc import Iterator

from torch.fx import Node

from warmkiln_service import kernels
from warmkiln_service.rewrites.base import Context, Rewrite
from warmkiln_service.rewrites.graph import Graph, arguments, aten, only_call, shape
from warmkiln_service.rewrites.graph import value as value_of


def _find(graph: Graph, context: Context) -> Iterator[tuple[Node, Node]]:
    for node in graph.calls(kernels.ATTENTION):
        given = list(arguments(node).values())
        query, key, value = (only_call(each, kernels.LINEAR) for each in given[:3])
        if not (query and key and value and query["tokens"] is key["tokens"] is value["tokens"]):
            continue
        biases = [each["bias"] for each in (query, key, value)]
        types = {value_of(each["weight"]).dtype for each in (query, key, value)}
        if biases.count(None) not in (0, 3) or len(types) > 1:
            continue
        bias = None if None in biases else graph.call(aten.cat.default, biases)
        together = query | {"second": key["weight"], "third": value["weight"], "bias": bias}
        projected = graph.call(kernels.LINEAR, *together.values())
        width = shape(node)[-1]
        starts = 0, width, 2 * width
        yield node, graph.call(kernels.ATTENTION, *[projected] * 3, *starts, *given[6:])


FUSED_QKV = Rewrite("fused_qkv", _find, uses_kernels=True)
