"""Patterns in which a transformer scales or shifts tokens by one row for each image."""

from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from warmkiln_service import kernels
from warmkiln_service.rewrites.graph import Graph, arguments, aten, only_call, shape, value


def is_tensor(operand: object) -> bool:
    return isinstance(operand, Node) and isinstance(value(operand), Tensor)


def _is_row_for_each_image(operand: Any, tokens: Node) -> bool:
    """Or one row for all: it has the tokens' first sides, then ones, and then their channels."""
    whole = shape(tokens)
    if not is_tensor(operand) or shape(operand) == whole:
        return False
    own = (1,) * (len(whole) - len(shape(operand))) + shape(operand)
    forms = ((*whole[:at], *[1] * (len(whole) - 1 - at), whole[-1]) for at in range(len(whole)))
    return own in forms


def with_row(node: Node, target: object) -> tuple[Node, Node] | None:
    """The tokens and the row, if this adds or multiplies those two and is used just once."""
    if not (given := only_call(node, target)) or given.get("alpha", 1) != 1:
        return None
    for tokens, row in ((given["self"], given["other"]), (given["other"], given["self"])):
        if is_tensor(tokens) and _is_row_for_each_image(row, tokens):
            return tokens, row
    return None


def with_gated_residual(graph: Graph, node: Node) -> Node | None:
    """residual + gate * layer(tokens), where the gate may be left out."""
    first, second, alpha = arguments(node).values()
    if alpha != 1 or not (is_tensor(first) and is_tensor(second)) or first is second:
        return None
    if shape(first) != shape(second):
        return None
    for made, residual in ((first, second), (second, first)):
        layer, gate = with_row(made, aten.mul.Tensor) or (made, None)
        given = only_call(layer, kernels.INT8_LINEAR) or only_call(layer, kernels.STRASSEN)
        if given and given["residual"] is None:
            given["gate"] = gate and graph.call(aten.to.dtype, gate, torch.float32)
            return graph.call(layer.target, *(given | {"residual": residual}).values())
    return None
