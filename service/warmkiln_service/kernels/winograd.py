"""3×3 convolutions by Winograd's method, which trades multiplications for additions."""

import torch
import torch.nn.functional as F
from torch import Tensor

from warmkiln_service.kernels.base import kernel, wide
from warmkiln_service.kernels.winograd_forms import FORMS, PANEL

FURTHER_INPUTS = "second", "third", "fourth", "fifth"


@kernel
def winograd_conv(
    pixels: Tensor,
    weight: Tensor,
    bias: Tensor,
    residual: Tensor | None,
    form: int,
    slope: float = 1.0,
    gain: float = 1.0,
    second: Tensor | None = None,
    third: Tensor | None = None,
    fourth: Tensor | None = None,
    fifth: Tensor | None = None,
) -> Tensor:
    """The reference of winograd.cpp. Pictures are NHWC, and `weight` is `in_panels`.

    The channels of `second` and the rest follow those of `pixels`. The result goes through a leaky
    ReLU of that `slope`, is multiplied by `gain`, and then gets `residual`.
    """
    pieces = pixels, second, third, fourth, fifth
    chosen = FORMS[form]
    dtype = pixels.dtype
    pixels = wide(torch.cat([each for each in pieces if each is not None], -1))
    weight = wide(weight)
    into, widen, back = map(pixels.new_tensor, (chosen.input, chosen.weight, chosen.output))
    side = into.shape[1]
    stride = len(back) // chosen.scale
    height, width = pixels.shape[1:3]
    padded = F.pad(pixels, (0, 0, 1, 1 + -width % stride, 1, 1 + -height % stride))
    tiles = padded.unfold(1, side, stride).unfold(2, side, stride)
    transformed = into @ tiles @ into.T
    kernels = widen @ weight.permute(0, 3, 1, 2).flatten(0, 1).unflatten(2, (3, 3)) @ widen.T
    if chosen.paired:
        transformed, kernels = (wide(each.to(dtype)) for each in (transformed, kernels))
    products = torch.einsum("nyxcij,ocij->nyxoij", transformed, kernels)
    output: Tensor = (
        (back @ products @ back.T).permute(0, 1, 4, 2, 5, 3).flatten(3, 4).flatten(1, 2)
    )
    output = output[:, : height * chosen.scale, : width * chosen.scale] + bias
    output = F.leaky_relu(output, slope) * gain
    return (output if residual is None else output + residual).to(dtype).contiguous()


@winograd_conv.register_fake
def _(
    pixels: Tensor, weight: Tensor, bias: Tensor, residual: Tensor | None, form: int, *rest: object
) -> Tensor:
    batch, height, width, _ = pixels.shape
    scale = FORMS[form].scale
    return pixels.new_empty(batch, height * scale, width * scale, len(bias))


def in_panels(weight: Tensor) -> Tensor:
    """[out, in, 3, 3] as [out / PANEL, in, 9, PANEL]: the order in which the kernel reads it."""
    return weight.reshape(-1, PANEL, weight.shape[1], 9).permute(0, 2, 3, 1).contiguous()
