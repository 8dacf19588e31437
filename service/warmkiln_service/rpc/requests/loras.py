"""A request's LoRAs, from its field and from tags in its prompt."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from torch import Tensor

from warmkiln.cli.arguments import NUMBER
from warmkiln.errors import FailedPreconditionError, InvalidArgumentError, quoted
from warmkiln.v1 import inference_pb2 as pb
from warmkiln_service.models.add_ons.lora.bundles import Bundles
from warmkiln_service.models.add_ons.lora.library import LoraLibrary
from warmkiln_service.models.add_ons.lora.matching import Match
from warmkiln_service.models.add_ons.lora.merging import Patch
from warmkiln_service.models.formats.accounting import listed
from warmkiln_service.models.parts import Part
from warmkiln_service.pipeline.model import Model
from warmkiln_service.rpc.requests.checks import check_range, inside
from warmkiln_service.rpc.requests.experts import denoisers_for

MAX_SCALE = 100
_TAG = re.compile(r"<(?:lora|lyco):([^<>]*)(>?)", re.IGNORECASE)
_ANY_TAG = re.compile(r"<(lora|lyco|hypernet):[^<>]*>?", re.IGNORECASE)
_NUMBER = re.compile(rf"{NUMBER}(?:e[+-]?[0-9]+)?", re.IGNORECASE)


@dataclass(frozen=True)
class LoraRequest:
    name: str
    scale: float
    text_encoder_scale: float
    field: str  # where it was asked for
    expert: str = ""


@dataclass(frozen=True)
class AppliedLoras:
    patches: Mapping[Part, tuple[Patch, ...]]
    embeddings: Bundles  # that their files hold
    has_lightning: bool  # by its name: no tensor shows that a LoRA was trained for few steps


def take_tags(prompt: str) -> tuple[str, list[LoraRequest]]:
    """The prompt without its tags, and what they ask for."""
    requested = []
    for tag in _TAG.finditer(prompt):
        name, *scales = (piece.strip() for piece in tag[1].split(":"))
        if not (tag[2] and name and len(scales) <= 2 and all(map(_NUMBER.fullmatch, scales))):
            raise InvalidArgumentError(
                f"prompt has the tag {quoted(tag[0])}: write <lora:NAME>, <lora:NAME:SCALE> "
                "or <lora:NAME:TEXT_ENCODER_SCALE:SCALE>",
                field="prompt",
            )
        numbers = [float(each) for each in scales] or [1.0]
        requested.append(LoraRequest(name, numbers[-1], numbers[0], "prompt"))
    rest = " ".join(_TAG.sub(" ", prompt).split()) if requested else prompt
    refuse_tags("prompt", rest)
    return rest, requested


def refuse_tags(field: str, text: str) -> None:
    """Or else one would be drawn as text."""
    if tag := _ANY_TAG.search(text):
        raise InvalidArgumentError(
            f"{field} has the tag {quoted(tag[0])}, and only <lora:...> or <lyco:...> in "
            "prompt is applied: "
            "write it so, or remove it",
            field=field,
        )


def from_field(loras: Iterable[pb.Lora]) -> list[LoraRequest]:
    requested = []
    for index, lora in enumerate(loras):
        scale = lora.scale if lora.HasField("scale") else 1.0
        for_text = lora.text_encoder_scale if lora.HasField("text_encoder_scale") else scale
        requested.append(LoraRequest(lora.name, scale, for_text, f"loras[{index}]", lora.expert))
    return requested


def applied_to(
    model: Model,
    requested: Sequence[LoraRequest],
    library: LoraLibrary,
    is_partial: bool,
    warnings: list[str],
) -> AppliedLoras:
    embeddings: dict[str, Mapping[str, Tensor]] = {}
    patches: defaultdict[Part, tuple[Patch, ...]] = defaultdict(tuple)
    named = set[tuple[str, Part]]()
    has_lightning = False
    for asked in requested:
        with inside(asked.field):
            check_range("scale", asked.scale, -MAX_SCALE, MAX_SCALE)
            check_range("text_encoder_scale", asked.text_encoder_scale, -MAX_SCALE, MAX_SCALE)
            if not model.family.takes_loras:
                raise FailedPreconditionError(
                    f"LoRAs do not work with a {model.family.name} model: leave them out"
                )
            lora = library.find(asked.name)
            file = library.get(lora)
            match = model.layers.match(asked.name, file)
            warnings += _left_out(model, asked, match, is_partial)
            denoisers = denoisers_for(model, asked.expert, lora.bare, warnings)
        library.fitted(lora, model.name)
        if any((lora.key, each) in named for each in denoisers):
            warnings.append(f"the LoRA {quoted(asked.name)} is named twice, and is applied twice")
        named.update((lora.key, each) for each in denoisers)
        has_lightning |= asked.scale > 0 and "lightning" in lora.key.lower()
        if library.is_outdated(lora):
            warnings.append(
                f"the file of the LoRA {quoted(asked.name)} has changed, and the version before it "
                "ran: a reload picks the change up"
            )
        for own_name, tensors in match.embeddings.items():
            name = own_name or lora.bare
            if embeddings.setdefault(name, tensors) is not tensors:
                warnings.append(
                    f"two LoRAs have an embedding {quoted(name)}, and that name means the first's"
                )
        for role, changes in match.changes.items():
            if scale := asked.scale if role == "denoiser" else asked.text_encoder_scale:
                for part in denoisers if role == "denoiser" else [model.lora_parts[role]]:
                    patches[part] += (Patch(file.digest, scale, asked.name, changes),)
    return AppliedLoras(dict(patches), embeddings, has_lightning)


def _left_out(model: Model, asked: LoraRequest, match: Match, is_partial: bool) -> Iterator[str]:
    subject = f"the LoRA {quoted(asked.name)}"
    if match.unmatched:
        problem = (
            f"{match.fitted} of the {match.fitted + len(match.unmatched)} layers of {subject} fit "
            f"{model.name}, and the rest match nothing ({listed(match.unmatched)})"
        )
        if not is_partial:
            raise FailedPreconditionError(
                f"{problem}: use it with the model that it was trained on, or set partial_loras"
            )
        yield f"{problem}, so they were left out"
    if match.for_absent_parts:
        yield (
            f"{len(match.for_absent_parts)} layers of {subject} are for a text encoder, or a part "
            f"of one, that {model.name} was loaded without, and were left out "
            f"({listed(match.for_absent_parts)})"
        )
    if match.overruled:
        yield (
            f"{subject} has two different changes for some layers, and the fused or renamed ones "
            f"were left out ({listed(match.overruled)})"
        )
    if asked.text_encoder_scale not in (0, asked.scale) and match.changes.keys() == {"denoiser"}:
        yield f"text_encoder_scale had no effect, because {subject} changes no text encoder"
