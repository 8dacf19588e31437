"""3×3 convolutions by Winograd's method, which trades multiplications for additions."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from warmkiln_service.rewrites.base import Replacement, Rewrite, Site
from warmkiln_service.rewrites.winograd_forms import FORMS, LARGE_TILE, PANEL, SMALL_TILE, Form

_CHANNEL_MULTIPLE = 16  # the kernel reads whole cache lines


@torch.library.custom_op(
    "warmkiln::winograd_conv", mutates_args=(), tags=(torch.Tag.needs_contiguous_strides,)
)
def winograd_conv(pixels: Tensor, weight: Tensor, bias: Tensor, form: int) -> Tensor:
    """The PyTorch twin of winograd.cpp, which a plan calls in its place. Pictures are NHWC."""
    chosen = FORMS[form]
    into, back = torch.tensor(chosen.input).to(pixels), torch.tensor(chosen.output).to(pixels)
    points, side = into.shape
    stride = len(back) // chosen.scale
    height, width = pixels.shape[1:3]
    padded = F.pad(pixels, (0, 0, 1, 1 + -width % stride, 1, 1 + -height % stride))
    tiles = padded.unfold(1, side, stride).unfold(2, side, stride)
    transformed = into @ tiles @ into.T
    kernels = weight.permute(1, 2, 0, 3).reshape(points, points, pixels.shape[3], -1)
    products = torch.einsum("nyxcij,ijco->nyxoij", transformed, kernels)
    output = (back @ products @ back.T).permute(0, 1, 4, 2, 5, 3).flatten(3, 4).flatten(1, 2)
    return (output[:, : height * chosen.scale, : width * chosen.scale] + bias).contiguous()


@winograd_conv.register_fake
def _(pixels: Tensor, weight: Tensor, bias: Tensor, form: int) -> Tensor:
    batch, height, width, _ = pixels.shape
    scale = FORMS[form].scale
    return pixels.new_empty(batch, height * scale, width * scale, len(bias))


class WinogradConv(nn.Module):
    def __init__(self, original: nn.Conv2d, form: Form) -> None:
        super().__init__()
        self.form = FORMS.index(form)
        self.weight = nn.Parameter(form.lay_out(original.weight.detach()), requires_grad=False)
        self.bias = original.bias

    def forward(self, picture: Tensor) -> Tensor:
        pixels = picture.permute(0, 2, 3, 1).contiguous()
        output: Tensor = winograd_conv(pixels, self.weight, self.bias, self.form)
        return output.permute(0, 3, 1, 2)


def suits_kernel(layer: nn.Conv2d) -> bool:
    return (
        (layer.kernel_size, layer.stride, layer.dilation) == ((3, 3), (1, 1), (1, 1))
        and (layer.padding, layer.padding_mode, layer.groups) == ((1, 1), "zeros", 1)
        and layer.bias is not None
        and layer.in_channels % _CHANNEL_MULTIPLE == 0
        and layer.out_channels % PANEL == 0
    )


def _replace(site: Site) -> Replacement | None:
    if not isinstance(site.layer, nn.Conv2d) or not suits_kernel(site.layer):
        return None
    # Below a quarter of the latent's side there are so few tiles that reading the weights is the
    # cost. Going by depth, not pixels, lets every shape share one copy of the laid-out weights.
    deep = max(site.input_size) < math.ceil(max(site.latent_size) / 4)
    form = SMALL_TILE if deep else LARGE_TILE
    return Replacement(WinogradConv(site.layer, form), {"weight": form.name})


WINOGRAD = Rewrite(
    "winograd", _replace, {form.name: form.lay_out for form in (SMALL_TILE, LARGE_TILE)}
)
