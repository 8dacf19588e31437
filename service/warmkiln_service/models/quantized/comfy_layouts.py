"""How ComfyUI's files lay out a quantised layer, by the format that its descriptor names."""

from collections.abc import Callable, Mapping
from functools import partial
from types import MappingProxyType
from typing import NamedTuple

import torch
from torch import Tensor

from warmkiln.errors import quoted
from warmkiln_service.models.mapped import Packed, Stored
from warmkiln_service.models.quantized.descriptors import Descriptor
from warmkiln_service.models.quantized.formats import FORMATS, LEVELS, type_name
from warmkiln_service.models.quantized.layer_tensors import LayerTensors, derived, form_of
from warmkiln_service.models.quantized.refusals import UnusableError

SCALES = "weight_scale", "scale_weight"
FP8_TYPES = torch.float8_e4m3fn, torch.float8_e5m2
# They are for kernels that round the tokens, where an engine finds those scales as they come.
_INPUT_SCALES = "input_scale", "scale_input"
_TILE_ROWS, _TILE_COLUMNS = 128, 4
_CONVROT_GROUP, _SCALE_GROUP = 256, 16  # what ComfyUI reads where a descriptor states none
_WIDE = torch.float32, torch.float16, torch.bfloat16


class ComfyLayout(NamedTuple):
    read: Callable[[LayerTensors, Descriptor], Packed]
    dtypes: tuple[torch.dtype, ...]  # that its weight may have
    is_matrix: bool = True
    convrot: bool | None = False  # None if the descriptor says


def packed_of(layer: LayerTensors, descriptor: Descriptor | None) -> Packed:
    stated = descriptor or Descriptor()
    name = stated.format or _unstated_format(layer, descriptor)
    if not (layout := _LAYOUTS.get(name)):
        raise UnusableError(f"is in the format {quoted(name)}, unknown to warmkiln")
    weight = layer.weight
    if weight.dtype not in layout.dtypes or (layout.is_matrix and len(weight.shape) != 2):
        raise UnusableError(f"is {form_of(weight)}, though its descriptor says {quoted(name)}")
    packed = layout.read(layer, stated)
    shape = [*weight.shape[:-1], FORMATS[packed.kind].columns(weight.shape[-1])]
    if stated.orig_shape not in (None, shape):
        raise UnusableError(f"is {name} that was padded to {shape}")
    block = shape[-1] // packed.block_scales.shape[1] if packed.block_scales else None
    if stated.group_size not in (None, block):
        raise UnusableError(f"is {name} with a 'group_size' of {stated.group_size}")
    for each in filter(layer.has, _INPUT_SCALES):
        layer.take(each)
    return packed._replace(
        group=_convrot_group(name, layout, stated), full_precision=stated.full_precision_matrix_mult
    )


def _unstated_format(layer: LayerTensors, descriptor: Descriptor | None) -> str:
    """Only where the tensors can mean one thing."""
    weight = layer.weight
    if layer.has("scale"):
        raise UnusableError("is quantised with SDNQ, a format that warmkiln cannot read")
    if weight.dtype in FP8_TYPES:
        return type_name(weight.dtype)
    if layer.has("weight_scale_2"):
        raise UnusableError(
            "is NVFP4 with no descriptor, and ModelOpt and ComfyUI order its bytes differently"
        )
    if weight.dtype != torch.int8:
        raise UnusableError(f"is {form_of(weight)}, quantised in a way that no descriptor names")
    scale = layer.left.get(layer.start + SCALES[0])
    if scale and scale.shape.numel() > 1 and not descriptor:  # ConvRot's writers scale by rows
        raise UnusableError("is int8 with no descriptor to say whether it has ConvRot")
    return "int8_tensorwise"


def _convrot_group(name: str, layout: ComfyLayout, stated: Descriptor) -> int:
    """0 if it has no ConvRot."""
    size = stated.convrot_groupsize
    if layout.convrot is not None and stated.convrot not in (None, layout.convrot):
        raise UnusableError(f"is {name} {'with' if stated.convrot else 'without'} ConvRot")
    if layout.convrot or stated.convrot:
        if size == 0:
            raise UnusableError(f"is {name} with ConvRot, and a 'convrot_groupsize' of 0")
        return size or _CONVROT_GROUP
    if size and stated.convrot is None:
        raise UnusableError(f"is {name} with a 'convrot_groupsize', and no 'convrot'")
    return 0


