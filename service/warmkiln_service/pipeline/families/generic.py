"""Any other text-to-image or text-to-video pipeline of diffusers, classic or modular.

If its transformer lists its repeated blocks, that gets block plans. Otherwise it runs whole.
"""

import inspect
import math
import re
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import diffusers
import transformers

from warmkiln.errors import FailedPreconditionError, quoted
from warmkiln_service.models.formats.processors import in_place_of
from warmkiln_service.pipeline.components.transformers import generic_denoiser
from warmkiln_service.pipeline.families import generic_video
from warmkiln_service.pipeline.families.base import (
    SECOND_EXPERT,
    TRUE_CFG,
    Defaults,
    Family,
    Traits,
)
from warmkiln_service.pipeline.families.modular import as_classic, is_classic

_USUAL_SIDE, _USUAL_SCALE = 512, 8
_PICTURES_IN = ("image", "control_image", "mask_image", "video")


def generic_family(index: Mapping[str, Any], place: object) -> Family:
    name = str(index.get("_class_name"))
    pipeline = getattr(diffusers, name, None) if name.endswith("Pipeline") else None
    if not isinstance(pipeline, type):
        raise FailedPreconditionError(
            f"{place} is a {quoted(name)}, which diffusers does not have, and a model's own code "
            "is never run: use another model, or upgrade diffusers"
        )
    if issubclass(pipeline, diffusers.ModularPipeline):
        pipeline = as_classic(pipeline, index, place)
    taken = inspect.signature(pipeline.__call__).parameters
    if makes_videos := generic_video.makes_videos(pipeline):
        needs_picture = generic_video.needs_more_than_text(pipeline)
        index = generic_video.with_used_parts(index, pipeline, place)
    else:
        takes_picture = any(each in taken for each in _PICTURES_IN)
        needs_picture = takes_picture and not _is_text_to_image(pipeline)
    if not {"prompt", "width", "generator"} <= set(taken) or needs_picture:
        fix = "give its decoder as the model" if "Prior" in name else "use one that does"
        result = "a video" if makes_videos else "an image"
        raise FailedPreconditionError(
            f"{place} is a {name}, which does not make {result} from a prompt: {fix}"
        )
    wanted = inspect.signature(pipeline).parameters
    kinds = classes_in(index, pipeline, place)
    main = next((part for part in ("transformer", "unet") if part in kinds), None)
    if main is None:
        raise FailedPreconditionError(f"{place} has no transformer or unet: use another model")
    blocks = getattr(kinds[main], "_repeated_blocks", ()) if main == "transformer" else ()
    whole = generic_denoiser(main, kinds[main], tuple(blocks))

    def default(argument: str, otherwise: float) -> float:
        given = taken[argument].default if argument in taken else None
        return given if isinstance(given, int | float) else otherwise

    def traits(parts: Mapping[str, Any], options: Mapping[str, Any]) -> Traits:
        made = _assembled(pipeline, parts)
        scale = getattr(made, "vae_scale_factor", _USUAL_SCALE)
        latents = getattr(made, "default_sample_size", parts[main].config.get("sample_size"))
        side = latents * scale if isinstance(latents, int) else _USUAL_SIDE
        patch = parts[main].config.get("patch_size")
        width, height = int(default("width", side)), int(default("height", side))
        # With both arguments, the one that people call guidance depends on the model.
        has_both = TRUE_CFG in taken
        is_embedded = parts[main].config.get("guidance_embeds")
        argument = TRUE_CFG if has_both and not is_embedded else "guidance_scale"
        guidance = default(argument, 0)
        steps = int(default("num_inference_steps", 20))
        is_used = argument in taken and not options.get("is_distilled")
        return Traits(
            Defaults(width, height, guidance, steps),
            math.lcm(_USUAL_SCALE, scale * (patch if isinstance(patch, int) else 1)),
            ("text",),
            ("embedded" if is_embedded else "negative") if is_used else "unused",
            prompt_tokens=1,
            guidance_argument=argument,
        )

    family = Family(
        name=name,
        classes=(name,),
        pipelines={"text": pipeline},
        denoiser=whole,
        decoder=whole,
        traits=traits,
        conditions=lambda context: {},
        other_parts=kinds,
        checkpoint_options=tuple(
            key for key, value in index.items() if key in wanted and not isinstance(value, list)
        ),
        needs_range=main == "transformer",
        is_generic=True,
    )
    if makes_videos:
        return generic_video.for_videos(family, partial(_assembled, pipeline))
    return family if blocks else run_whole(family)


def has_second_expert(index: Mapping[str, Any]) -> bool:
    entry = index.get(SECOND_EXPERT)
    return isinstance(entry, list) and any(entry)


def run_whole(family: Family, cause: str = "") -> Family:
    reason = f"warmkiln has no engines for a {family.name}{cause}, so it runs in eager PyTorch"
    return replace(family, takes_loras=False, eager_reason=reason)


def classes_in(index: Mapping[str, Any], pipeline: Any, place: object) -> dict[str, Any]:
    """Of the parts that the index names and the pipeline takes."""
    wanted = inspect.signature(pipeline).parameters
    entries = ((n, each) for n, each in index.items() if n in wanted and isinstance(each, list))
    return {
        part: _library_class(place, *entry)
        for part, entry in entries
        if len(entry) == 2 and isinstance(entry[1], str)
    }


def required(pipeline: Any) -> list[str]:
    arguments = inspect.signature(pipeline).parameters.values()
    plain = (each for each in arguments if each.kind is each.POSITIONAL_OR_KEYWORD)
    return [each.name for each in plain if each.default is each.empty]


def _assembled(pipeline: Any, parts: Mapping[str, Any]) -> Any:
    taken = inspect.signature(pipeline).parameters
    own = {name: each for name, each in parts.items() if name in taken}
    return pipeline(**dict.fromkeys(required(pipeline)) | own)


def _is_text_to_image(pipeline: Any) -> bool:
    from diffusers.pipelines.auto_pipeline import AUTO_TEXT2IMAGE_PIPELINES_MAPPING as known

    if not is_classic(pipeline):  # its blocks choose their task by the arguments that they get
        return not re.search("Edit|Layered", pipeline.__name__)
    return pipeline in known.values() and "Control" not in pipeline.__name__


def _library_class(place: object, library: object, name: object) -> Any:
    """Only from the two libraries: an index may name any module, or a file beside it."""
    homes = {"diffusers": diffusers, "transformers": transformers}
    is_plain = all(str(each).isidentifier() and str(each)[0] != "_" for each in (library, name))
    home = homes.get(str(library)) or (
        is_plain and getattr(diffusers.pipelines, str(library), None)
    )
    kind = in_place_of(str(name)) or (getattr(home, str(name), None) if is_plain else None)
    # The Auto classes and whole pipelines would take a class's name from the model's own files.
    is_part = isinstance(kind, type) and not issubclass(kind, diffusers.DiffusionPipeline)
    if not is_part or not hasattr(kind, "from_pretrained") or re.match("Auto[A-Z]", str(name)):
        raise FailedPreconditionError(
            f"{place} needs {quoted(f'{library}.{name}')}, which is not a class of diffusers or "
            "transformers, and a model's own code is never run: use another model"
        )
    return kind
