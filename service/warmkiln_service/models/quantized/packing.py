"""Gives a module packed layers: those that its file has packed, and those to be rounded."""

from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import nn

from warmkiln_service.config.recipe import Precision, Quantization
from warmkiln_service.models.mapped import Packed, Stored
from warmkiln_service.models.precision import named_tensors
from warmkiln_service.models.quantized.formats import LEVELS, type_name
from warmkiln_service.models.quantized.fp8 import FP8
from warmkiln_service.models.quantized.gguf_types import GGUF_TYPES
from warmkiln_service.models.quantized.int8 import can_multiply
from warmkiln_service.models.quantized.layer_tensors import derived
from warmkiln_service.models.quantized.packed_layers import (
    BLOCK_SCALES,
    FP8_SCALES,
    INT8_SCALES,
    LEVEL_TABLE,
    PACKED_CLASSES,
    SCALES,
    VALUES,
    Packing,
    with_packed_layers,
)
from warmkiln_service.models.quantized.packed_tensors import is_packed
from warmkiln_service.models.quantized.rounded_layers import (
    is_rounded,
    rounded_to_fp8,
    rounded_to_int8,
)
from warmkiln_service.models.weights import Weights


def packed_in_file(weights: Weights, precision: Precision) -> set[str]:
    """If there are any, also those that it has in half precision and that would be widened."""
    sources = weights.sources.items()
    names = {name for name, each in sources if is_packed(each)}
    return names and names | {n for n, each in sources if each.size < weights.size_of(n, precision)}


def in_bf16(weights: Weights) -> set[str]:
    return {name for name, each in weights.sources.items() if each.dtype == torch.bfloat16}


def packed(weights: Weights, kept: Collection[str], method: Quantization | None = None) -> Weights:
    """The tensors named in `kept` stay as their sources have them. Nothing is read.

    `method` is fp8 or int8_dynamic, if layers are to be rounded for that.
    """
    module = weights.meta_module
    packings = {}
    sources = dict(weights.sources)
    names = {id(each): name for name, each in named_tensors(module).items()}
    unrounded: dict[str, Stored] = {}
    layers: Mapping[str, Any] = dict(module.named_modules())
    unsuited = {
        id(each)
        for layer in layers.values()
        for each in layer.parameters(recurse=False)
        if type(layer) not in PACKED_CLASSES
    }
    for path, layer in ((p, each) for p, each in layers.items() if type(each) in PACKED_CLASSES):
        source = weights.sources[name := names[id(layer.weight)]]
        scales = SCALES
        held = source.packed or Packed(type_name(source.dtype), source)
        is_asked = method and is_rounded(path, layer) and not held.full_precision
        if is_asked and method == "fp8":
            unrounded |= {} if held.kind == type_name(FP8) else {path: source}
            held = _for_fp8(source, held)
            scales = FP8_SCALES
        elif is_asked and not _is_rotated_int8(held, layer):
            unrounded[path] = source
            held = rounded_to_int8(source)
        elif name not in kept or id(layer.weight) in unsuited or not _has_rows(held, source):
            continue
        scales = INT8_SCALES if _is_rotated_int8(held, layer) else scales
        packings[path] = _packing_of(held, scales)
        sources[f"{path}.weight"] = Stored.of(torch.empty(source.shape[0], 0))
        own = {
            VALUES: held.values,
            scales: held.scales,
            BLOCK_SCALES: held.block_scales,
            LEVEL_TABLE: _first_row(held.levels) if held.levels else None,
        }
        sources |= {f"{path}.{ending}": each for ending, each in own.items() if each}
    if not packings:
        return weights
    module = with_packed_layers(module, packings)
    return Weights(
        module, {n: sources[n] for n in named_tensors(module)}, weights.device, unrounded
    )


def _packing_of(held: Packed, scales: str) -> Packing:
    blocks = held.block_scales.shape[1] if held.block_scales else 0
    return Packing(
        held.kind, scales if held.scales else "", blocks, held.group, held.full_precision
    )


def _first_row(levels: Stored) -> Stored:
    """A file's table is repeated for each row only so that conversion can cut it with the rest."""
    return derived([1, LEVELS], levels.dtype, lambda: levels.read()[0].clone())


def _has_rows(held: Packed, source: Stored) -> bool:
    return held.kind not in GGUF_TYPES or len(source.shape) == 2


def _for_fp8(source: Stored, held: Packed) -> Packed:
    if held.kind == type_name(FP8):
        return held._replace(scales=held.scales or Stored.of(torch.ones(source.shape[0], 1)))
    return rounded_to_fp8(source)


def _is_rotated_int8(held: Packed, layer: nn.Module) -> bool:
    """And neither its file nor its size says that it must be widened."""
    if held.kind != type_name(torch.int8) or not (held.group and held.scales):
        return False
    return (
        type(layer) is nn.Linear and not held.full_precision and can_multiply(*layer.weight.shape)
    )
