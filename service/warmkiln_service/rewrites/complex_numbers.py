"""Rotary positions as products of real pairs. A plan cannot call operators on complex numbers."""

from torch.fx import Node

from warmkiln_service.rewrites.graph import Graph, arguments, aten, value


def without_complex_numbers(graph: Graph) -> None:
    for node in graph.calls(aten.view_as_real.default):
        if pairs := _as_pairs(graph, node.args[0]):
            graph.replace(node, pairs)


def _as_pairs(graph: Graph, node: object) -> Node | None:
    """Its value, with the real and imaginary parts along a last side."""
    if not isinstance(node, Node) or not value(node).is_complex():
        return None
    if node.target == aten.view_as_complex.default:
        return node.all_input_nodes[0]
    if node.target == aten.unsqueeze.default and (inner := _as_pairs(graph, node.args[0])):
        return graph.call(aten.unsqueeze.default, inner, arguments(node)["dim"] % value(node).ndim)
    if node.target != aten.mul.Tensor:
        return None
    first, second = (_as_pairs(graph, each) for each in node.args)
    if not (first and second):
        return None
    a, b, c, d = (graph.call(aten.select.int, x, -1, at) for x in (first, second) for at in (0, 1))
    ac, bd, ad, bc = (graph.call(aten.mul.Tensor, *x) for x in ((a, c), (b, d), (a, d), (b, c)))
    parts = [graph.call(aten.sub.Tensor, ac, bd), graph.call(aten.add.Tensor, ad, bc)]
    return graph.call(aten.stack.default, parts, -1)
