"""A request's LoRAs, from its field and from tags in its prompt."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from warmkiln.errors import FailedPreconditionError, InvalidArgumentError, quoted
from warmkiln.v1 import inference_pb2 as pb
from warmkiln_service.models.lora.library import LoraLibrary
from warmkiln_service.models.lora.merging import Patch
from warmkiln_service.models.parts import Part
from warmkiln_service.pipeline.model import Model
from warmkiln_service.rpc.checks import check_range, inside

MAX_SCALE = 100
TAG = re.compile(r"<lora:([^<>]*)(>?)", re.IGNORECASE)
_NUMBER = re.compile(r"[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)(e[+-]?[0-9]+)?", re.IGNORECASE)


@dataclass(frozen=True)
class Wish:
    name: str
    scale: float
    text_encoder_scale: float
    field: str  # where it was asked for


def take_tags(prompt: str) -> tuple[str, list[Wish]]:
    """The prompt without its tags, and what they ask for."""
    wishes = []
    for tag in TAG.finditer(prompt):
        name, *scales = (piece.strip() for piece in tag[1].split(":"))
        if not (tag[2] and name and len(scales) <= 2 and all(map(_NUMBER.fullmatch, scales))):
            raise InvalidArgumentError(
                f"prompt has the tag {quoted(tag[0])}: write <lora:NAME>, <lora:NAME:SCALE> "
                "or <lora:NAME:TEXT_ENCODER_SCALE:SCALE>",
                field="prompt",
            )
        numbers = [float(each) for each in scales] or [1.0]
        wishes.append(Wish(name, numbers[-1], numbers[0], "prompt"))
    return (" ".join(TAG.sub(" ", prompt).split()) if wishes else prompt), wishes


def from_field(loras: Iterable[pb.Lora]) -> list[Wish]:
    wishes = []
    for index, lora in enumerate(loras):
        scale = lora.scale if lora.HasField("scale") else 1.0
        for_text = lora.text_encoder_scale if lora.HasField("text_encoder_scale") else scale
        wishes.append(Wish(lora.name, scale, for_text, f"loras[{index}]"))
    return wishes


def patches_for(
    model: Model, wishes: Sequence[Wish], library: LoraLibrary, warnings: list[str]
) -> Mapping[Part, tuple[Patch, ...]]:
    patches: defaultdict[Part, tuple[Patch, ...]] = defaultdict(tuple)
    for index, wish in enumerate(wishes):
        with inside(wish.field):
            check_range("scale", wish.scale, -MAX_SCALE, MAX_SCALE)
            check_range("text_encoder_scale", wish.text_encoder_scale, -MAX_SCALE, MAX_SCALE)
            if not model.family.takes_loras:
                raise FailedPreconditionError(
                    f"LoRAs do not work with a {model.family.name} model: leave them out"
                )
            file = library.get(wish.name)
            match = model.layers.match(wish.name, file)
        library.fitted(wish.name, model.name)
        if any(earlier.name == wish.name for earlier in wishes[:index]):
            warnings.append(f"the LoRA {quoted(wish.name)} is named twice, and is applied twice")
        if library.is_outdated(wish.name):
            warnings.append(
                f"the file of the LoRA {quoted(wish.name)} has changed, and the version before it "
                "ran: a reload picks the change up"
            )
        if match.unmatched:
            warnings.append(
                f"{len(match.unmatched)} keys of the LoRA {quoted(wish.name)} match nothing in "
                f"{model.name}, and were left out, such as {quoted(match.unmatched[0], 120)}"
            )
        for role, changes in match.changes.items():
            if scale := wish.scale if role == "denoiser" else wish.text_encoder_scale:
                patches[model.lora_parts[role]] += (Patch(file.digest, scale, wish.name, changes),)
    return dict(patches)
