"""What an undeclared text-to-video pipeline's own attributes say of its videos."""

import inspect
import math
import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from warmkiln.errors import FailedPreconditionError
from warmkiln_service.pipeline.components.transformers import generic_denoiser
from warmkiln_service.pipeline.families.base import SECOND_EXPERT, Family, Traits
from warmkiln_service.pipeline.families.stable_diffusion import SAFETY_PARTS, STABLE_DIFFUSION
from warmkiln_service.pipeline.videos.base import Filming, Shot, VideoTraits
from warmkiln_service.pipeline.videos.lengths import Lengths

# Any video model may name Stable Diffusion's checker in its index, which then sees every frame.
CHECKER_PARTS = {name: STABLE_DIFFUSION.other_parts[name] for name in SAFETY_PARTS}
TOKEN_TENSORS = 16  # as large as a transformer's hidden states, and alive at once
_FRAMES = "num_frames", "video_length", "frames"
_RATES = "frame_rate", "fps"
_FROM_PICTURES = re.compile(
    r"(Image|Video)(To|2)|(?<!T)I2V|Control|Inpaint|V(ACE|ace)|Edit|HDR|InContext|Refine|Animate2"
)
_UNUSED_PARTS = "transformer_ref", "prompt_enhancer", "duration_head"  # no request reaches them
_USUAL_WIDTH, _USUAL_HEIGHT, _USUAL_FRAMES, _USUAL_FPS = 832, 480, 81, 16
_USUAL_SCALE, _USUAL_TOKEN_WIDTH = 8, 3072
# Most VAEs work through a long video in chunks of their own, and then join the frames.
_VALUES_A_FRAME_PIXEL, _VALUES_A_VIDEO_PIXEL = 128 * 4 * 10, 3 * 4


def makes_videos(pipeline: Any) -> bool:
    return bool(_arguments(pipeline).keys() & _FRAMES)


def needs_more_than_text(pipeline: Any) -> bool:
    arguments = _arguments(pipeline).values()
    plain = (each for each in arguments if each.kind is each.POSITIONAL_OR_KEYWORD)
    needed = {each.name for each in plain if each.default is each.empty}
    return bool(needed - {"self", "prompt"} or _FROM_PICTURES.search(pipeline.__name__))


def with_used_parts(index: Mapping[str, Any], pipeline: Any, place: object) -> dict[str, Any]:
    checker = SAFETY_PARTS[0]
    is_ours = CHECKER_PARTS[checker].__name__ in (index.get(checker) or ())
    is_on = index.get("enable_safety_checker") is not False
    if checker in inspect.signature(pipeline).parameters and is_on and not is_ours:
        raise FailedPreconditionError(
            f"{place} is a {pipeline.__name__}, whose safety checker is the code of another "
            "package, and that is never run: use another model"
        )
    return {name: each for name, each in index.items() if name not in _UNUSED_PARTS}


def for_videos(family: Family, assembled: Callable[[Mapping[str, Any]], Any]) -> Family:
    """`family` takes the pipeline for one of images. `assembled` makes it from parts."""
    main = family.denoiser
    # Many older transformers do not list their repeated blocks, but do say not to split them.
    unsplit = getattr(main.kind, "_no_split_modules", None) if main.part == "transformer" else ()
    blocks = main.blocks or tuple(each for each in unsplit or () if each.endswith("Block"))
    first, *second = (
        generic_denoiser(part, family.other_parts[part], blocks)
        for part in (main.part, SECOND_EXPERT)
        if part in family.other_parts
    )

    def traits(parts: Mapping[str, Any], options: Mapping[str, Any]) -> Traits:
        made = assembled({**parts, **options})
        return _traits(family.traits(parts, options), made, parts, parts[main.part].config)

    has_its_own = SAFETY_PARTS[1] in family.other_parts  # for an image encoder
    return replace(
        family,
        pipelines={"video": family.pipeline},
        denoiser=first,
        decoder=first,
        more=tuple(second),
        traits=traits,
        other_parts={**CHECKER_PARTS, **family.other_parts},
        optional=(SAFETY_PARTS[:1] if has_its_own else SAFETY_PARTS,),
        filming=Filming(partial(_of_shot, family.pipeline)),
    )


