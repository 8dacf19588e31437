"""Group norm on [batch, ..., channels], with what comes before and after it."""

import torch
import torch.nn.functional as F
from torch import Tensor

from warmkiln_service.kernels.base import kernel, wide


@kernel
def fused_group_norm(
    pixels: Tensor,
    gain: Tensor,
    offset: Tensor,
    shift: Tensor | None,
    groups: int,
    epsilon: float,
    activated: bool,
) -> Tensor:
    """The reference of group_norm.cpp. `shift` is [batch, channels], and is added first."""
    picture = wide(pixels).flatten(1, -2).mT
    if shift is not None:
        picture = picture + shift[:, :, None]
    picture = F.group_norm(picture, groups, wide(gain), wide(offset), epsilon)
    picture = F.silu(picture) if activated else picture
    return picture.to(pixels.dtype).mT.contiguous().view(pixels.shape)


@fused_group_norm.register_fake
def _(pixels: Tensor, *rest: object) -> Tensor:
    return torch.empty_like(pixels, memory_format=torch.contiguous_format)
