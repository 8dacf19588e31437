"""Every way in which a weight is held packed, and how each is widened."""

from collections.abc import Callable, Mapping
from functools import partial
from types import MappingProxyType
from typing import NamedTuple

import torch
from torch import Tensor

from warmkiln_service.models.quantized import gguf_types
from warmkiln_service.models.quantized.bits import fields, halves, looked_up

LEVELS = 16  # of four bits
_E2M1 = 0, 0.5, 1, 1.5, 2, 3, 4, 6
_NVFP4 = *_E2M1, *(-each for each in _E2M1)
_FP4_SIZES = 0, 1 / 192, 2 / 3, 1, 1 / 3, 1 / 2, 1 / 6, 1 / 4
_FP4 = *_FP4_SIZES, *(-each for each in _FP4_SIZES)
_NF4 = (
    *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453),
    *(-0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0),
    *(0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224),
    *(0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0),
)


class Format(NamedTuple):
    dtype: torch.dtype  # of the packed values
    widen: Callable[..., Tensor]  # to fp32, from them and any block scales and levels
    values: int = 1  # this many of the weight's values
    size: int = 1  # are in this many packed ones
    block_scales: torch.dtype | None = None  # if blocks of a row have scales of their own
    has_levels: bool = False  # whether it has a table of what its codes stand for

    def columns(self, packed_columns: int) -> int:
        return packed_columns // self.size * self.values

    def packed_columns(self, columns: int) -> int:
        return columns // self.values * self.size


def type_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def widened(kind: str, values: Tensor, scales: Tensor | None, *others: Tensor | None) -> Tensor:
    """In fp32, and still turned if it has ConvRot. `others` are its block scales and levels."""
    wide = FORMATS[kind].widen(values, *(each for each in others if each is not None))
    return wide if scales is None else wide * scales


def _by_blocks(wide: Tensor, scales: Tensor) -> Tensor:
    blocks: Tensor = wide.unflatten(-1, (scales.shape[-1], -1))
    return (blocks * scales.float()[..., None]).flatten(-2)


def _four_bits(levels: tuple[float, ...], values: Tensor, scales: Tensor) -> Tensor:
    return _by_blocks(looked_up(levels, halves(values.int())), scales)


def _mxfp8(values: Tensor, exponents: Tensor) -> Tensor:
    return _by_blocks(values.float(), (exponents.int() << 23).view(torch.float32))


def _int4(values: Tensor) -> Tensor:
    return ((fields(values.int(), 4) ^ 8) - 8).float()


def _on_the_int8_grid(levels: Tensor, scales: Tensor) -> Tensor:
    """These formats are multiplied as int8, so the rounding is part of what they mean."""
    return _by_blocks(levels, scales).round().clamp(-127, 127)


def _w4a8(values: Tensor, scales: Tensor, levels: Tensor) -> Tensor:
    codes = fields(values.int(), 4)
    looked = levels[0].index_select(0, codes.flatten()).reshape(codes.shape)
    return _on_the_int8_grid(looked, scales)


def _w6a8(values: Tensor, scales: Tensor) -> Tensor:
    """A row has the low four bits of all its codes, and then their high two."""
    low, high = values.int().split(values.shape[-1] // 3 * 2, -1)
    return _on_the_int8_grid((fields(low, 4) | fields(high, 2) << 4).float() - 32, scales)


_E4M3 = torch.float8_e4m3fn
_PLAIN = torch.float32, torch.float16, torch.bfloat16, _E4M3, torch.float8_e5m2, torch.int8
FORMATS: Mapping[str, Format] = MappingProxyType(
    {
        **{type_name(each): Format(each, lambda values: values.float()) for each in _PLAIN},
        **{
            name: Format(torch.uint8, partial(gguf_types.widened, name), each.values, each.size)
            for name, each in gguf_types.GGUF_TYPES.items()
        },
        "nvfp4": Format(torch.uint8, partial(_four_bits, _NVFP4), 2, 1, _E4M3),
        "nf4": Format(torch.uint8, partial(_four_bits, _NF4), 2, 1, torch.float32),
        "fp4": Format(torch.uint8, partial(_four_bits, _FP4), 2, 1, torch.float32),
        "mxfp8": Format(_E4M3, _mxfp8, 1, 1, torch.uint8),
        "int4": Format(torch.int8, _int4, 2, 1),
        "w4a8": Format(torch.int8, _w4a8, 2, 1, _E4M3, has_levels=True),
        "w6a8": Format(torch.int8, _w6a8, 4, 3, _E4M3),
    }
)
