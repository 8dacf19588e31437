"""The norm or the gate before an int8 layer, done by the kernel that rounds its tokens."""

import operator
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from warmkiln_service import kernels
from warmkiln_service.kernels.base import LINE
from warmkiln_service.kernels.int8.rounding import Activation, Norm
from warmkiln_service.rewrites.base import Context, Rewrite
from warmkiln_service.rewrites.graph import Graph, arguments, aten, only_call, shape, value
from warmkiln_service.rewrites.modulation import is_tensor, with_row

_SPLITS = aten.chunk.default, aten.split.Tensor, aten.split_with_sizes.default


class _Normed(NamedTuple):
    tokens: Node
    kind: Norm
    epsilon: float
    gain: Node | None = None
    offset: Node | None = None


def _before_casts(node: Node) -> Node:
    while node.target in (aten.to.dtype, aten.type_as.default):
        node = node.all_input_nodes[0]
    return node


def _written_out_rms(node: Node) -> _Normed | None:
    """tokens * rsqrt(mean(tokens ** 2) + epsilon)"""
    product = only_call(node, aten.mul.Tensor)
    root = product and only_call(product["other"], aten.rsqrt.default)
    total = root and only_call(root["self"], aten.add.Tensor)
    mean = total and only_call(total["self"], aten.mean.dim)
    power = mean and only_call(mean["self"], aten.pow.Tensor_Scalar)
    if not (product and total and mean and power and isinstance(total["other"], float)):
        return None
    if (power["exponent"], mean["dim"], mean["keepdim"], total["alpha"]) != (2, [-1], True, 1):
        return None
    is_own = _before_casts(power["self"]) is _before_casts(product["self"])
    return _Normed(product["self"], Norm.RMS, total["other"]) if is_own else None


def _norm(node: Node) -> _Normed | None:
    for target, kind in ((aten.layer_norm.default, Norm.LAYER), (aten.rms_norm.default, Norm.RMS)):
        given = only_call(node, target)
        if given and len(given["normalized_shape"]) == 1 and given["eps"] is not None:
            return _Normed(given["input"], kind, given["eps"], given["weight"], given.get("bias"))
    return _written_out_rms(node)


def _with_norm(graph: Graph, context: Context, node: Node) -> Node | None:
    """The norm's own gain and offset, and the modulation after it, become one of each."""
    tokens = arguments(node)["tokens"]
    steps = list[tuple[object, Node | None]]()
    while not (norm := _norm(tokens)):
        if len(tokens.users) == 1 and _before_casts(tokens) is not tokens:
            tokens = tokens.all_input_nodes[0]
        elif found := with_row(tokens, aten.mul.Tensor) or with_row(tokens, aten.add.Tensor):
            steps.insert(0, (tokens.target, found[1]))
            tokens = found[0]
        else:
            return None
    source = norm.tokens if context.suits_kernels(norm.tokens) else _before_casts(norm.tokens)
    if not context.suits_kernels(source):
        return None
    gain = offset = None
    for target, row in [(aten.mul.Tensor, norm.gain), (aten.add.Tensor, norm.offset), *steps]:
        if row is None:
            continue
        wide = graph.call(aten.to.dtype, row, torch.float32)
        if target == aten.mul.Tensor:
            gain = graph.call(target, gain, wide) if gain else wide
            offset = offset and graph.call(target, offset, wide)
        else:
            offset = graph.call(target, offset, wide) if offset else wide
    settings = norm.kind.value, norm.epsilon, arguments(node)["group"]
    return graph.call(kernels.ROUNDED_TOKENS, source, gain, offset, *settings)


def _activation(node: object) -> tuple[Node, Activation] | None:
    if given := only_call(node, aten.silu.default):
        return given["self"], Activation.SILU
    if given := only_call(node, aten.gelu.default):
        is_exact = given["approximate"] == "none"
        return given["self"], Activation.GELU if is_exact else Activation.GELU_BY_TANH
    return None


def _whole_of(part: Node) -> tuple[Node, int]:
    """The tensor that these channels are cut from, and where they start in it."""
    cut: Any = part.args[0] if part.target is operator.getitem else part
    is_slice = cut.target == aten.slice.Tensor
    if not (is_slice or cut.target in _SPLITS):
        return part, 0
    given = arguments(cut)
    if given["dim"] not in (-1, len(shape(part)) - 1) or given.get("step", 1) != 1:
        return part, 0
    if is_slice:
        start = given["start"] or 0
    else:
        start = sum(each.shape[-1] for each in value(cut)[: part.args[1]])
    if not isinstance(start, int) or start < 0:
        return part, 0
    whole, before = _whole_of(given["self"])
    return whole, before + start


def _with_gate(graph: Graph, context: Context, node: Node) -> Node | None:
    tokens = arguments(node)["tokens"]
    leading = None
    values = None
    joined = only_call(tokens, aten.cat.default)
    if joined and len(joined["tensors"]) == 2 and joined["dim"] in (-1, len(shape(tokens)) - 1):
        leading, tokens = joined["tensors"]
    opened = tokens
    if product := only_call(tokens, aten.mul.Tensor):
        pair = product["self"], product["other"]
        opened, values = pair if _activation(pair[0]) else pair[::-1]
        if not is_tensor(values) or not shape(values) == shape(opened) == shape(tokens):
            return None
    if not (found := _activation(opened)) or shape(tokens)[-1] % LINE:
        return None
    if not context.suits_kernels(leading, found[0], values):
        return None
    gates, gate_start = _whole_of(found[0])
    values, value_start = _whole_of(values) if values else (None, 0)
    settings = gate_start, value_start, shape(tokens)[-1], found[1].value, arguments(node)["group"]
    return graph.call(kernels.ROUNDED_GATE, leading, gates, values, *settings)


def _find(graph: Graph, context: Context) -> Iterator[tuple[Node, Node]]:
    for node in graph.calls(kernels.ROUNDED_TOKENS):
        if fused := _with_norm(graph, context, node) or _with_gate(graph, context, node):
            yield node, fused


INT8_NEIGHBOURS = Rewrite(
    "int8_neighbours", _find, uses_kernels=True, for_profiles=True, methods=("int8_dynamic",)
)
