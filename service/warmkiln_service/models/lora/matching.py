"""A LoRA's tensors, sorted into changes to one model's layers."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from weakref import WeakKeyDictionary

from torch import Size, Tensor

from warmkiln.errors import FailedPreconditionError, quoted
from warmkiln_service.models import accounting
from warmkiln_service.models.lora import lycoris, peft_settings
from warmkiln_service.models.lora.aliases import Aliases
from warmkiln_service.models.lora.changes import Change, Difference, LowRank, Product
from warmkiln_service.models.lora.library import LoraFile
from warmkiln_service.models.lora.names import layers_by_name, role_and_layer
from warmkiln_service.models.lora.targets import Target
from warmkiln_service.models.parts import Part

_KEY = re.compile(
    r"(?P<layer>.+?)[._](?:"
    r"(?:lora(?P<stream>\d?)|lora_linear_layer)[._]"
    r"(?:(?:(?P<down>down|A)|(?P<up>up|B)|(?P<mid>mid))(?:\.\w+)??(?:\.weight)?(?<!\.bias)"
    r"|(?P<up_bias>B(?:\.\w+)?\.bias))"
    r"|(?P<alpha>alpha)|(?P<dora_scale>dora_scale)|(?P<lengths>lora_magnitude_vector(?:\.\w+){0,2})"
    rf"|(?P<lycoris>{lycoris.PIECE})"
    r"|(?P<bias_diff>diff_b|b_norm|bias\.diff)|(?P<diff>(?:weight\.)?diff|w_norm))"
)
_PIECES = "down", "up", "mid", "up_bias", "alpha", "dora_scale", "lengths", "bias_diff", "diff"
_OF_A_PAIR = frozenset(["mid", "up_bias", "dora_scale", "lengths"])
# Extracting a LoRA from two models can give these. SDXL's first text encoder has no projection.
_INERT = re.compile(r"(position_ids|logit_scale)(\.diff)?$|^lora_te1_text_projection$")
Pieces = Mapping[str, Tensor]


@dataclass
class Match:
    # By role, then by the name of the tensor.
    changes: defaultdict[str, dict[str, Change]] = field(default_factory=lambda: defaultdict(dict))
    fitted: int = 0  # of its layers
    unmatched: list[str] = field(default_factory=list)
    for_absent_parts: list[str] = field(default_factory=list)


class Layers:
    """Those of one model that LoRAs can change."""

    def __init__(self, model: str, parts: Mapping[str, Part], aliases: Aliases = ()) -> None:
        """`parts` has "denoiser", whose `aliases` these are, and the text encoders."""
        self._model = model
        self._parts = parts
        self._targets = {
            role: layers_by_name(part.value, aliases if role == "denoiser" else ())
            for role, part in parts.items()
        }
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
        grouped, unknown = _by_layer(label, file.tensors)
        match, roles = Match(), set()
        for key, pieces in grouped.items():
            role, layer = role_and_layer(key)
            roles.add(role := self._roles.get(role, role))
            if role not in self._parts:
                match.for_absent_parts.append(key)
            elif changes := self._changes(label, file, key, pieces, role, layer):
                if match.changes[role].keys() & changes.keys():
                    raise _twice(label, key)
                match.changes[role] |= changes
                match.fitted += 1
            else:
                unknown.append(key)
        match.unmatched = accounting.unaccounted(unknown, (), _INERT)
        if not match.changes or ("denoiser" in roles and "denoiser" not in match.changes):
            stranger = [*match.for_absent_parts, *unknown][-1]
            raise self._other_architecture(label, f"it changes {quoted(stranger, 120)}")
        return match

    def _changes(
        self, label: str, file: LoraFile, key: str, pieces: Pieces, role: str, layer: str
    ) -> dict[str, Change]:
        """Empty unless the model has all that this layer changes."""
        targets = self._targets[role].get(layer, ())
        try:
            found = [each for target in targets for each in _changes_of(file, key, pieces, target)]
        except (
            ValueError,
            TypeError,
            AttributeError,
            RuntimeError,
            ArithmeticError,
            re.error,
        ) as error:
            raise FailedPreconditionError(
                f"{label} has no usable rank or alpha for {quoted(key, 120)}: save it again"
            ) from error
        sizes = _sizes(self._parts[role], [name for name, _ in found])
        if len(changes := dict(found)) < len(found) or len(sizes) < len(found):
            return {}
        fits = all(each.fits(sizes[name]) for name, each in changes.items())
        if not fits or any(_has_more_rows(pieces, each) for each in targets[-1:]):
            raise self._other_architecture(label, f"{quoted(key, 120)} has another size")
        return changes

    def _other_architecture(self, label: str, evidence: str) -> FailedPreconditionError:
        return FailedPreconditionError(
            f"{label} is for another architecture than that of {self._model} ({evidence}): "
            "use it with a model of the family that it was trained on"
        )


def _by_layer(label: str, tensors: Mapping[str, Tensor]) -> tuple[dict[str, Pieces], list[str]]:
    """The layers that are whole, and the names of all else."""
    grouped: dict[str, dict[str, Tensor]] = defaultdict(dict)
    unknown = []
    for key, tensor in tensors.items():
        if not (found := _KEY.fullmatch(key)) or _INERT.search(key):
            unknown.append(key)
            continue
        piece = found["lycoris"] or next(name for name in _PIECES if found[name])
        if (
            not (tensor.is_floating_point() or piece == "alpha")
            or not tensor.float().isfinite().all()
        ):
            raise FailedPreconditionError(
                f"{label} has NaN, infinity or whole numbers in {quoted(key, 120)}: "
                "use an earlier save of it, at fp8 or wider"
            )
        if piece in (pieces := grouped[found["layer"] + (found["stream"] or "")]):
            raise _twice(label, key)
        pieces[piece] = tensor
    whole: dict[str, Pieces] = {key: each for key, each in grouped.items() if _is_whole(each)}
    if not whole:
        example = f" ({accounting.listed(unknown)})" if unknown else ""
        raise FailedPreconditionError(
            f"{label} holds no LoRA weights{example}: use a LoRA, LoCon, DoRA, LoHa or LoKr file"
        )
    return whole, unknown + [key for key in grouped if key not in whole]


def _is_whole(pieces: Pieces) -> bool:
    if own := lycoris.own_pieces(pieces):
        others = pieces.keys() - own.keys()
        return lycoris.is_whole(own) and others <= {"alpha", "dora_scale", "bias_diff"}
    if pieces.keys() & {"down", "up", *_OF_A_PAIR}:
        return {"down", "up"} <= pieces.keys() and not {"dora_scale", "lengths"} <= pieces.keys()
    return pieces.keys() != {"alpha"}


def _changes_of(
    file: LoraFile, key: str, pieces: Pieces, target: Target
) -> Iterator[tuple[str, Change]]:
    weight, bias = f"{target.path}.weight", f"{target.path}.bias"
    if "down" in pieces:
        down, up = pieces["down"], target.share_of(pieces["up"])
        factor = peft_settings.factor(
            file.settings, key, target.path, len(down), pieces.get("alpha")
        )
        if not math.isfinite(factor):
            raise ValueError("its alpha is not a number")
        yield weight, LowRank(down, up, factor, pieces.get("mid"), *_lengths(pieces, target))
        if "up_bias" in pieces:
            yield bias, Difference(target.share_of(pieces["up_bias"]), factor)
    if own := lycoris.own_pieces(pieces):
        if not math.isfinite(factor := lycoris.factor(own, pieces.get("alpha"))):
            raise ValueError("its alpha is not a number")
        multiply = partial(_share_of_product, target)
        yield weight, Product(own, multiply, factor, *_lengths(pieces, target))
    for piece, name in {"diff": weight, "bias_diff": bias}.items():
        if piece in pieces:
            yield name, Difference(target.share_of(pieces[piece]))


def _share_of_product(target: Target, pieces: Pieces) -> Tensor:
    return target.share_of(lycoris.multiplied(pieces))


def _lengths(pieces: Pieces, target: Target) -> tuple[Tensor | None, int]:
    """PEFT's are for outputs, whatever their shape. One row of LyCORIS's is for inputs."""
    lengths = pieces.get("lengths", pieces.get("dora_scale"))
    if lengths is None:
        return None, 0
    if "lengths" in pieces or lengths.ndim < 2 or len(lengths) > 1 or lengths.numel() == 1:
        return target.share_of(lengths.flatten()), 0
    if target.rows is not None:
        raise ValueError("a column's length spans several of this model's layers")
    return lengths.flatten(), 1


def _has_more_rows(pieces: Pieces, last: Target) -> bool:
    by_row = [pieces[name] for name in ("up", "diff", "bias_diff") if name in pieces]
    if last.rows is not None and (own := lycoris.own_pieces(pieces)):
        by_row.append(lycoris.multiplied({n: each.float().to("meta") for n, each in own.items()}))
    return last.rows is not None and any(len(each) > last.rows.stop for each in by_row)


def _sizes(part: Part, names: Sequence[str]) -> dict[str, Size]:
    """Of those that it has. Tied weights go by one name, and it lacks the other."""
    if weights := part.weights:
        return {name: weights.shape_of(name) for name in names if name in weights.sources}
    held = dict(part.value.named_parameters())
    return {name: held[name].shape for name in names if name in held}


def _twice(label: str, key: str) -> FailedPreconditionError:
    return FailedPreconditionError(
        f"{label} changes the layer of {quoted(key, 120)} twice: save one adapter in each file"
    )
