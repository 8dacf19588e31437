"""GGUF's quantisation types, widened by operators that export and that a compiler fuses.

diffusers' functions for this make tensors of constants, which a plan cannot hold.
"""

from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import NamedTuple

import torch
from torch import Tensor

from warmkiln_service.models.quantized.bits import looked_up

_IQ4_LEVELS = -127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113


class GgufType(NamedTuple):
    values: int  # in a block
    size: int  # of a block, in bytes
    widen: Callable[[Tensor], Tensor]  # from one row of int32 bytes for each block


def widened(name: str, packed: Tensor) -> Tensor:
    """In fp32. The last side of `packed` is whole blocks."""
    kind = GGUF_TYPES[name]
    values = kind.widen(packed.reshape(-1, kind.size).int())
    return values.reshape(*packed.shape[:-1], -1)


def _half(blocks: Tensor, at: int) -> Tensor:
    return (blocks[:, at] | blocks[:, at + 1] << 8).short().view(torch.float16).float()[:, None]


def _signed(unsigned: Tensor) -> Tensor:
    return (unsigned ^ 128) - 128


def _fields(packed: Tensor, bits: int, run: int) -> Tensor:
    """The lowest fields of each `run` of bytes come first, and then their next ones."""
    shifts = torch.arange(0, 8, bits, dtype=torch.int32, device=packed.device)[:, None]
    return (packed.reshape(len(packed), -1, 1, run) >> shifts & (1 << bits) - 1).flatten(1)


def _five_bits(high: Tensor, low: Tensor) -> Tensor:
    return _fields(low, 4, 16) | _fields(high, 1, 1) << 4


def _in_eight_groups(blocks: Tensor, values: Tensor) -> Tensor:
    """Each has a scale and a minimum of six bits. The last four have theirs in two pieces."""
    scales, minimums, rest = blocks[:, 4:16].chunk(3, 1)
    scale = torch.cat([scales & 63, rest & 15 | scales >> 6 << 4], 1) * _half(blocks, 0)
    least = torch.cat([minimums & 63, rest >> 4 | minimums >> 6 << 4], 1) * _half(blocks, 2)
    return values.reshape(-1, 8, 32) * scale[..., None] - least[..., None]


def _q2_k(blocks: Tensor) -> Tensor:
    scale = (blocks[:, :16] & 15) * _half(blocks, 80)
    least = (blocks[:, :16] >> 4) * _half(blocks, 82)
    values = _fields(blocks[:, 16:80], 2, 32)
    return values.reshape(-1, 16, 16) * scale[..., None] - least[..., None]


def _q3_k(blocks: Tensor) -> Tensor:
    values = _fields(blocks[:, 32:96], 2, 32) | _fields(blocks[:, :32], 1, 32) << 2
    scales = _fields(blocks[:, 96:104], 4, 8) | _fields(blocks[:, 104:108], 2, 4) << 4
    return (values - 4).reshape(-1, 16, 16) * ((scales - 32) * _half(blocks, 108))[..., None]


def _iq4(packed: Tensor) -> Tensor:
    return looked_up(_IQ4_LEVELS, _fields(packed, 4, 16))


def _iq4_xs(blocks: Tensor) -> Tensor:
    scales = _fields(blocks[:, 4:8], 4, 1) | _fields(blocks[:, 2:4], 2, 1) << 4
    return _iq4(blocks[:, 8:]).reshape(-1, 8, 32) * ((scales - 32) * _half(blocks, 0))[..., None]


def _q5_k(blocks: Tensor) -> Tensor:
    values = _fields(blocks[:, 48:], 4, 32) | _fields(blocks[:, 16:48], 1, 32) << 4
    return _in_eight_groups(blocks, values)


def _q6_k(blocks: Tensor) -> Tensor:
    values = _fields(blocks[:, :128], 4, 64) | _fields(blocks[:, 128:192], 2, 32) << 4
    scales = _signed(blocks[:, 192:208]) * _half(blocks, 208)
    return (values - 32).reshape(-1, 16, 16) * scales[..., None]


GGUF_TYPES: Mapping[str, GgufType] = MappingProxyType(
    {
        "Q8_0": GgufType(32, 34, lambda b: _half(b, 0) * _signed(b[:, 2:])),
        "Q4_0": GgufType(32, 18, lambda b: _half(b, 0) * (_fields(b[:, 2:], 4, 16) - 8)),
        "Q4_1": GgufType(32, 20, lambda b: _half(b, 0) * _fields(b[:, 4:], 4, 16) + _half(b, 2)),
        "Q5_0": GgufType(32, 22, lambda b: _half(b, 0) * (_five_bits(b[:, 2:6], b[:, 6:]) - 16)),
        "Q5_1": GgufType(
            32, 24, lambda b: _half(b, 0) * _five_bits(b[:, 4:8], b[:, 8:]) + _half(b, 2)
        ),
        "Q2_K": GgufType(256, 84, _q2_k),
        "Q3_K": GgufType(256, 110, _q3_k),
        "Q4_K": GgufType(256, 144, lambda b: _in_eight_groups(b, _fields(b[:, 16:], 4, 32))),
        "Q5_K": GgufType(256, 176, _q5_k),
        "Q6_K": GgufType(256, 210, _q6_k),
        "IQ4_NL": GgufType(32, 18, lambda b: _half(b, 0) * _iq4(b[:, 2:])),
        "IQ4_XS": GgufType(256, 136, _iq4_xs),
    }
)
