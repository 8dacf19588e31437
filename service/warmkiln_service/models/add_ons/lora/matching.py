"""A LoRA's layers, matched with one model's."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

from torch import Size, nn

from warmkiln.errors import FailedPreconditionError, quoted
from warmkiln_service.models.add_ons.lora import bundles, fused, joint_dora, names, peft_settings
from warmkiln_service.models.add_ons.lora.aliases import Aliases
from warmkiln_service.models.add_ons.lora.bundles import Bundles
from warmkiln_service.models.add_ons.lora.changes import Change
from warmkiln_service.models.add_ons.lora.library import LoraFile
from warmkiln_service.models.add_ons.lora.overlaps import Claim, settled
from warmkiln_service.models.add_ons.lora.pieces import (
    INERT,
    Pieces,
    by_layer,
    changes_of,
    has_column_lengths,
    has_more_rows,
)
from warmkiln_service.models.add_ons.lora.targets import Target
from warmkiln_service.models.formats import accounting
from warmkiln_service.models.parts import Part

_OF_BAD_VALUES = ValueError, TypeError, AttributeError, RuntimeError, ArithmeticError, re.error


@dataclass
class Match:
    # By role, then by the name of the tensor.
    changes: dict[str, dict[str, Change]] = field(default_factory=dict)
    fitted: int = 0  # of its layers
    unmatched: list[str] = field(default_factory=list)
    for_absent_parts: list[str] = field(default_factory=list)
    overruled: list[str] = field(default_factory=list)  # by other keys for the same layers
    embeddings: Bundles = field(default_factory=dict)


@dataclass(frozen=True)
class _FileLayer:
    key: str
    pieces: Pieces
    role: str
    name: str  # without the prefix of its role
    targets: tuple[Target, ...]


class Layers:
    """Those of one model that LoRAs can change."""

    def __init__(self, model: str, parts: Mapping[str, Part], aliases: Aliases = ()) -> None:
        """`parts` has "denoiser", whose `aliases` these are, and the text encoders."""
        self._model = model
        self._parts = parts
        self._targets = {
            role: names.denoiser_layers(part.value, aliases)
            if role == "denoiser"
            else names.encoder_layers(part.value)
            for role, part in parts.items()
        }
        self._sections = fused.sections(parts["denoiser"].value)
        self._matches: WeakKeyDictionary[LoraFile, Match] = WeakKeyDictionary()
        # Trainers number T5 third, also where it is a model's second text encoder.
        t5 = (role for role, part in parts.items() if type(part.value).__name__.startswith("T5"))
        self._roles = {"text_encoder_3": next(t5, "text_encoder_3")}

    def match(self, name: str, file: LoraFile) -> Match:
        if file not in self._matches:
            self._matches[file] = self._match(f"the LoRA {quoted(name)}", file)
        return self._matches[file]

    def _match(self, label: str, file: LoraFile) -> Match:
        peft_settings.check(label, file.settings)
        embeddings, tensors = bundles.taken_from(label, file.tensors)
        grouped, unknown = by_layer(label, tensors)
        layers = [self._located(key, pieces) for key, pieces in grouped.items()]
        split = {target.path for each in layers for target in each.targets if target.into}
        match = Match(embeddings=embeddings)
        claims = defaultdict[str, list[Claim]](list)
        for layer in layers:
            if self._is_absent(layer):
                match.for_absent_parts.append(layer.key)
            elif own := self._claims(label, file, layer, split):
                claims[layer.role] += own
                match.fitted += 1
            else:
                unknown.append(layer.key)
        match.unmatched = accounting.unaccounted(unknown, (), INERT)
        is_for_denoiser = any(each.role == "denoiser" for each in layers)
        if not claims or (is_for_denoiser and "denoiser" not in claims):
            stranger = [*match.for_absent_parts, *unknown][-1]
            raise self._other_architecture(label, f"it changes {quoted(stranger, 120)}")
        for role, own in claims.items():
            match.changes[role], overruled = settled(label, own)
            match.overruled += overruled
        return match

    def _located(self, key: str, pieces: Pieces) -> _FileLayer:
        role, name = names.role_and_layer(key)
        role = self._roles.get(role, role)
        return _FileLayer(key, pieces, role, name, self._targets.get(role, {}).get(name, ()))

    def _is_absent(self, layer: _FileLayer) -> bool:
        if layer.role == "denoiser" or layer.targets:
            return False
        return layer.role not in self._parts or names.is_cut_off(
            layer.name, self._targets[layer.role]
        )

    def _claims(
        self, label: str, file: LoraFile, layer: _FileLayer, split: set[str]
    ) -> list[Claim]:
        """Empty unless the model has all that this layer changes.

        `split` has our fused layers that the file changes in sections.
        """
        key = layer.key
        pieces = layer.pieces
        targets = layer.targets
        if len(targets) == 1 and targets[0].path in split and not targets[0].into:
            targets = self._sections[targets[0].path]
        is_joint = len(targets) > 1 and has_column_lengths(pieces)
        if is_joint:
            pieces = {name: each for name, each in pieces.items() if name != "dora_scale"}
        is_renamed = not any(layer.name == names.flat(each.path) for each in targets)
        try:
            claims = [
                Claim(key, (len(targets), is_renamed), tensor, target.into, change)
                for target in targets
                for tensor, change in changes_of(file.settings, key, pieces, target)
            ]
        except _OF_BAD_VALUES as error:
            raise FailedPreconditionError(
                f"{label} has no usable rank or alpha for {quoted(key, 120)}: save it again"
            ) from error
        part = self._parts[layer.role]
        if is_joint and part.weights:  # a part without them takes no LoRA
            claims = joint_dora.at_lengths(claims, layer.pieces["dora_scale"], part.weights)
        sizes = list(_sizes(part, claims))
        if len({(each.tensor, each.rows) for each in claims}) < len(claims):
            return []
        if len(sizes) < len(claims):
            return []
        fits = all(each.change.fits(size) for each, size in zip(claims, sizes, strict=True))
        if not fits or any(has_more_rows(pieces, each) for each in targets[-1:]):
            raise self._other_architecture(label, f"{quoted(key, 120)} has another size")
        return claims

    def _other_architecture(self, label: str, evidence: str) -> FailedPreconditionError:
        return FailedPreconditionError(
            f"{label} is for another architecture than that of {self._model} ({evidence}): "
            "use it with a model of the family that it was trained on"
        )


def _sizes(part: Part, claims: Iterable[Claim]) -> Iterator[Size]:
    """Of what each changes, if the part has that."""
    for claim in claims:
        if size := _size(part, claim.tensor):
            yield Size([len(claim.rows), *size[1:]]) if claim.rows else size


def _size(part: Part, tensor: str) -> Size | None:
    """Tied weights go by one name, and a part lacks the other."""
    if weights := part.weights:
        return weights.shape_of(tensor) if tensor in weights.sources else None
    path, _, name = tensor.rpartition(".")
    layer = part.value.get_submodule(path)
    if isinstance(layer, nn.Linear) and name == "weight":  # its library may have packed it
        return Size([layer.out_features, layer.in_features])
    return getattr(getattr(layer, name, None), "shape", None)
