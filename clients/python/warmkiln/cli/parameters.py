"""`warmkiln generate --parameters`: a picture's parameters, under the command's flags."""

from collections.abc import Mapping
from typing import Any

from warmkiln.cli import infotext_fields, output
from warmkiln.cli.described import described
from warmkiln.cli.infotext import Infotext
from warmkiln.cli.parameter_files import Stored
from warmkiln.client import Client
from warmkiln.errors import InvalidArgumentError, NotFoundError
from warmkiln.messages import message
from warmkiln.v1.inference_pb2 import MASK_READING_TRANSPARENT, Control, GenerateRequest, Model

_MOST_NAMED = 40
_PASSES = "hires", "refiner"
_HIRES_SIZE = {"scale", "width", "height"}


def passes_in(stored: Stored) -> set[str]:
    if isinstance(stored, Infotext):
        return infotext_fields.passes_in(stored)
    return {name for name in _PASSES if isinstance(stored.get(name), dict)}


def under_flags(
    stored: Stored,
    options: Mapping[str, Any],
    kiln: Client,
    timeout: float | None,
    *,
    for_a_job: bool,
) -> dict[str, Any]:
    """A request's fields, with its prompt."""
    flags = _set(options)
    if isinstance(stored, Infotext):
        fields = _of_a_block(stored, flags, kiln, timeout, for_a_job)
    else:
        fields = _ours(stored, flags)
    merged = fields | flags
    for name in passes_in(stored):  # each of their own fields has a flag
        ours = _set(flags.get(name, {}))
        replaced = _HIRES_SIZE if ours.keys() & _HIRES_SIZE else ()
        merged[name] = {key: e for key, e in fields[name].items() if key not in replaced} | ours
    merged["skip_defaults"] = [
        *(fields.get("skip_defaults") or ()),
        *flags.get("skip_defaults", ()),
    ]
    return merged


def _set(options: Mapping[str, Any]) -> dict[str, Any]:
    return {name: each for name, each in options.items() if each is not None}


def _ours(stored: Mapping[str, Any], flags: Mapping[str, Any]) -> dict[str, Any]:
    request = message(GenerateRequest, stored)
    has_a_mask = request.HasField("keep_unmasked")
    has_its_own_holes = request.mask_reading == MASK_READING_TRANSPARENT
    needed = {
        "init_image": ["--init-image FILE"] if has_a_mask or request.strength else [],
        "mask_image": ["--mask-image FILE"] if has_a_mask and not has_its_own_holes else [],
        "controls": list(map(_control_flag, request.controls)),
        "image_prompts": [
            f"--image-prompt {each.name}=FILE:{each.scale:g}" for each in request.image_prompts
        ],
    }
    if lacking := [flag for name, each in needed.items() if name not in flags for flag in each]:
        words = output.printable(" ".join(lacking))
        raise InvalidArgumentError(
            f"the picture of --parameters was made from others, which it does not hold: add {words}"
        )
    is_another_model = flags.get("model", request.model) != request.model
    return {"prompt": "", **stored} | ({"model_hash": None} if is_another_model else {})


def _control_flag(control: Control) -> str:
    more = (f",{f.name}={e}" for f, e in control.ListFields() if f.name in ("start", "end", "mode"))
    return f"--control {control.name}=FILE:{control.scale:g}{''.join(more)}"


def _of_a_block(
    block: Infotext, flags: Mapping[str, Any], kiln: Client, timeout: float | None, for_a_job: bool
) -> dict[str, Any]:
    name = flags.get("model", infotext_fields.model_named_in(block))
    try:
        found, listed = described(kiln, name, timeout, for_a_job=for_a_job)
    except NotFoundError as error:
        raise NotFoundError(f"{error}. Choose one with --model", field="model") from None
    model = found or Model()
    most_steps = kiln.server_info(timeout).limits["max_steps"]
    fields, left = infotext_fields.fields_of(block, model, flags, most_steps, listed.upscalers)
    if not name:
        output.warn("the parameters name no model, so the default one draws: see --model")
    if not model.family:
        output.warn(
            "the model's family is not known until it is open, so its guidance, clip skip and "
            "weights may not be as they were there: run this again"
        )
    for each in left[:_MOST_NAMED]:
        output.warn(f"not applied: {each}")
    if left[_MOST_NAMED:]:
        output.warn(f"not applied: {len(left) - _MOST_NAMED} more settings")
    return fields
