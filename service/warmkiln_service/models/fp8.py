"""Rounding to fp8 with a scale for each row, and which layers are multiplied so."""

import re

import torch
from torch import Tensor, nn

FP8 = torch.float8_e4m3fn
_LARGEST = torch.finfo(FP8).max
_SIDE_MULTIPLE = 16  # as the GPU's kernels need
_IN_A_BLOCK = re.compile(r"\.\d+\.")
# Embedders and modulation read one row for each image: they cost little, and their errors spread.
_STAYS_WIDE = re.compile(r"emb|norm|mod\b|modulation|adaln", re.IGNORECASE)


def suits_fp8(path: str, layer: nn.Module) -> bool:
    if type(layer) is not nn.Linear or any(side % _SIDE_MULTIPLE for side in layer.weight.shape):
        return False
    return bool(_IN_A_BLOCK.search(path)) and not _STAYS_WIDE.search(path)


def row_scales(rows: Tensor) -> Tensor:
    return rows.abs().amax(-1, keepdim=True).float().clamp(min=1e-12) / _LARGEST


def in_fp8(rows: Tensor, scales: Tensor) -> Tensor:
    return (rows / scales).clamp(-_LARGEST, _LARGEST).to(FP8)
