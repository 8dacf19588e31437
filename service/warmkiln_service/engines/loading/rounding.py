"""Eager PyTorch with an engine's rounding, on this thread only. It shows what error to expect."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from warmkiln_service.config.recipe import INT4_GROUP, Quantization
from warmkiln_service.rewrites.int8_weights import is_wide

_TF32_DROPPED_BITS = 13


class RoundedToIntegers(TorchFunctionMode):
    """A packed layer has turned its tokens by now. Another's are rounded as they come."""

    def __init__(self, method: Quantization) -> None:
        super().__init__()
        self._method = method

    def __torch_function__(
        self, function: Any, types: object, given: Any = (), keywords: Any = None
    ) -> Any:
        is_pointwise = function is F.conv2d and given[1].shape[2:] == (1, 1)
        if (function is F.linear or is_pointwise) and is_wide(given[1]):
            tokens, weight, *rest = given
            if self._method == "int8_dynamic":
                tokens = _rounded(tokens, 1 if is_pointwise else -1)
            narrow = _in_int4(weight) if self._method == "int4_weights" else _rounded(weight, 1)
            given = tokens, narrow, *rest
        return function(*given, **keywords or {})


class RoundedToTf32(TorchFunctionMode):
    """cuDNN may round a convolution's operands in an engine's layout and not in eager's."""

    def __torch_function__(
        self, function: Any, types: object, given: Any = (), keywords: Any = None
    ) -> Any:
        if function is F.conv2d:
            half = 1 << _TF32_DROPPED_BITS - 1
            kept = -1 << _TF32_DROPPED_BITS
            rounded = ((each.view(torch.int32) + half) & kept for each in given[:2])
            given = *(each.view(torch.float32) for each in rounded), *given[2:]
        return function(*given, **keywords or {})


def _rounded(tensor: Tensor, channels: int, largest: int = 127) -> Tensor:
    steps = tensor.float().abs().amax(channels, keepdim=True).clamp(min=1e-30) / largest
    return ((tensor / steps).round() * steps).to(tensor.dtype)


def _in_int4(weight: Tensor) -> Tensor:
    if weight.shape[1] % INT4_GROUP:
        return weight
    return _rounded(weight.unflatten(1, (-1, INT4_GROUP)), 2, 7).flatten(1, 2)
