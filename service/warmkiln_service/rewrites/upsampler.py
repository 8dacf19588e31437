"""Nearest 2× upsampling and the 3×3 convolution after it, without making the larger picture.

Upsampling repeats pixels, so most of the convolution's 36 multiplications for each input pixel
are repeats too. Four 2×2 convolutions would need 16; a Winograd tile that knows of the repeats
needs 6.25 or fewer.
"""

from collections.abc import Iterator

from torch.fx import Node

from warmkiln_service.rewrites.base import Context, Rewrite
from warmkiln_service.rewrites.graph import Graph, arguments, aten, only_call, shape
from warmkiln_service.rewrites.winograd import WINOGRAD, convolve, suits_kernel


def _find(graph: Graph, context: Context) -> Iterator[tuple[Node, Node]]:
    for node in graph.calls(aten.conv2d.default):
        given = arguments(node)
        enlarged = only_call(given["input"], aten.upsample_nearest2d.vec)
        if not enlarged or not suits_kernel(graph, given):
            continue
        picture = enlarged["input"]
        # A UNet upsamples to an odd size when its latent does not halve evenly.
        doubles = shape(node)[2:] == tuple(2 * side for side in shape(picture)[2:])
        if doubles and (faster := convolve(graph, context.tuner, given, picture, 2)):
            yield node, faster


UPSAMPLER = Rewrite("upsampler", _find, WINOGRAD.layouts, needs_fp32=True)
