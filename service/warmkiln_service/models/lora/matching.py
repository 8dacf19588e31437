"""A LoRA's tensors, sorted into changes to one model's layers."""

import math
import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

from diffusers.loaders import FluxLoraLoaderMixin
from torch import Tensor

from warmkiln.errors import FailedPreconditionError, quoted
from warmkiln_service.models.lora.library import LoraFile
from warmkiln_service.models.lora.names import layers_by_name, role_and_layer
from warmkiln_service.models.parts import Part

_KEY = re.compile(
    r"(?P<layer>.+?)[._](?:"
    r"(?:lora|lora_linear_layer)[._](?:(?P<down>down|A)|(?P<up>up|B)|(?P<mid>mid))(?:\.\w+)?\.weight"
    r"|(?P<alpha>alpha)|(?P<magnitude>dora_scale|lora_magnitude_vector(?:\.\w+){0,2}))"
)
_PIECES = ("down", "up", "mid", "alpha", "magnitude")
_FLUX_BLOCKS = ("double_blocks", "single_blocks")


@dataclass(frozen=True)
class Change:
    """To one weight: `factor * up @ down`, and for DoRA a new length for each row or column."""

    down: Tensor
    up: Tensor
    factor: float
    mid: Tensor | None = None  # a convolution's kernel, where it is kept apart from both
    magnitude: Tensor | None = None


@dataclass(frozen=True)
class Match:
    changes: Mapping[str, Mapping[str, Change]]  # by role, then by the name of the weight
    unmatched: tuple[str, ...]


class Layers:
    """Those of one model that LoRAs can change."""

    def __init__(self, model: str, parts: Mapping[str, Part]) -> None:
        """`parts` has "denoiser", and the text encoders."""
        self._model = model
        self._parts = parts
        self._paths = {role: layers_by_name(part.value) for role, part in parts.items()}
        self._matches: WeakKeyDictionary[LoraFile, Match] = WeakKeyDictionary()

    def match(self, name: str, file: LoraFile) -> Match:
        if file not in self._matches:
            self._matches[file] = self._match(f"the LoRA {quoted(name)}", file)
        return self._matches[file]

    def _match(self, label: str, file: LoraFile) -> Match:
        grouped, unmatched = _by_layer(label, self._in_diffusers_terms(label, file.tensors))
        changes: dict[str, dict[str, Change]] = defaultdict(dict)
        roles = set()
        for key, pieces in grouped.items():
            role, layer = role_and_layer(key)
            roles.add(role)
            if not (path := self._paths.get(role, {}).get(layer)):
                unmatched.append(key)
                continue
            factor = _factor(label, pieces, file.settings, key, path)
            change = Change(
                pieces["down"], pieces["up"], factor, pieces.get("mid"), pieces.get("magnitude")
            )
            if not _fits(change, self._parts[role].value.get_parameter(f"{path}.weight")):
                raise self._foreign(label, f"{quoted(key, 120)} has another size")
            changes[role][f"{path}.weight"] = change
        if not changes or ("denoiser" in roles and "denoiser" not in changes):
            raise self._foreign(label, f"it changes {quoted(unmatched[-1], 120)}")
        return Match(changes, tuple(unmatched))

    def _in_diffusers_terms(self, label: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """FLUX's own code joins layers that diffusers keeps apart, so new names are not enough."""
        is_flux = type(self._parts["denoiser"].value).__name__.startswith("Flux")
        if not is_flux or not any(mark in key for key in tensors for mark in _FLUX_BLOCKS):
            return dict(tensors)
        if any("dora_scale" in key for key in tensors):
            raise FailedPreconditionError(
                f"{label} is a DoRA with FLUX's own layer names: save it with diffusers' names"
            )
        try:
            return dict(FluxLoraLoaderMixin.lora_state_dict(dict(tensors)))
        except (ValueError, LookupError, RuntimeError, AssertionError) as error:
            raise self._foreign(label, "diffusers cannot convert its keys") from error

    def _foreign(self, label: str, evidence: str) -> FailedPreconditionError:
        return FailedPreconditionError(
            f"{label} is for another architecture than that of {self._model} ({evidence}): "
            "use it with a model of the family that it was trained on"
        )


def _by_layer(
    label: str, tensors: Mapping[str, Tensor]
) -> tuple[dict[str, dict[str, Tensor]], list[str]]:
    grouped: dict[str, dict[str, Tensor]] = defaultdict(dict)
    unmatched = []
    for key, tensor in tensors.items():
        if found := _KEY.fullmatch(key):
            grouped[found["layer"]][next(name for name in _PIECES if found[name])] = tensor
        else:
            unmatched.append(key)
    whole = {key: pieces for key, pieces in grouped.items() if {"down", "up"} <= pieces.keys()}
    if not whole:
        is_lycoris = any("hada_w" in key or "lokr_w" in key for key in unmatched)
        kind = "is a LoHa or LoKr" if is_lycoris else "holds no LoRA weights"
        raise FailedPreconditionError(f"{label} {kind}: use a LoRA, LoCon or DoRA file")
    return whole, unmatched + [key for key in grouped if key not in whole]


def _factor(
    label: str, pieces: Mapping[str, Tensor], settings: Mapping[str, Any], key: str, path: str
) -> float:
    def setting(name: str, default: object) -> Any:
        return settings.get(f"{key.partition('.')[0]}.{name}", settings.get(name, default))

    try:
        rank = len(pieces["down"])
        alpha = setting("lora_alpha", rank)
        for ending, special in (setting("alpha_pattern", None) or {}).items():
            alpha = special if f".{path}".endswith(f".{ending}") else alpha
        alpha = float(pieces.get("alpha", alpha))
        return float(alpha / (math.sqrt(rank) if setting("use_rslora", False) else rank))
    except (ValueError, TypeError, AttributeError, RuntimeError, ZeroDivisionError) as error:
        raise FailedPreconditionError(
            f"{label} has no usable rank or alpha for {quoted(key, 120)}: save it again"
        ) from error


def _fits(change: Change, weight: Tensor) -> bool:
    down, up, mid, magnitude = change.down, change.up, change.mid, change.magnitude
    rank, (outputs, inputs), kernel = len(down), weight.shape[:2], math.prod(weight.shape[2:])
    sizes = [(up, outputs, rank, 1), (down, rank, inputs, kernel if mid is None else 1)]
    sizes += [] if mid is None else [(mid, rank, rank, kernel)]
    return (magnitude is None or magnitude.numel() in (outputs, inputs)) and all(
        tensor.shape[:2] == (rows, columns) and math.prod(tensor.shape[2:]) == taps
        for tensor, rows, columns, taps in sizes
    )
