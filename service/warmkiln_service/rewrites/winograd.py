"""3×3 convolutions by Winograd's method, which trades multiplications for additions."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from warmkiln_service import kernels
from warmkiln_service.kernels.base import line_of
from warmkiln_service.kernels.winograd import in_panels
from warmkiln_service.kernels.winograd_forms import FORMS
from warmkiln_service.rewrites.base import Context, Rewrite
from warmkiln_service.rewrites.convolutions import suits_kernel
from warmkiln_service.rewrites.graph import (
    Graph,
    arguments,
    aten,
    shape,
    to_channels_first,
    to_channels_last,
    value,
)
from warmkiln_service.rewrites.tuning import PYTORCH, Candidates, Tuner, noise

PANELS = "panels"
_SAMPLE_PIXELS, _SAMPLE_SIDE, _SAMPLE_IN, _SAMPLE_OUT = 2048, 72, 640, 320


def convolve(
    graph: Graph, tuner: Tuner, given: dict[str, Any], picture: Node, scale: int
) -> Node | None:
    """The convolution of `picture` enlarged by `scale`, in the fastest form, if that is faster."""
    chosen = _fastest_form(tuner, value(picture), shape(given["weight"])[0], scale)
    if chosen == PYTORCH:
        return None
    form = [form.name for form in FORMS].index(chosen)
    weight = graph.laid_out(given["weight"], PANELS, in_panels)
    pixels = to_channels_last(graph, picture)
    output = graph.call(kernels.WINOGRAD, pixels, weight, given["bias"], None, form)
    return to_channels_first(graph, output)


def _fastest_form(tuner: Tuner, whole: Tensor, outputs: int, scale: int) -> str:
    size = whole.shape
    like = partial(noise, dtype=whole.dtype)
    narrow = whole.dtype == torch.bfloat16
    may_pair = narrow and size[1] % line_of(whole.dtype) == 0
    # A sample keeps a small picture whole, because its edges decide the best tile.
    height, width = (min(side, _SAMPLE_SIDE // scale) for side in size[2:])
    rows = min(size[0], max(1, _SAMPLE_PIXELS // (height * width * scale**2)))
    inputs = min(size[1], _SAMPLE_IN)
    outputs = min(outputs, _SAMPLE_OUT)

    def candidates() -> Candidates:
        pixels = like(rows, height, width, inputs)
        weight = like(outputs, inputs, 3, 3)
        bias = like(outputs)
        # As a plan has it, if the layer is left to PyTorch.
        laid_out = weight.contiguous(memory_format=torch.channels_last) if narrow else weight

        def plain() -> object:
            picture = pixels.permute(0, 3, 1, 2)
            larger = F.interpolate(picture, scale_factor=scale) if scale > 1 else picture
            return F.conv2d(larger, laid_out, bias, padding=1)

        run = partial(tuner.run_kernel, kernels.WINOGRAD, pixels, in_panels(weight), bias, None)
        forms = {
            form.name: partial(run, at)
            for at, form in enumerate(FORMS)
            if form.scale == scale and (may_pair or not form.paired)
        }
        return {**forms, PYTORCH: plain}

    kind = "convolution" if scale == 1 else "upsampler"
    return tuner.fastest(f"{kind} {rows}x{height}x{width}, {inputs} to {outputs}", candidates)


def _find(graph: Graph, context: Context) -> Iterator[tuple[Node, Node]]:
    for node in graph.calls(aten.conv2d.default):
        given = arguments(node)
        if suits_kernel(graph, context, given) and (
            faster := convolve(graph, context.tuner, given, given["input"], 1)
        ):
            yield node, faster


WINOGRAD = Rewrite("winograd", _find, {PANELS: in_panels}, uses_kernels=True, for_profiles=True)
