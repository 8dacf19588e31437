"""Nearest 2× upsampling and the 3×3 convolution after it, without making the larger picture.

Upsampling repeats pixels, so most of the convolution's 36 multiplications for each input pixel
are repeats too. Four 2×2 convolutions would need 16; a Winograd tile that knows of the repeats
needs 6.25.
"""

from diffusers.models.upsampling import Upsample2D
from torch import Tensor, nn

from warmkiln_service.rewrites.base import Replacement, Rewrite, Site
from warmkiln_service.rewrites.winograd import PANELS, WinogradConv, in_panels, suits_kernel
from warmkiln_service.rewrites.winograd_forms import UPSAMPLING_TILE


class FusedUpsampler(nn.Module):
    def __init__(self, convolution: nn.Conv2d) -> None:
        super().__init__()
        self.conv = WinogradConv(convolution, UPSAMPLING_TILE)

    def forward(self, picture: Tensor, output_size: object = None) -> Tensor:
        return self.conv.forward(picture)


def _replace(site: Site) -> Replacement | None:
    layer = site.layer
    if not isinstance(layer, Upsample2D) or layer.norm is not None or layer.name != "conv":
        return None
    # A UNet upsamples to an odd size when its latent does not halve evenly.
    doubles = site.output_size == tuple(2 * side for side in site.input_size)
    if not doubles or not isinstance(layer.conv, nn.Conv2d) or not suits_kernel(layer.conv):
        return None
    return Replacement(FusedUpsampler(layer.conv), {"conv.weight": PANELS})


UPSAMPLER = Rewrite("upsampler", _replace, {PANELS: in_panels})
