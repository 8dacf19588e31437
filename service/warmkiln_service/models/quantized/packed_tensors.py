"""Joins a file's packed weights with their scales, and takes them apart to be saved by rows."""

import re
from collections.abc import Iterator, Mapping
from functools import partial

import torch
from torch import Tensor

from warmkiln_service.models.mapped import Packed, Stored
from warmkiln_service.models.quantized import published
from warmkiln_service.models.quantized.comfy_layouts import FP8_TYPES, SCALES
from warmkiln_service.models.quantized.convrot import GROUP_SIZES, turned
from warmkiln_service.models.quantized.formats import FORMATS, LEVELS, type_name, widened
from warmkiln_service.models.quantized.layer_tensors import form_of
from warmkiln_service.models.quantized.refusals import UnusableError, refuse_foreign, refusing

# A saved weight has its settings in its name, as in `to_q.weight.int8-convrot256`.
_SAVED = re.compile(
    rf"(?P<name>.+)\.(?P<kind>{'|'.join(FORMATS)})"
    r"(-convrot(?P<group>\d{1,4}))?(?P<full_precision>-full_precision)?"
)
_BESIDE = "scales", "block_scales", "levels"


def is_packed(stored: Stored) -> bool:
    return bool(stored.packed) or stored.dtype in FP8_TYPES


def in_gguf_type(kind: str, values: Stored) -> Stored:
    return _reading_wide(Packed(kind, values))


def joined(
    found: Mapping[str, Stored], label: object, metadata: Mapping[str, str] | None = None
) -> dict[str, Stored]:
    """One for each of a model's tensors, which reads as its true values. It reads only descriptors.

    `found` are a published file's, or what `pieces` gave. What cannot be used is refused.
    """
    refuse_foreign(label, found)
    tensors = dict(found)
    saved = _take_saved(tensors)
    for name, packed in (saved | published.take_packed(tensors, label, metadata or {})).items():
        with refusing(label, name):
            _check(packed)
        tensors[name] = _reading_wide(packed)
    return tensors


def pieces(name: str, stored: Stored) -> Iterator[tuple[str, Stored]]:
    """What to save, so that `joined` gives it back. All have its rows."""
    packed = stored.packed
    if not packed or packed.values.shape[0] != stored.shape[0]:  # a vector in blocks has no rows
        yield name, stored
    elif _is_scaled_fp8(packed) and packed.scales and name.endswith("weight"):
        yield name, packed.values
        yield name.removesuffix("weight") + SCALES[0], packed.scales
    else:
        own = f"{name}.{packed.kind}" + (f"-convrot{packed.group}" if packed.group else "")
        own += "-full_precision" * packed.full_precision
        yield own, packed.values
        yield from ((f"{own}.{n}", each) for n in _BESIDE if (each := getattr(packed, n)))


def _is_scaled_fp8(packed: Packed) -> bool:
    """Its usual names say all that there is to say."""
    return packed.kind in map(type_name, FP8_TYPES) and not packed.full_precision


def _take_saved(left: dict[str, Stored]) -> dict[str, Packed]:
    found = {}
    for saved in filter(None, map(_SAVED.fullmatch, list(left))):
        scales, blocks, levels = (left.pop(f"{saved[0]}.{each}", None) for each in _BESIDE)
        values = left.pop(saved[0])
        found[saved["name"]] = Packed(
            saved["kind"],
            values,
            scales,
            blocks,
            levels,
            int(saved["group"] or 0),
            bool(saved["full_precision"]),
        )
    return found


def _check(packed: Packed) -> None:
    kind = packed.kind
    values = packed.values
    form = FORMATS[packed.kind]
    if values.dtype != form.dtype or not values.size or not values.shape:
        raise UnusableError(f"is {form_of(values)}, and not {kind}")
    rows, columns = values.shape[0], form.columns(values.shape[-1])
    count = packed.block_scales.shape[1:].numel() if packed.block_scales else 1
    wanted = (
        packed.scales and (torch.float32, (rows, *[1] * (len(values.shape) - 1))),
        form.block_scales and (form.block_scales, (rows, count)),
        (torch.float32, (rows, LEVELS)) if form.has_levels else None,
    )
    held = tuple(each and (each.dtype, each.shape) for each in packed.beside)
    if held != wanted or values.shape[-1] % form.size or not count or columns % count:
        raise UnusableError(f"is {kind} of {form_of(values)}, and its blocks or scales do not fit")
    if packed.group and packed.group not in GROUP_SIZES:
        raise UnusableError(
            f"has ConvRot in groups of {packed.group}, not a power of 4 up to {GROUP_SIZES[-1]}"
        )
    if packed.group and (len(values.shape) != 2 or columns % packed.group):
        raise UnusableError(
            f"is {form_of(values)}, and ConvRot's groups of {packed.group} do not fill its rows"
        )


def _reading_wide(packed: Packed) -> Stored:
    *rows, size = packed.values.shape
    shape = torch.Size([*rows, FORMATS[packed.kind].columns(size)])
    return Stored(shape, torch.float32, partial(_read_wide, packed), packed.values.file, packed)


def _read_wide(packed: Packed) -> Tensor:
    beside = (each.read() if each else None for each in packed.beside)
    return turned(widened(packed.kind, packed.values.read(), *beside), packed.group)
