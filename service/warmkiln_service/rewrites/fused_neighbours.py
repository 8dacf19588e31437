"""Layer norms, GEGLU gates and residual sums, done by a kernel while it has the values in cache."""

import operator
from collections.abc import Iterator
from typing import Any

from torch import Tensor
from torch.fx import Node

from warmkiln_service import kernels
from warmkiln_service.kernels.base import LINE
from warmkiln_service.rewrites.base import Context, Rewrite
from warmkiln_service.rewrites.graph import (
    Graph,
    arguments,
    aten,
    only_call,
    shape,
    to_channels_first,
    to_channels_last,
    value,
)
from warmkiln_service.rewrites.modulation import with_gated_residual


def _with_norm(graph: Graph, node: Node) -> Node | None:
    given = arguments(node)
    norm = only_call(given["tokens"], aten.layer_norm.default)
    if not norm or len(norm["normalized_shape"]) != 1 or None in (norm["weight"], norm["bias"]):
        return None
    given |= {"tokens": norm["input"], "gain": norm["weight"], "offset": norm["bias"]}
    return graph.call(kernels.LINEAR, *(given | {"epsilon": norm["eps"]}).values())


def _with_gate(graph: Graph, node: Node) -> Node | None:
    values = node.args[0]
    gate = only_call(node.args[1], aten.gelu.default)
    if not gate or gate["approximate"] != "none" or shape(node)[-1] % LINE:
        return None
    halves: Any = values, gate["self"]
    if any(half.target is not operator.getitem or len(half.users) > 1 for half in halves):
        return None
    chunks = halves[0].args[0]
    if [half.args for half in halves] != [(chunks, 0), (chunks, 1)] or len(chunks.users) > 2:
        return None
    if chunks.target != aten.chunk.default or chunks.args[1:] != (2, -1):
        return None
    given = only_call(chunks.args[0], kernels.LINEAR)
    if not given or given["gated"] or given["second"] or given["residual"]:
        return None
    return graph.call(kernels.LINEAR, *(given | {"gated": True}).values())


def _with_residual(graph: Graph, node: Node) -> Node | None:
    first, second, alpha = arguments(node).values()
    if alpha != 1 or not isinstance(second, Node) or shape(first) != shape(second):
        return None
    for made, residual in ((first, second), (second, first)):
        turned = only_call(made, aten.permute.default)
        is_picture = turned is not None and list(turned["dims"]) == [0, 3, 1, 2]
        call = turned["self"] if turned and is_picture else made
        given = only_call(call, kernels.WINOGRAD) or only_call(call, kernels.LINEAR)
        if given and given["residual"] is None and first is not second:
            given["residual"] = to_channels_last(graph, residual) if is_picture else residual
            fused = graph.call(call.target, *given.values())
            return to_channels_first(graph, fused) if is_picture else fused
    return None


def _is_of_one_type(context: Context, node: Node) -> bool:
    norm = only_call(node.args[0], aten.layer_norm.default) or {}
    operands = *node.args[:2], *(norm.get(name) for name in ("input", "weight", "bias"))
    tensors = (e for e in operands if isinstance(e, Node) and isinstance(value(e), Tensor))
    return context.suits_kernels(*tensors)


def _find(graph: Graph, context: Context) -> Iterator[tuple[Node, Node]]:
    fusions = (
        (kernels.LINEAR, _with_norm),
        (aten.mul.Tensor, _with_gate),
        (aten.add.Tensor, _with_residual),
        (aten.add.Tensor, with_gated_residual),
    )
    for target, fuse in fusions:
        for node in graph.calls(target):
            if _is_of_one_type(context, node) and (fused := fuse(graph, node)):
                yield node, fused


FUSED_NEIGHBOURS = Rewrite("fused_neighbours", _find, uses_kernels=True, for_profiles=True)
