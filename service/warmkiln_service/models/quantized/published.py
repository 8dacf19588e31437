"""Finds the quantised layers of a file, as the tools that publish them write them."""

from collections.abc import Mapping

import torch

from warmkiln.errors import quoted
from warmkiln_service.models.mapped import Packed, Stored
from warmkiln_service.models.quantized import bnb_layout, comfy_layouts, descriptors
from warmkiln_service.models.quantized.comfy_layouts import FP8_TYPES, SCALES
from warmkiln_service.models.quantized.descriptors import HEADER_KEY, Descriptor, Settings
from warmkiln_service.models.quantized.layer_tensors import LayerTensors
from warmkiln_service.models.quantized.refusals import UnusableError, refusing

_DESCRIPTOR, _MARKER = "comfy_quant", "scaled_fp8"
_FULL_PRECISION_MARKER = 2  # the marker's length says so
_NARROW = *FP8_TYPES, torch.int8, torch.uint8
_OF_A_FORMAT = _DESCRIPTOR, *SCALES, "weight_scale_2", "weight_s_rel", "weight_codebook"


def take_packed(
    left: dict[str, Stored], label: object, metadata: Mapping[str, str]
) -> dict[str, Packed]:
    """By the weight's name. Scales, descriptors and markers are taken out of `left`."""
    markers = {name: left.pop(name) for name in list(left) if name.rpartition(".")[2] == _MARKER}
    marked = (name for name, each in markers.items() if each.shape == (_FULL_PRECISION_MARKER,))
    in_full_precision = tuple(name.removesuffix(_MARKER) for name in marked)
    layers = {
        name: LayerTensors(name.removesuffix("weight"), each, left)
        for name, each in left.items()
        if name.endswith("weight") and not name.endswith(SCALES) and each.shape
    }
    with refusing(label, HEADER_KEY):
        listed = _listed(metadata[HEADER_KEY], layers) if HEADER_KEY in metadata else {}
    found = {}
    for name, layer in layers.items():
        with refusing(label, name):
            if packed := _packed(layer, listed.get(name, [])):
                is_marked = packed.scales and name.startswith(in_full_precision)
                found[name] = packed._replace(full_precision=True) if is_marked else packed
    for name in (each for each in left if each.endswith(_OF_A_FORMAT)):
        with refusing(label, name):
            raise UnusableError("belongs to no weight in a format that has one")
    return found


def _packed(layer: LayerTensors, listed: list[Settings]) -> Packed | None:
    if bnb_layout.has_state(layer):
        return bnb_layout.packed_of(layer)
    own = [descriptors.in_tensor(layer.take(_DESCRIPTOR))] if layer.has(_DESCRIPTOR) else []
    descriptor = descriptors.parsed(*own, *listed) if own or listed else None
    if descriptor is None and layer.weight.dtype not in _NARROW:
        return None
    packed = comfy_layouts.packed_of(layer, descriptor)
    return packed if packed.scales or packed.block_scales or packed.full_precision else None


def _listed(header: str, layers: Mapping[str, LayerTensors]) -> dict[str, list[Settings]]:
    """What the header says of each weight."""
    stated = descriptors.in_header(header)
    paths = [name.removesuffix(".weight") for name in layers]
    meant = descriptors.layers_meant(stated, paths)
    listed = dict[str, list[Settings]]()
    for name, path in meant.items():
        listed.setdefault(f"{path}.weight", []).append(stated[name])
    # A layer that was cut from the file does no harm. One that was renamed would lose its settings.
    undescribed = (e for n, e in layers.items() if n not in listed and not e.has(_DESCRIPTOR))
    if any(each.has(ending) for each in undescribed for ending in SCALES):
        for name in (each for each in stated if each not in meant):
            if not _is_plain_fp8(descriptors.parsed(stated[name])):
                raise UnusableError(f"describes {quoted(name, 120)}, a layer that the file lacks")
    return listed


def _is_plain_fp8(descriptor: Descriptor) -> bool:
    return descriptor in (Descriptor("float8_e4m3fn"), Descriptor("float8_e5m2"))
