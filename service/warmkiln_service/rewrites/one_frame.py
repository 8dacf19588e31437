"""A causal 3D convolution of one frame is a 2D one: all its earlier taps meet only padding."""

from collections.abc import Iterator

from torch import Tensor
from torch.fx import Node

from warmkiln_service.rewrites.base import Context, Rewrite
from warmkiln_service.rewrites.graph import LAST_FRAME, Graph, arguments, aten, only_call, shape


def _last_frame(weight: Tensor) -> Tensor:
    return weight[:, :, -1].contiguous()


def _padded_evenly(node: Node) -> tuple[Node, list[int], list[int]] | None:
    """What was padded with zeros, by how much on each side of a picture, and all the rest."""
    given = only_call(node, aten.pad.default)
    if not given or given["mode"] != "constant" or given["value"]:
        return None
    left, right, top, bottom, *rest = [*given["pad"], 0, 0][: max(4, len(given["pad"]))]
    is_even = isinstance(left, int) and isinstance(top, int) and (left, top) == (right, bottom)
    return (given["self"], [top, left], rest) if is_even else None


def _find(graph: Graph, context: Context) -> Iterator[tuple[Node, Node]]:
    for node in graph.calls(aten.conv3d.default, aten.conv2d.default):
        given = arguments(node)
        padded = _padded_evenly(given["input"])
        weight = given["weight"]
        if not padded or any(given["padding"]) or not graph.is_stored_weight(weight):
            continue
        picture, padding, in_time = padded
        stride = given["stride"][-2:]
        dilation = given["dilation"][-2:]
        rest = given["bias"], stride, padding, dilation, given["groups"]
        # A VAE that was ported from video may be 2D already, and still pad by itself.
        if node.target == aten.conv2d.default and not in_time:
            yield node, graph.call(aten.conv2d.default, picture, weight, *rest)
        elif shape(picture)[2] == 1 and in_time == [shape(weight)[2] - 1, 0]:
            frame = graph.call(aten.select.int, picture, 2, 0)
            flat = graph.laid_out(weight, LAST_FRAME, _last_frame)
            result = graph.call(aten.conv2d.default, frame, flat, *rest)
            yield node, graph.call(aten.unsqueeze.default, result, 2)


ONE_FRAME = Rewrite(
    "one_frame", _find, {LAST_FRAME: _last_frame}, targets=("cpu", "gpu"), for_profiles=True
)
