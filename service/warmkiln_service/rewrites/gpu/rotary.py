"""A rotary embedding is applied before text and image tokens are joined, and not after.

It then runs over the same tokens as the norm before it, and the two become one kernel.
"""

import operator
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from torch.fx import Node

from warmkiln_service.rewrites.base import Context, Rewrite
from warmkiln_service.rewrites.graph import Graph, aten, shape, value


def rotated_and_joined(pieces: Sequence[Tensor], cosines: Tensor, sines: Tensor) -> Tensor:
    rotated = []
    start = 0
    for each in pieces:
        cos, sin = (table.narrow(1, start, each.shape[1]) for table in (cosines, sines))
        real, imaginary = each.unflatten(-1, (-1, 2)).unbind(-1)
        turned = torch.stack([-imaginary, real], -1).flatten(3)
        rotated.append((each.float() * cos + turned.float() * sin).to(each.dtype))
        start += each.shape[1]
    return torch.cat(rotated, 1)


def _before(node: object, *targets: object) -> Node | None:
    """Goes back through these calls, by their first arguments. A change of type may be absent."""
    for target in targets:
        if isinstance(node, Node) and node.target == target:
            node = node.args[0]
        elif target != aten.to.dtype:
            return None
    return node if isinstance(node, Node) else None


def _is_turned(node: Node, tokens: Node) -> bool:
    """Whether each pair (a, b) of the tokens' channels is (-b, a) in it."""
    stack = _before(node, aten.mul.Tensor, aten.to.dtype, aten.flatten.using_ints)
    if not stack or stack.target != aten.stack.default or stack.args[1:] != (-1,):
        return False
    first = stack.all_input_nodes[0]
    second = stack.all_input_nodes[-1]
    halves = _before(first, aten.neg.default), second
    sources = (_before(e, operator.getitem, aten.unbind.int, aten.reshape.default) for e in halves)
    if any(each is not tokens for each in sources):
        return False
    pairs = second.all_input_nodes[0]
    is_by_pairs = pairs.args[1:] == (-1,) and shape(pairs.all_input_nodes[0])[4:] == (2,)
    return is_by_pairs and [each.args[1] for each in halves if each] == [1, 0]


def _find(graph: Graph, context: Context) -> Iterator[tuple[Node, Node]]:
    for node in graph.calls(aten.to.dtype):
        total = node.all_input_nodes[0]
        if total.target != aten.add.Tensor or len(terms := total.all_input_nodes) != 2:
            continue
        tokens = _before(terms[0], aten.mul.Tensor, aten.to.dtype)
        if not tokens or tokens.target != aten.cat.default or tokens.args[1:] != (1,):
            continue
        tables = [each.all_input_nodes[-1] for each in terms]
        is_by_token = all(shape(each)[1:2] == shape(tokens)[1:2] for each in tables)
        is_narrowed = value(node).dtype == value(tokens).dtype
        if is_by_token and is_narrowed and _is_turned(terms[1], tokens):
            yield node, graph.call(rotated_and_joined, tokens.args[0], *tables)


GPU_ROTARY = Rewrite("rotary", _find, targets=("gpu",), for_profiles=True)
