"""Nearest 2× upsampling and the 3×3 convolution after it, without making the larger picture.

Upsampling repeats pixels, so most of the convolution's 36 multiplications for each input pixel
are repeats too. Four 2×2 convolutions would need 16; a Winograd tile that knows of the repeats
needs 6.25 or fewer.
"""

from collections.abc import Iterator

from torch.fx import Node

from warmkiln_service.rewrites.base import Context, Rewrite
from warmkiln_service.rewrites.convolutions import suits_kernel
from warmkiln_service.rewrites.graph import Graph, arguments, aten, before_doubling
from warmkiln_service.rewrites.winograd import WINOGRAD, convolve


def _find(graph: Graph, context: Context) -> Iterator[tuple[Node, Node]]:
    for node in graph.calls(aten.conv2d.default):
        given = arguments(node)
        picture = before_doubling(node)
        if not picture or not suits_kernel(graph, context, given):
            continue
        if faster := convolve(graph, context.tuner, given, picture, 2):
            yield node, faster


UPSAMPLER = Rewrite("upsampler", _find, WINOGRAD.layouts, uses_kernels=True, for_profiles=True)
