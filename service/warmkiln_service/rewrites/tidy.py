"""One spelling for each thing, so that the rewrites have few patterns to know."""

from torch.fx import Node

from warmkiln_service.rewrites.complex_numbers import without_complex_numbers
from warmkiln_service.rewrites.graph import (
    Graph,
    arguments,
    aten,
    shape,
    to_channels_first,
    to_channels_last,
    value,
)


def tidy(graph: Graph, conv_1x1_as_mm: bool) -> None:
    for check in (aten._assert_tensor_metadata.default, aten._assert_scalar.default):
        for node in graph.nodes.find_nodes(op="call_function", target=check):
            graph.nodes.erase_node(node)
    graph.nodes.eliminate_dead_code()
    without_complex_numbers(graph)
    for node in graph.calls():
        if _changes_nothing(node):
            graph.replace(node, node.all_input_nodes[0])
        elif node.target == aten.view.default:
            node.target = aten.reshape.default  # a view would fail once strides have changed
        elif node.target == aten._upsample_nearest_exact2d.vec and node.args[2] == [2, 2]:
            node.target = aten.upsample_nearest2d.vec  # they differ only at other scales
        elif conv_1x1_as_mm and (linear := _as_linear(graph, node)):
            graph.replace(node, linear)


def _changes_nothing(node: Node) -> bool:
    if node.target == aten.div.Tensor:
        return bool(node.args[1] == 1 and value(node.all_input_nodes[0]).is_floating_point())
    if node.target == aten.to.dtype:
        return bool(value(node).dtype == value(node.all_input_nodes[0]).dtype)
    if node.target == aten.dropout.default:
        return not arguments(node)["train"]
    return node.target == aten.contiguous.default


def _as_linear(graph: Graph, node: Node) -> Node | None:
    """A 1×1 convolution is a linear layer on each pixel."""
    if node.target != aten.conv2d.default:
        return None
    given = arguments(node)
    weight = given["weight"]
    plain = (given["stride"], given["padding"], given["groups"]) == ([1, 1], [0, 0], 1)
    if not plain or shape(weight)[2:] != (1, 1) or not graph.is_stored_weight(weight):
        return None
    matrix = graph.argument(graph.sources[weight], value(weight).flatten(1))
    pixels = to_channels_last(graph, given["input"])
    return to_channels_first(graph, graph.call(aten.linear.default, pixels, matrix, given["bias"]))
