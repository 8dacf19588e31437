"""A transformer's large linear layers in fp32, with a quarter fewer multiplications."""

import math
from collections.abc import Iterator
from functools import partial

import torch
from torch.fx import Node

from warmkiln_service import kernels
from warmkiln_service.kernels.base import LINE
from warmkiln_service.rewrites.base import Context, Rewrite
from warmkiln_service.rewrites.graph import Graph, arguments, aten, shape
from warmkiln_service.rewrites.linear import Sample, held_in_bf16
from warmkiln_service.rewrites.tuning import Candidates, Tuner

_NAME = "strassen"
# The least that the kernel halves twice. All larger layers share its timing.
_LEAST = Sample(256, 2048, 2048, torch.float32)
_TIMED_TOKENS = 768


def _candidates(tuner: Tuner, sample: Sample) -> Candidates:
    tokens, weight, bias, residual = sample.operands()
    given = tokens, weight.bfloat16() if sample.widens else weight, bias, None, residual
    return {_NAME: partial(tuner.run_kernel, kernels.STRASSEN, *given), **sample.candidates(tuner)}


def _find(graph: Graph, context: Context) -> Iterator[tuple[Node, Node]]:
    for node in graph.calls(aten.linear.default) if context.recipe.may_use_strassen else ():
        tokens, weight, bias = arguments(node).values()
        count = math.prod(shape(node)[:-1])
        (outputs, inputs) = shape(weight)
        if count < _LEAST.tokens or inputs < _LEAST.inputs or outputs < _LEAST.outputs:
            continue
        if inputs % LINE or outputs % LINE:
            continue
        narrow = held_in_bf16(graph, weight)
        sample = Sample(_TIMED_TOKENS, _LEAST.inputs, _LEAST.outputs, _LEAST.dtype, bool(narrow))
        candidates = partial(_candidates, context.tuner, sample)
        if context.tuner.fastest(f"{_NAME} {sample}", candidates) == _NAME:
            yield node, graph.call(kernels.STRASSEN, tokens, narrow or weight, bias, None, None)


STRASSEN = Rewrite(_NAME, _find, uses_kernels=True, for_profiles=True)
