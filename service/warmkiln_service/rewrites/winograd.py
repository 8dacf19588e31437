"""3×3 convolutions by Winograd's method, which trades multiplications for additions."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from warmkiln_service.rewrites.base import Replacement, Rewrite, Site
from warmkiln_service.rewrites.winograd_forms import FORMS, PANEL, TILE_4, Form

PANELS = "panels"
_CHANNEL_MULTIPLE = 16  # the kernel reads whole cache lines


@torch.library.custom_op(
    "warmkiln::winograd_conv", mutates_args=(), tags=(torch.Tag.needs_contiguous_strides,)
)
def winograd_conv(pixels: Tensor, weight: Tensor, bias: Tensor, form: int) -> Tensor:
    """The PyTorch twin of winograd.cpp, which a plan calls in its place. Pictures are NHWC."""
    chosen = FORMS[form]
    into, widen, back = map(pixels.new_tensor, (chosen.input, chosen.weight, chosen.output))
    side, stride = into.shape[1], len(back) // chosen.scale
    height, width = pixels.shape[1:3]
    padded = F.pad(pixels, (0, 0, 1, 1 + -width % stride, 1, 1 + -height % stride))
    tiles = padded.unfold(1, side, stride).unfold(2, side, stride)
    transformed = into @ tiles @ into.T
    kernels = widen @ weight.permute(0, 3, 1, 2).flatten(0, 1).unflatten(2, (3, 3)) @ widen.T
    products = torch.einsum("nyxcij,ocij->nyxoij", transformed, kernels)
    output: Tensor = (
        (back @ products @ back.T).permute(0, 1, 4, 2, 5, 3).flatten(3, 4).flatten(1, 2)
    )
    return (output[:, : height * chosen.scale, : width * chosen.scale] + bias).contiguous()


@winograd_conv.register_fake
def _(pixels: Tensor, weight: Tensor, bias: Tensor, form: int) -> Tensor:
    batch, height, width, _ = pixels.shape
    scale = FORMS[form].scale
    return pixels.new_empty(batch, height * scale, width * scale, len(bias))


def in_panels(weight: Tensor) -> Tensor:
    """[out, in, 3, 3] as [out / PANEL, in, 9, PANEL]: the order in which the kernel reads it."""
    return weight.reshape(-1, PANEL, weight.shape[1], 9).permute(0, 2, 3, 1).contiguous()


class WinogradConv(nn.Module):
    def __init__(self, original: nn.Conv2d, form: Form) -> None:
        super().__init__()
        self.form = FORMS.index(form)
        self.weight = nn.Parameter(in_panels(original.weight.detach()), requires_grad=False)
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
    return Replacement(WinogradConv(site.layer, TILE_4), {"weight": PANELS})


WINOGRAD = Rewrite("winograd", _replace, {PANELS: in_panels})
