"""Rounding to fp8 with a scale for each row."""

import torch
from torch import Tensor

FP8 = torch.float8_e4m3fn
_LARGEST = torch.finfo(FP8).max


def row_scales(rows: Tensor) -> Tensor:
    return rows.abs().amax(-1, keepdim=True).float().clamp(min=1e-12) / _LARGEST


def in_fp8(rows: Tensor, scales: Tensor) -> Tensor:
    return (rows / scales).clamp(-_LARGEST, _LARGEST).to(FP8)
