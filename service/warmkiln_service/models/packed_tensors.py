"""Tensors that a file holds packed: in fp8, with or without a scale, or in one of GGUF's types."""

from collections.abc import Iterator, Mapping
from functools import partial

import torch
from torch import Tensor

from warmkiln_service.models import gguf_types
from warmkiln_service.models.gguf_types import GGUF_TYPES
from warmkiln_service.models.mapped import Packed, Stored

_SCALES = "weight_scale", "scale_weight"
# They are for multiplying in fp8, where an engine finds the inputs' scales as they come.
_FOR_FP8_KERNELS = "scale_input", "input_scale", "comfy_quant"
_MARKER = "scaled_fp8"


def is_fp8(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point and dtype.itemsize == 1


def is_packed(stored: Stored) -> bool:
    return bool(stored.packed) or is_fp8(stored.dtype)


def type_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def widened(kind: str, values: Tensor, scales: Tensor | None) -> Tensor:
    """In fp32. `scales` have as many sides as `values`."""
    wide = gguf_types.widened(kind, values) if kind in GGUF_TYPES else values.float()
    return wide if scales is None else wide * scales


def in_gguf_type(kind: str, values: Stored) -> Stored:
    *rows, size = values.shape
    shape = torch.Size([*rows, size // GGUF_TYPES[kind].size * GGUF_TYPES[kind].values])
    return _reading_wide(shape, Packed(kind, values))


def joined(
    found: Mapping[str, Stored], label: object, metadata: Mapping[str, str] | None = None
) -> dict[str, Stored]:
    """Each weight with its scale, which is one number or one for each row. Any other is left in."""
    tensors = {name: each for name, each in found.items() if name.rpartition(".")[2] != _MARKER}
    for name, weight in found.items():
        own, _, kind = name.rpartition(".")
        if kind in GGUF_TYPES and weight.dtype == torch.uint8:  # as `pieces` names it
            tensors[own] = in_gguf_type(kind, tensors.pop(name))
        if not (is_fp8(weight.dtype) and name.endswith("weight") and weight.shape):
            continue
        layer, rows = name.removesuffix("weight"), weight.shape[0]
        for each in _FOR_FP8_KERNELS:
            tensors.pop(layer + each, None)
        for key in (layer + each for each in _SCALES):
            if (scale := found.get(key)) and _fits(scale, rows):
                by_row = _by_row(scale, weight.shape)
                tensors[name] = _reading_wide(
                    weight.shape, Packed(type_name(weight.dtype), weight, by_row)
                )
                del tensors[key]
                break
    return tensors


def pieces(name: str, stored: Stored) -> Iterator[tuple[str, Stored]]:
    """What to save, so that `joined` gives it back. All have its rows."""
    if not (packed := stored.packed):
        yield name, stored
        return
    yield f"{name}.{packed.kind}" if packed.kind in GGUF_TYPES else name, packed.values
    if packed.scales:
        yield name.removesuffix("weight") + _SCALES[0], packed.scales


def _fits(scale: Stored, rows: int) -> bool:
    count = scale.shape.numel()
    return scale.dtype.is_floating_point and (count == 1 or count == rows == scale.shape[0])


def _by_row(scale: Stored, of: torch.Size) -> Stored:
    shape = torch.Size([of[0], *[1] * (len(of) - 1)])

    def read() -> Tensor:
        return scale.read().float().flatten().expand(of[0]).reshape(shape).contiguous()

    return Stored(shape, torch.float32, read)


def _reading_wide(shape: torch.Size, packed: Packed) -> Stored:
    return Stored(shape, torch.float32, partial(_read_wide, packed), packed.values.file, packed)


def _read_wide(packed: Packed) -> Tensor:
    return widened(
        packed.kind, packed.values.read(), packed.scales.read() if packed.scales else None
    )