def _arguments(pipeline: Any) -> Mapping[str, inspect.Parameter]:
    return inspect.signature(pipeline.__call__).parameters


def _of_shot(pipeline: Any, shot: Shot) -> dict[str, Any]:
    taken = _arguments(pipeline)
    rate = int(shot.fps) if float(shot.fps).is_integer() else shot.fps
    return {
        next(name for name in _FRAMES if name in taken): shot.shape.frames,
        **dict.fromkeys(_RATES, rate),
        "guidance_scale_2": shot.guidance_scale_2,
        "output_type": "np",
    }


def _traits(of_images: Traits, made: Any, parts: Mapping[str, Any], config: Any) -> Traits:
    taken = _arguments(type(made))

    def default(*names: str) -> float:
        return _first_number(taken[each].default for each in names if each in taken)

    scale = _attribute(
        made, "vae_scale_factor_spatial", "vae_spatial_compression_ratio", "vae_scale_factor"
    )
    scale = scale or _attribute(made, "vae_spatial_scale_factor") or _USUAL_SCALE
    patch = config.get("patch_size") or 1
    token_side = scale * (patch if isinstance(patch, int) else patch[-1])
    multiple = math.lcm(_USUAL_SCALE, token_side)

    def side(name: str, usual: int) -> int:
        stated = default(name) or _attribute(made, f"default_{name}")
        stated = stated or scale * _first_number([config.get(f"sample_{name}")])
        return max(1, int(stated or usual) // multiple) * multiple

    own_rate = _attribute(made, "fps")
    lengths = _lengths(made, config, own_rate)
    frames = default(*_FRAMES) or _attribute(made, "default_num_frames")
    canvas = getattr(made, "config", {})  # MiniMax-H3's gives an area
    height = canvas.get("canvas_short_edge", _USUAL_HEIGHT)
    width = canvas.get("canvas_max_pixels", _USUAL_WIDTH * height) // height
    has_sound = bool(parts.keys() & {"audio_vae", "vocoder", "sound_tokenizer"})
    heads = config.get("num_attention_heads"), config.get("attention_head_dim")
    token_width = _first_number(heads[:1]) * _first_number(heads[1:]) or _USUAL_TOKEN_WIDTH
    return replace(
        of_images,
        defaults=replace(
            of_images.defaults,
            width=side("width", width),
            height=side("height", height),
            frames=lengths.nearest(int(frames or config.get("sample_frames") or _USUAL_FRAMES)),
            fps=float(default(*_RATES) or own_rate or _USUAL_FPS),
        ),
        size_multiple=multiple,
        tasks=("video",),
        video=VideoTraits(
            lengths=lengths,
            latent_side=scale,
            token_side=token_side,
            values_a_token=int(token_width) * TOKEN_TENSORS * (1 + of_images.runs_negative),
            values_a_frame_pixel=_VALUES_A_FRAME_PIXEL,
            values_a_video_pixel=_VALUES_A_VIDEO_PIXEL,
            has_sound=has_sound,
            has_fixed_fps=has_sound and not taken.keys() & _RATES,
        ),
    )


def _lengths(made: Any, config: Any, rate: int) -> Lengths:
    if only := config.get("video_length"):  # it has learnt a place for each frame
        return Lengths(only, 1, only)
    if chunk := _attribute(made, "vae_frames_per_chunk"):  # as MiniMax-H3 has them
        any_length = Lengths(_attribute(made, "vae_latents_per_chunk"), chunk)
        shortest, longest = (rate * _attribute(made, f"{end}_duration") for end in ("min", "max"))
        return Lengths(any_length.longest(shortest + chunk - 1), chunk, any_length.longest(longest))
    step = _attribute(
        made,
        *("vae_scale_factor_temporal", "vae_temporal_compression_ratio"),
        "vae_temporal_scale_factor",
    )
    return Lengths(1, step or 1)


def _attribute(made: Any, *names: str) -> int:
    return int(_first_number(getattr(made, each, None) for each in names))


def _first_number(values: Any) -> float:
    return next((each for each in values if isinstance(each, int | float)), 0)
