"""Group norm, with the time embedding's sum before it and SiLU after it, as one kernel."""

from collections.abc import Iterator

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
)


def _find(graph: Graph, context: Context) -> Iterator[tuple[Node, Node]]:
    for node in graph.calls(aten.group_norm.default):
        picture, groups, gain, offset, epsilon, _ = arguments(node).values()
        batch, channels, *sides = shape(node)
        if gain is None or offset is None or channels % LINE or not sides:
            continue
        if not context.suits_kernels(picture, gain, offset):
            continue
        shift = None
        added = only_call(picture, aten.add.Tensor)
        if added and added["alpha"] == 1 and isinstance(added["other"], Node):
            sizes = shape(added["self"]), shape(added["other"])
            if sizes == (
                shape(node),
                (batch, channels, *[1] * len(sides)),
            ) and context.suits_kernels(added["self"], added["other"]):
                picture = added["self"]
                shift = graph.call(aten.flatten.using_ints, added["other"], 1)
        user, *others = node.users
        activated = user.target == aten.silu.default and not others
        pixels = to_channels_last(graph, picture)
        normed = graph.call(
            kernels.GROUP_NORM, pixels, gain, offset, shift, groups, epsilon, activated
        )
        yield user if activated else node, to_channels_first(graph, normed)


GROUP_NORM = Rewrite("group_norm", _find, uses_kernels=True, for_profiles=True)
