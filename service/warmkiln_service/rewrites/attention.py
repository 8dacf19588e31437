"""Attention with no mask, on a kernel that reads the heads where the projections left them."""

from collections.abc import Iterator
from functools import partial

from torch.fx import Node

from warmkiln_service import kernels
from warmkiln_service.rewrites.base import Context, Rewrite
from warmkiln_service.rewrites.graph import Graph, arguments, aten, only_call, shape
from warmkiln_service.rewrites.tuning import PYTORCH, Candidates, Tuner, noise

_SAMPLE_QUERIES, _SAMPLE_KEYS, _SAMPLE_HEADS = 1024, 1024, 2


def _before_split(heads: Node) -> Node | None:
    """The [batch, tokens, channels] that was split into [batch, heads, tokens, size]."""
    turned = only_call(heads, aten.transpose.int)
    if not turned or (turned["dim0"], turned["dim1"]) != (1, 2) or len(shape(heads)) != 4:
        return None
    split = only_call(turned["self"], aten.reshape.default)
    batch, count, tokens, size = shape(heads)
    return (
        split["self"] if split and shape(split["self"]) == (batch, tokens, count * size) else None
    )


def _is_faster(tuner: Tuner, heads: int, queries: int, keys: int, size: int) -> bool:
    heads = min(heads, _SAMPLE_HEADS)
    queries, keys = min(queries, _SAMPLE_QUERIES), min(keys, _SAMPLE_KEYS)

    def candidates() -> Candidates:
        tensors = (noise(1, tokens, heads * size) for tokens in (queries, keys, keys))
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
        query, key, value = given["query"], given["key"], given["value"]
        whole = [_before_split(each) for each in (query, key, value)]
        masked = given["attn_mask"] is not None or given["is_causal"] or given["dropout_p"]
        if masked or None in whole:
            continue
        batch, heads, queries, size = shape(query)
        keys = shape(key)[2]
        alike = shape(key) == shape(value) == (batch, heads, keys, size)
        if alike and _is_faster(context.tuner, heads, queries, keys, size):
            scale = size**-0.5 if given["scale"] is None else given["scale"]
            joined = graph.call(kernels.ATTENTION, *whole, 0, 0, 0, heads, size, scale)
            split = graph.call(aten.reshape.default, joined, [batch, queries, heads, size])
            yield node, graph.call(aten.transpose.int, split, 1, 2)


ATTENTION = Rewrite("attention", _find, needs_fp32=True)
