"""The JSON in which a file says how its layers are quantised."""

import json
import re
from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import torch

from warmkiln.errors import quoted
from warmkiln_service.models.mapped import Stored
from warmkiln_service.models.quantized.refusals import UnusableError

HEADER_KEY = "_quantization_metadata"
MAX_BYTES, MAX_HEADER_BYTES = 4096, 4 << 20
Settings = Mapping[str, Any]

_DENOISER = "model.diffusion_model."
_PART = re.compile(r"^((model\.)?diffusion_model\.|text_encoders\.[^.]+\.transformer\.)")
_TYPES: Mapping[str, type] = {
    "format": str,
    "convrot": bool,
    "convrot_groupsize": int,
    "group_size": int,
    "full_precision_matrix_mult": bool,
    "orig_shape": list,
}
# They repeat what the tensors show, or choose among kernels that multiply narrow.
_INERT = "per_row", "orig_dtype", "linear_dtype"


class Descriptor(NamedTuple):
    """ComfyUI's, for one layer. None is a setting that it does not state."""

    format: str | None = None
    convrot: bool | None = None
    convrot_groupsize: int | None = None
    group_size: int | None = None
    full_precision_matrix_mult: bool = False
    orig_shape: list[int] | None = None


def in_tensor(stored: Stored) -> Settings:
    if stored.dtype != torch.uint8 or stored.size > MAX_BYTES:
        raise UnusableError(f"has a descriptor that is not JSON of at most {MAX_BYTES} bytes")
    return _object(stored.read().numpy().tobytes().rstrip(b"\0"))  # some writers pad it


def in_header(text: object) -> dict[str, Settings]:
    """By the layer's name."""
    if not isinstance(text, str) or len(text) > MAX_HEADER_BYTES:
        raise UnusableError(f"is not JSON of at most {MAX_HEADER_BYTES} bytes")
    whole = _object(text)
    refuse_unknown(whole, ("format_version", "layers"))
    if (version := str(whole.get("format_version", "1.0"))) not in ("1", "1.0"):
        raise UnusableError(f"is of version {quoted(version)}, where warmkiln reads 1.0")
    layers = whole.get("layers")
    if not isinstance(layers, dict) or not all(isinstance(v, str | dict) for v in layers.values()):
        raise UnusableError("does not list its layers' settings")
    return {name: {"format": v} if isinstance(v, str) else v for name, v in layers.items()}


def parsed(*stated: Settings) -> Descriptor:
    """All that a file says of one layer, in one place or in several, must agree."""
    merged: dict[str, Any] = {}
    for each in stated:
        if not isinstance(nested := each.get("params", {}), dict):
            raise UnusableError("has 'params' that are not settings")
        own = [pair for pair in each.items() if pair[0] != "params"]
        for name, value in (*own, *nested.items()):
            if merged.setdefault(name, value) != value:
                raise UnusableError(f"has two values for {quoted(name)}")
    refuse_unknown(merged, (*_TYPES, *_INERT))
    known = {name: merged[name] for name in _TYPES if name in merged}
    for name, value in known.items():
        if type(value) is not _TYPES[name]:
            raise UnusableError(f"has a {quoted(name)} that is not of type {_TYPES[name].__name__}")
    return Descriptor(**known)


def layers_meant(names: Collection[str], layers: Collection[str]) -> dict[str, str]:
    """The file's layer for each of a header's names that has one.

    Either may lack the start that says which part of a checkpoint it is in.
    """
    by_bare_name = defaultdict(list)
    for layer in layers:
        by_bare_name[_PART.sub("", layer)].append(layer)
    meant = {}
    for name in names:
        bare = _PART.sub("", name)
        alike = by_bare_name.get(bare, [])
        found = [each for each in (name, bare, _DENOISER + name) if each in alike]
        if not found and name == bare and len(alike) > 1:
            raise UnusableError(f"names {quoted(name, 120)}, a layer of more than one part")
        if found := found or (alike if name == bare else []):
            meant[name] = found[0]
    return meant


def _object(text: str | bytes) -> Settings:
    try:
        found = json.loads(text)
    except (ValueError, RecursionError):
        found = None
    if not isinstance(found, dict):
        raise UnusableError("has a descriptor that is not a JSON object")
    return found


def refuse_unknown(settings: Settings, known: Collection[str]) -> None:
    for name in settings:
        if name not in known:
            raise UnusableError(f"has the setting {quoted(name)}, unknown to warmkiln")
