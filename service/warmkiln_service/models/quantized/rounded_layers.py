"""Which layers are rounded when fp8 or int8 is asked for, and their weights once they are."""

import functools
import re

import torch
from torch import Tensor, nn

from warmkiln_service.models.mapped import Packed, Stored
from warmkiln_service.models.quantized.formats import type_name
from warmkiln_service.models.quantized.fp8 import FP8, in_fp8, row_scales
from warmkiln_service.models.quantized.int8 import can_multiply, group_for, rounded_weight

_IN_A_BLOCK = re.compile(r"\.\d+\.")
# Embedders and modulation read one row for each image: they cost little, and their errors spread.
# A language model's vision tower runs on no engine.
_STAYS_WIDE = re.compile(r"emb|norm|mod\b|modulation|adaln|visual|vision_tower", re.IGNORECASE)


def stays_wide(path: str) -> bool:
    return bool(_STAYS_WIDE.search(path))


def is_rounded(path: str, layer: nn.Module) -> bool:
    """fp8's kernels take the same sizes as int8's."""
    if type(layer) is not nn.Linear or not can_multiply(*layer.weight.shape):
        return False
    return bool(_IN_A_BLOCK.search(path)) and not stays_wide(path)


def rounded_to_fp8(source: Stored) -> Packed:
    """When it is read, so that the wide weight is never kept."""
    scales = functools.cache(lambda: row_scales(source.read()))
    values = Stored(source.shape, FP8, lambda: in_fp8(source.read(), scales()))
    return Packed(type_name(FP8), values, Stored(_column(source), torch.float32, scales))


def rounded_to_int8(source: Stored) -> Packed:
    """The same. The scales are kept, as they take as long to find as the codes."""
    kept: list[Tensor] = []

    def codes() -> Tensor:
        made, scales = rounded_weight(source.read())
        kept[:] = [scales]
        return made

    def scales() -> Tensor:
        if not kept:
            codes()
        return kept[0]

    values = Stored(source.shape, torch.int8, codes)
    column = Stored(_column(source), torch.float32, scales)
    return Packed(type_name(torch.int8), values, column, group=group_for(source.shape[1]))


def _column(source: Stored) -> torch.Size:
    return torch.Size([source.shape[0], 1])
