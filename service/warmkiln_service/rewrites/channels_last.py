"""Convolutions that no other rewrite takes keep their weights channels-last, as pictures are."""

import torch
from torch import Tensor, nn

from warmkiln_service.rewrites.base import Replacement, Rewrite, Site


def _lay_out(weight: Tensor) -> Tensor:
    return weight.contiguous(memory_format=torch.channels_last)


def _replace(site: Site) -> Replacement | None:
    layer = site.layer
    # A 1x1 weight has the same bytes either way.
    if not isinstance(layer, nn.Conv2d) or layer.kernel_size == (1, 1):
        return None
    layer.weight = nn.Parameter(_lay_out(layer.weight), requires_grad=False)
    return Replacement(layer, {"weight": "channels_last"})


CHANNELS_LAST = Rewrite("channels_last", _replace, {"channels_last": _lay_out})
