"""fp8 weights that are stored with a scale, as ComfyUI and several quantisers write them."""

from collections.abc import Mapping
from functools import partial

import torch
from torch import Tensor

from warmkiln_service.models.mapped import Stored

_SCALES = "scale_weight", "weight_scale"
# They say how to multiply in fp8, which a weight that is widened first does not need.
_FOR_FP8_KERNELS = "scale_input", "input_scale", "comfy_quant"
_MARKER = "scaled_fp8"


def with_scales_applied(found: Mapping[str, Stored]) -> dict[str, Stored]:
    """A scale is one number, or one for each row. Any other is left in, to be refused."""
    tensors = {name: each for name, each in found.items() if name.rpartition(".")[2] != _MARKER}
    for name, weight in found.items():
        is_fp8 = weight.dtype.is_floating_point and weight.dtype.itemsize == 1
        if not (is_fp8 and name.endswith("weight") and weight.shape):
            continue
        layer, rows = name.removesuffix("weight"), weight.shape[0]
        for each in _FOR_FP8_KERNELS:
            tensors.pop(layer + each, None)
        for key in (layer + each for each in _SCALES):
            if (scale := found.get(key)) and _fits(scale, rows):
                tensors[name] = Stored(weight.shape, torch.float32, partial(_scaled, weight, scale))
                del tensors[key]
                break
    return tensors


def _fits(scale: Stored, rows: int) -> bool:
    count = scale.shape.numel()
    return scale.dtype.is_floating_point and (count == 1 or count == rows == scale.shape[0])


def _scaled(weight: Stored, scale: Stored) -> Tensor:
    return weight.read().float() * scale.read().float().view(-1, *[1] * (len(weight.shape) - 1))
