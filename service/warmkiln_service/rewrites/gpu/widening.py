"""Packed weights of a type that Triton cannot read on this GPU. They go in as integers."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from warmkiln_service.rewrites.base import Context, Rewrite
from warmkiln_service.rewrites.graph import Graph, aten, value

_E4M3_NAN = 0x7F
_E4M3_IN_FP16 = 0xBF80 - (1 << 16)  # the sign, and the other seven bits where fp16 has their like
_E4M3_OVER_FP16 = 256  # their exponents' biases differ by 8


def from_e4m3(codes: Tensor, dtype: torch.dtype) -> Tensor:
    halves = ((codes.to(torch.int16) << 7) & _E4M3_IN_FP16).view(torch.float16)
    wide = halves.float() * _E4M3_OVER_FP16
    return wide.masked_fill((codes & _E4M3_NAN) == _E4M3_NAN, torch.nan).to(dtype)


def from_bf16(codes: Tensor, dtype: torch.dtype) -> Tensor:
    return (codes.int() << 16).view(torch.float32).to(dtype)


class _Narrow(NamedTuple):
    first_generation: tuple[int, int]  # that reads it
    layout: str
    widen: Callable[[Tensor, torch.dtype], Tensor]


_LAYOUTS = {
    "as_int8": lambda weight: weight.view(torch.int8),
    "as_int16": lambda weight: weight.view(torch.int16),
}
_NARROW = {
    torch.float8_e4m3fn: _Narrow((8, 9), "as_int8", from_e4m3),
    torch.bfloat16: _Narrow((8, 0), "as_int16", from_bf16),
}
_SELECTIONS = aten.embedding.default, aten.unsqueeze.default, aten.reshape.default


def generation_of(device: torch.device) -> tuple[int, int]:
    """Another maker's GPU counts as older than all of NVIDIA's."""
    is_nvidia = device.type == "cuda" and not torch.version.hip
    return torch.cuda.get_device_capability(device) if is_nvidia else (0, 0)


def _as_integers(graph: Graph, node: Node, layout: str) -> Node | None:
    """A weight, or rows that are chosen from one."""
    if source := graph.sources.get(node):
        return graph.laid_out(node, layout, _LAYOUTS[layout]) if source.kind == "weight" else None
    if node.target not in _SELECTIONS:
        return None
    whole = _as_integers(graph, node.all_input_nodes[0], layout)
    return whole and graph.call(node.target, whole, *node.args[1:])


def _find(graph: Graph, context: Context) -> Iterator[tuple[Node, Node]]:
    for node in graph.calls(aten.to.dtype):
        held = node.all_input_nodes[0]
        narrow = _NARROW.get(value(held).dtype)
        if not narrow or generation_of(context.device) >= narrow.first_generation:
            continue
        if codes := _as_integers(graph, held, narrow.layout):
            yield node, graph.call(narrow.widen, codes, value(node).dtype)


GPU_WIDENING = Rewrite("widening", _find, _LAYOUTS, targets=("gpu",), for_profiles=True)