def _fp8(layer: LayerTensors, stated: Descriptor) -> Packed:
    ending = next(filter(layer.has, SCALES), None)
    scales = layer.row_scales(ending) if ending else None
    return Packed(type_name(layer.weight.dtype), layer.weight, scales)


def _int8(layer: LayerTensors, stated: Descriptor) -> Packed:
    return Packed("int8", layer.weight, layer.row_scales("weight_scale"))


def _int4(layer: LayerTensors, stated: Descriptor) -> Packed:
    return Packed("int4", layer.weight, layer.row_scales("weight_scale"))


def _nvfp4(layer: LayerTensors, stated: Descriptor) -> Packed:
    blocks = _untiled(layer, 8, torch.float8_e4m3fn, torch.uint8)
    return Packed("nvfp4", layer.weight, layer.row_scales("weight_scale_2"), blocks)


def _mxfp8(layer: LayerTensors, stated: Descriptor) -> Packed:
    blocks = _untiled(layer, 32, torch.uint8, torch.float8_e8m0fnu)
    return Packed("mxfp8", layer.weight, block_scales=blocks)


def _grouped(bits: int, layer: LayerTensors, stated: Descriptor) -> Packed:
    (rows, size) = layer.weight.shape
    relative = layer.left.get(layer.start + "weight_s_rel")
    if layer.has("weight_correction"):
        raise UnusableError(f"is {stated.format} with a 'weight_correction'")
    count = max(1, relative.shape[1:].numel()) if relative else 1
    blocks = layer.take_as("weight_s_rel", [rows, count], torch.float8_e4m3fn, torch.uint8)
    blocks = derived(blocks.shape, torch.float8_e4m3fn, _viewed(blocks, torch.float8_e4m3fn))
    scales = layer.row_scales("weight_s_channel")
    columns = count * (stated.group_size or _SCALE_GROUP)
    if 8 * size != bits * columns:
        raise UnusableError(f"is {stated.format} whose codes do not have {bits} bits")
    if bits == 6:
        return Packed("w6a8", layer.weight, scales, blocks)
    own = Stored.of(torch.arange(LEVELS) - LEVELS / 2)
    if layer.has("weight_codebook"):
        own = layer.take_as("weight_codebook", [LEVELS], *_WIDE)
    levels = derived([rows, LEVELS], torch.float32, lambda: own.read().float().expand(rows, -1))
    return Packed("w4a8", layer.weight, scales, blocks, levels)


def _viewed(stored: Stored, dtype: torch.dtype) -> Callable[[], Tensor]:
    return lambda: stored.read().view(dtype)


def _untiled(layer: LayerTensors, block_bytes: int, *dtypes: torch.dtype) -> Stored:
    """Block scales by rows, in the first of `dtypes`. The file has them in cuBLAS's tiles."""
    rows, size = layer.weight.shape
    if size % block_bytes:
        raise UnusableError(f"is {form_of(layer.weight)}, and its rows are not whole blocks")
    columns = size // block_bytes
    padded = rows + -rows % _TILE_ROWS, columns + -columns % _TILE_COLUMNS
    tiled = _viewed(layer.take_as("weight_scale", padded, *dtypes), dtypes[0])

    def by_rows() -> Tensor:
        # Within a tile, rows that are 32 apart lie together.
        tiles = tiled().reshape(-1, padded[1] // _TILE_COLUMNS, 32, 4, _TILE_COLUMNS)
        return tiles.permute(0, 3, 2, 1, 4).reshape(padded)[:rows, :columns]

    return derived([rows, columns], dtypes[0], by_rows)


_FP8 = ComfyLayout(_fp8, FP8_TYPES, is_matrix=False)
_LAYOUTS: Mapping[str, ComfyLayout] = MappingProxyType(
    {
        "float8_e4m3fn": _FP8,
        "float8_e4m3fn_rowwise": _FP8,
        "float8_e5m2": _FP8,
        "int8_tensorwise": ComfyLayout(_int8, (torch.int8,), is_matrix=False, convrot=None),
        "nvfp4": ComfyLayout(_nvfp4, (torch.uint8,)),
        "mxfp8": ComfyLayout(_mxfp8, (torch.float8_e4m3fn,)),
        "convrot_w4a4": ComfyLayout(_int4, (torch.int8,), convrot=True),
        "asym_w4a8_int8": ComfyLayout(partial(_grouped, 4), (torch.int8,), convrot=True),
        "w6a8_int8": ComfyLayout(partial(_grouped, 6), (torch.int8,), convrot=True),
    }
)
