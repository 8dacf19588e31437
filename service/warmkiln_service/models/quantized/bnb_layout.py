"""How bitsandbytes saves a weight in NF4 or FP4: as one long column, beside its `QuantState`."""

import math
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from warmkiln.errors import quoted
from warmkiln_service.models.mapped import Packed
from warmkiln_service.models.quantized import descriptors
from warmkiln_service.models.quantized.descriptors import Settings
from warmkiln_service.models.quantized.layer_tensors import LayerTensors, derived, form_of
from warmkiln_service.models.quantized.refusals import UnusableError

_STATES = {f"weight.quant_state.bitsandbytes__{kind}": kind for kind in ("nf4", "fp4")}
_SETTINGS = "quant_type", "blocksize", "dtype", "shape"
_NESTED_SETTINGS = "nested_blocksize", "nested_dtype", "nested_offset"
_BLOCK_SIZES = 32, 64, 128, 256, 512, 1024, 2048, 4096
_WIDE = torch.float32, torch.float16, torch.bfloat16


def has_state(layer: LayerTensors) -> bool:
    return any(map(layer.has, _STATES))


def packed_of(layer: LayerTensors) -> Packed:
    ending = next(filter(layer.has, _STATES))
    weight = layer.weight
    kind = _STATES[ending]
    state = descriptors.in_tensor(layer.take(ending))
    is_nested = layer.has("weight.nested_absmax")
    descriptors.refuse_unknown(state, _SETTINGS + _NESTED_SETTINGS if is_nested else _SETTINGS)
    if state.get("quant_type") != kind:
        raise UnusableError(f"is {kind} with another 'quant_type'")
    match state.get("shape"):
        case [int(rows), int(columns)] if 0 < rows * columns == 2 * weight.size and rows > 0:
            if columns % 2:
                raise UnusableError(f"is {kind} with an odd number of columns")
        case _:
            raise UnusableError(f"is {kind} of {form_of(weight)}, and its 'shape' is another")
    size = _block_size(state, "blocksize")
    count = math.ceil(rows * columns / size)
    layer.take("weight.quant_map")  # bitsandbytes too goes by the type's name
    if is_nested:
        scales = _nested_scales(layer, state, count)
    else:
        scales = layer.take_as("weight.absmax", [count], *_WIDE).read
    # Its blocks may run on from one row into the next, and ours may not.
    block = math.gcd(size, columns)

    def by_rows() -> Tensor:
        return scales().float().repeat_interleave(size // block)[: rows * columns // block]

    values = derived([rows, columns // 2], torch.uint8, lambda: weight.read().view(torch.uint8))
    blocks = derived([rows, columns // block], torch.float32, by_rows)
    return Packed(kind, replace(values, file=weight.file), block_scales=blocks)


def _block_size(state: Settings, name: str) -> int:
    if type(size := state.get(name)) is not int or size not in _BLOCK_SIZES:
        raise UnusableError(f"has no {quoted(name)} that bitsandbytes writes")
    return size


def _nested_scales(layer: LayerTensors, state: Settings, count: int) -> Callable[[], Tensor]:
    """With double quantisation, the scales are bytes that have scales of their own."""
    size = _block_size(state, "nested_blocksize")
    offset = state.get("nested_offset")
    if not isinstance(offset, float) or not math.isfinite(offset):
        raise UnusableError("has no number for 'nested_offset'")
    codes = layer.take_as("weight.absmax", [count], torch.uint8)
    levels = layer.take_as("weight.nested_quant_map", [256], *_WIDE)
    scales = layer.take_as("weight.nested_absmax", [math.ceil(count / size)], *_WIDE)

    def read() -> Tensor:
        each = scales.read().float().repeat_interleave(size)[:count]
        return levels.read().float()[codes.read().long()] * each + offset

    return read
