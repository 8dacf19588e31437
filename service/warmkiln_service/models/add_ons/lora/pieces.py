"""A LoRA's tensors, grouped by the layer that they change, and the change that each group means."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

from torch import Tensor

from warmkiln.errors import FailedPreconditionError, quoted
from warmkiln_service.models.add_ons.lora import lycoris, peft_settings
from warmkiln_service.models.add_ons.lora.changes import Difference, LowRank, Product, Whole
from warmkiln_service.models.add_ons.lora.targets import Target
from warmkiln_service.models.formats import accounting

_KEY = re.compile(
    r"(?P<layer>.+?)[._](?:"
    r"(?:lora(?P<stream>\d?)|lora_linear_layer)[._]"
    r"(?:(?:(?P<down>down|A)|(?P<up>up|B)|(?P<mid>mid))(?:\.\w+)??(?:\.weight)?(?<!\.bias)"
    r"|(?P<up_bias>(?:up|B)(?:\.\w+)?\.bias))"
    r"|(?P<alpha>alpha)|(?P<scalar>scalar)|(?P<dora_scale>dora_scale)"
    r"|(?P<lengths>lora_magnitude_vector(?:\.\w+){0,2}|magnitude)"
    rf"|(?P<lycoris>{lycoris.PIECE})"
    r"|(?P<bias_diff>diff_b|b_norm|bias\.diff)|(?P<diff>(?:weight\.)?diff|w_norm))"
)
_OF_A_PAIR = "mid", "up_bias", "scalar", "dora_scale", "lengths"
_PIECES = "down", "up", *_OF_A_PAIR, "alpha", "bias_diff", "diff"
# Extracting a LoRA from two models can give these. SDXL's first text encoder has no projection,
# and no pipeline reads a language model's logits.
INERT = re.compile(
    r"(position_ids|logit_scale)(\.diff)?$|^lora_te1_text_projection$|[._]lm_head[._]"
)
Pieces = Mapping[str, Tensor]


def by_layer(label: str, tensors: Mapping[str, Tensor]) -> tuple[dict[str, Pieces], list[str]]:
    """The layers that are whole, and the names of all else."""
    grouped: dict[str, dict[str, Tensor]] = defaultdict(dict)
    keys: dict[str, list[str]] = defaultdict(list)
    unknown = []
    for key, tensor in tensors.items():
        if not (found := _KEY.fullmatch(key)) or INERT.search(key):
            unknown.append(key)
            continue
        piece = found["lycoris"] or next(name for name in _PIECES if found[name])
        # An alpha is checked where it is used. One that has no use may be infinite.
        if piece != "alpha" and not (tensor.is_floating_point() and _is_finite(tensor)):
            raise FailedPreconditionError(
                f"{label} has NaN, infinity or whole numbers in {quoted(key, 120)}: "
                "use an earlier save of it, at fp8 or wider"
            )
        layer = found["layer"] + (found["stream"] or "")
        if piece in grouped[layer]:
            raise twice(label, key)
        grouped[layer][piece] = tensor
        # Among a pair's keys, one of LyCORIS's is the odd one, and messages show only the first.
        keys[layer].insert(0 if found["lycoris"] else len(keys[layer]), key)
    whole: dict[str, Pieces] = {key: each for key, each in grouped.items() if _is_whole(each)}
    unknown += (key for layer in grouped if layer not in whole for key in keys[layer])
    if not whole:
        example = f" ({accounting.listed(unknown)})" if unknown else ""
        raise FailedPreconditionError(
            f"{label} holds no LoRA weights{example}: use a LoRA, LoCon, DoRA, LoHa or LoKr file"
        )
    return whole, unknown


def changes_of(
    settings: Mapping[str, Any], key: str, pieces: Pieces, target: Target
) -> Iterator[tuple[str, Whole]]:
    """With the name of the tensor that each changes."""
    weight = f"{target.path}.weight"
    bias = f"{target.path}.bias"
    if "down" in pieces:
        down = pieces["down"]
        up = target.share_of(pieces["up"])
        factor = peft_settings.factor(settings, key, target.path, len(down), pieces.get("alpha"))
        factor = _checked(factor * float(pieces.get("scalar", 1)))  # ai-toolkit's LoCon trains one
        yield weight, LowRank(down, up, factor, pieces.get("mid"), *_lengths(pieces, target))
        if "up_bias" in pieces:
            yield bias, Difference(target.share_of(pieces["up_bias"]), factor)
    if own := lycoris.own_pieces(pieces):
        factor = _checked(lycoris.factor(own, pieces.get("alpha")))
        multiply = partial(_share_of_product, target)
        yield weight, Product(own, multiply, factor, *_lengths(pieces, target))
    for piece, name in {"diff": weight, "bias_diff": bias}.items():
        if piece in pieces:
            yield name, Difference(target.share_of(pieces[piece]))


def has_column_lengths(pieces: Pieces) -> bool:
    """PEFT's are for outputs, whatever their shape. One row of LyCORIS's is for inputs."""
    lengths = pieces.get("dora_scale")
    return lengths is not None and lengths.ndim > 1 and len(lengths) == 1 and lengths.numel() > 1


def has_more_rows(pieces: Pieces, last: Target) -> bool:
    if last.rows is None:
        return False
    by_row = [pieces[name] for name in ("up", "diff", "bias_diff") if name in pieces]
    if own := lycoris.own_pieces(pieces):
        by_row.append(lycoris.multiplied({n: each.to("meta").float() for n, each in own.items()}))
    return any(len(each) > last.rows.stop for each in by_row)


def twice(label: str, key: str) -> FailedPreconditionError:
    return FailedPreconditionError(
        f"{label} changes the layer of {quoted(key, 120)} twice: save one adapter in each file"
    )


def _is_finite(tensor: Tensor) -> bool:
    return bool(tensor.float().isfinite().all())


def _is_whole(pieces: Pieces) -> bool:
    if own := lycoris.own_pieces(pieces):
        others = pieces.keys() - own.keys()
        return lycoris.is_whole(own) and others <= {"alpha", "dora_scale", "bias_diff"}
    if pieces.keys() & {"down", "up", *_OF_A_PAIR}:
        return {"down", "up"} <= pieces.keys() and not {"dora_scale", "lengths"} <= pieces.keys()
    return pieces.keys() != {"alpha"}


def _checked(factor: float) -> float:
    if not math.isfinite(factor):
        raise ValueError("its alpha is not a number")
    return factor


def _share_of_product(target: Target, pieces: Pieces) -> Tensor:
    return target.share_of(lycoris.multiplied(pieces))


def _lengths(pieces: Pieces, target: Target) -> tuple[Tensor | None, int]:
    lengths = pieces.get("lengths", pieces.get("dora_scale"))
    if lengths is None:
        return None, 0
    if has_column_lengths(pieces):
        return lengths.flatten(), 1
    return target.share_of(lengths.flatten()), 0
