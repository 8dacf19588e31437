"""Attention with no mask, on a kernel that reads the heads where the projections left them."""

from collections.abc import Iterator
from functools import partial

from torch.fx import Node

from warmkiln_service import kernels
from warmkiln_service.models.precision import DTYPES
from warmkiln_service.rewrites.base import Context, Rewrite
from warmkiln_service.rewrites.graph import Graph, arguments, aten, only_call, shape
from warmkiln_service.rewrites.tuning import PYTORCH, Candidates, noise

_SAMPLE_QUERIES, _SAMPLE_KEYS, _SAMPLE_HEADS = 1024, 1024, 2
_TURN = [0, 2, 1, 3]


def _joined(graph: Graph, heads: Node) -> Node | None:
    """[batch, heads, tokens, size] as [batch, tokens, channels], if it is stored in that order."""
    turned = only_call(heads, aten.transpose.int)
    permuted = only_call(heads, aten.permute.default)
    is_turned = turned and (turned["dim0"], turned["dim1"]) == (1, 2)
    given = turned if is_turned else permuted if permuted and permuted["dims"] == _TURN else None
    if not given or len(shape(heads)) != 4:
        return None
    split = only_call(given["self"], aten.reshape.default)
    batch, count, tokens, size = shape(heads)
    if split and shape(split["self"]) == (batch, tokens, count * size):
        whole: Node = split["self"]
        return whole
    return graph.call(aten.flatten.using_ints, given["self"], 2)


def _is_faster(context: Context, heads: int, queries: int, keys: int, size: int) -> bool:
    tuner = context.tuner
    dtype = DTYPES[context.recipe.precision]
    heads = min(heads, _SAMPLE_HEADS)
    queries = min(queries, _SAMPLE_QUERIES)
    keys = min(keys, _SAMPLE_KEYS)

    def candidates() -> Candidates:
        tensors = (noise(1, tokens, heads * size, dtype=dtype) for tokens in (queries, keys, keys))
        given = *tensors, 0, 0, 0, heads, size, size**-0.5
        return {
            "blocks": partial(tuner.run_kernel, kernels.ATTENTION, *given),
            PYTORCH: partial(kernels.ATTENTION, *given),
        }

    sample = f"attention {queries} queries, {keys} keys, {heads} heads of {size}"
    return tuner.fastest(sample, candidates) != PYTORCH


def _find(graph: Graph, context: Context) -> Iterator[tuple[Node, Node]]:
    for node in graph.calls(aten.scaled_dot_product_attention.default):
        given = arguments(node)
        query = given["query"]
        key = given["key"]
        value = given["value"]
        masked = given["attn_mask"] is not None or given["is_causal"] or given["dropout_p"]
        if masked or len(shape(query)) != 4 or not context.suits_kernels(node):
            continue
        batch, heads, queries, size = shape(query)
        keys = shape(key)[2]
        if not shape(key) == shape(value) == (batch, heads, keys, size):
            continue
        whole = [_joined(graph, each) for each in (query, key, value)]
        if None not in whole and _is_faster(context, heads, queries, keys, size):
            scale = size**-0.5 if given["scale"] is None else given["scale"]
            joined = graph.call(kernels.ATTENTION, *whole, 0, 0, 0, heads, size, scale)
            split = graph.call(aten.unflatten.int, joined, 2, [heads, size])
            yield node, graph.call(aten.transpose.int, split, 1, 2)


ATTENTION = Rewrite("attention", _find, uses_kernels=True, for_profiles=True)
