"""Linear layers on a kernel that reads their weights as they are stored."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

import torch
import torch.nn.functional as F
from torch.fx import Node

from warmkiln_service import kernels
from warmkiln_service.kernels.base import LINE, line_of
from warmkiln_service.rewrites.base import Context, Rewrite
from warmkiln_service.rewrites.graph import Graph, arguments, aten, shape, value
from warmkiln_service.rewrites.tuning import PYTORCH, Candidates, Tuner, noise

_DEPTHS = {"depth_640": 640, "depth_1280": 1280}
_SAMPLE_TOKENS, _SAMPLE_OUT, _SAMPLE_PRODUCTS = 512, 1280, 1 << 30


@dataclass(frozen=True)
class Sample:
    """A part of a linear layer's work that is quick to time."""

    tokens: int
    inputs: int
    outputs: int
    dtype: torch.dtype
    widens: bool = False  # its weight is in bf16, and its tokens are in fp32

    @staticmethod
    def of(node: Node) -> "Sample":
        outputs, inputs = shape(arguments(node)["weight"])
        outputs = min(outputs, _SAMPLE_OUT)
        # A narrow layer gets more tokens: over so little work, the call itself would be timed.
        most = _SAMPLE_TOKENS * max(1, _SAMPLE_PRODUCTS // (_SAMPLE_TOKENS * inputs * outputs))
        return Sample(min(math.prod(shape(node)[:-1]), most), inputs, outputs, value(node).dtype)

    def __str__(self) -> str:
        return (
            f"{self.tokens} tokens, {self.inputs} to {self.outputs}" + ", from bf16" * self.widens
        )

    def operands(self) -> list[torch.Tensor]:
        """Tokens, a weight, a bias, and a residual: most layers have such a neighbour to fuse."""
        sizes = [(self.tokens, self.inputs), (self.outputs, self.inputs), (self.outputs,)]
        sizes.append((self.tokens, self.outputs))
        return [noise(*size, dtype=self.dtype) for size in sizes]

    def suits_kernel(self) -> bool:
        return self.inputs % line_of(self.dtype) == self.outputs % LINE == 0

    def candidates(self, tuner: Tuner) -> Candidates:
        tokens, weight, bias, residual = self.operands()
        weight = weight.bfloat16() if self.widens else weight
        rest = None, None, bias, None, None, residual, 0.0, False
        run = partial(tuner.run_kernel, kernels.LINEAR, tokens, weight, *rest)
        words = self.inputs * self.dtype.itemsize // 4
        distinct = list(_DEPTHS)[: 1 if words <= min(_DEPTHS.values()) else None]
        ours = {name: partial(run, _DEPTHS[name]) for name in distinct if self.suits_kernel()}

        def in_pytorch() -> torch.Tensor:
            return F.linear(tokens, weight.to(self.dtype), bias).add_(residual)

        return {**ours, PYTORCH: in_pytorch}


def held_in_bf16(graph: Graph, weight: Node) -> Node | None:
    """The packed tensor, if this only widens it to fp32."""
    if weight.target != aten.to.dtype or value(weight).dtype != torch.float32:
        return None
    held = weight.all_input_nodes[0]
    return held if graph.is_stored_weight(held) and value(held).dtype == torch.bfloat16 else None


def _find(graph: Graph, context: Context) -> Iterator[tuple[Node, Node]]:
    for node in graph.calls(aten.linear.default):
        tokens, weight, bias = arguments(node).values()
        narrow = held_in_bf16(graph, weight)
        sample = replace(Sample.of(node), widens=bool(narrow))
        if not (sample.suits_kernel() and context.suits_kernels(node)) or shape(weight)[0] % LINE:
            continue
        chosen = context.tuner.fastest(
            f"linear {sample}", partial(sample.candidates, context.tuner)
        )
        if chosen != PYTORCH:
            rest = None, None, bias, None, None, None, 0.0, False, _DEPTHS[chosen]
            yield node, graph.call(kernels.LINEAR, tokens, narrow or weight, *rest)


LINEAR = Rewrite("linear", _find, uses_kernels=True, for_profiles=True)
