"""The flags that `generate` and `compile` share: all beyond plain text to image."""

import argparse
import os
import re
from collections.abc import Collection
from pathlib import Path

from warmkiln.calls import Fields, GenerateOptions
from warmkiln.cli import arguments
from warmkiln.cli.arguments import NUMBER
from warmkiln.errors import InvalidArgumentError, quoted


def add_flags(parser: arguments.Parser) -> None:
    add = parser.add_argument_group("LoRAs, input images and further passes").add_argument
    add(
        "--lora",
        type=_lora,
        action="append",
        metavar="NAME[:SCALE]",
        help="or NAME:TEXT_ENCODER_SCALE:SCALE, and then ,expert=high_noise or low_noise or both; "
        "repeat it for more",
    )
    add(
        "--init-image",
        type=Path,
        metavar="FILE",
        help="the image to start from, or a video's first frame",
    )
    add("--last-image", type=Path, metavar="FILE", help="a video's last frame")
    add("--mask-image", type=Path, metavar="FILE", help="white is repainted")
    add(
        "--reference-image",
        type=Path,
        action="append",
        metavar="FILE",
        help="a picture for a model that edits; repeat it for more",
    )
    add("--mask-reading", choices=("white", "transparent"), help="for a mask with transparency")
    add("--mask-blur", type=int, metavar="N", help="feather the seam by this many pixels")
    add(
        "--keep-unmasked",
        action=argparse.BooleanOptionalAction,
        help="keep the input's own pixels outside the mask (default: yes)",
    )
    add("--strength", type=float, metavar="X", help="how much of the image to redraw, up to 1")
    add(
        "--control",
        type=_control,
        action="append",
        metavar="NAME=FILE[:SCALE]",
        help="a ControlNet and its picture, and then any of ,mode=pose ,start=0.1 ,end=0.8; "
        "repeat it for more",
    )
    add(
        "--image-prompt",
        type=_picture,
        action="append",
        metavar="NAME=FILE[:SCALE]",
        help="an IP-Adapter and its picture; repeat it for more",
    )
    add("--prompt-syntax", choices=("a1111", "literal"), help="default: by each prompt's marks")
    add("--hires", type=_hires, metavar="SCALE|WxH", help="a second pass, such as 1.5 or 1024x768")
    add("--hires-steps", type=arguments.count, metavar="N", help="default: as the first pass")
    add("--hires-strength", type=float, metavar="X", help="default: 0.5")
    add("--hires-upscaler", metavar="NAME", help="default: a Lanczos filter")
    add("--upscale", type=_upscale, metavar="NAME[:SCALE]", help="an upscaler for the results")
    add("--refiner", metavar="MODEL", help="an SDXL model that does the last steps")
    add("--refiner-start", type=float, metavar="X", help="when it takes over (default: 0.8)")
    add("--vae", metavar="NAME", help="in place of the model's")
    add("--clip-skip", type=int, metavar="N", help="as diffusers counts")
    add("--prior-steps", type=arguments.count, metavar="N", help="Kandinsky and Stable Cascade")


def options(given: argparse.Namespace, has_passes: Collection[str] = ()) -> GenerateOptions:
    """`has_passes` may name hires and the refiner, if something other than a flag asks for them."""
    for name in ("hires_steps", "hires_strength", "hires_upscaler", "refiner_start"):
        main = name.partition("_")[0]
        if getattr(given, name) is not None and not (getattr(given, main) or main in has_passes):
            raise InvalidArgumentError(f"--{name.replace('_', '-')} needs --{main}")
    hires = (given.hires or {}) | {"steps": given.hires_steps, "strength": given.hires_strength}
    hires["upscaler"] = given.hires_upscaler
    refiner = {"model": given.refiner, "start": given.refiner_start}
    return GenerateOptions(
        loras=given.lora,
        init_image=given.init_image,
        last_image=given.last_image,
        mask_image=given.mask_image,
        reference_images=given.reference_image,
        mask_reading=given.mask_reading,
        mask_blur=given.mask_blur,
        keep_unmasked=given.keep_unmasked,
        strength=given.strength,
        controls=given.control,
        image_prompts=given.image_prompt,
        prompt_syntax=given.prompt_syntax,
        hires=hires if given.hires or "hires" in has_passes else None,
        refiner=refiner if given.refiner or "refiner" in has_passes else None,
        upscale=given.upscale,
        vae=given.vae,
        clip_skip=given.clip_skip,
        prior_steps=given.prior_steps,
    )


def _lora(text: str) -> Fields:
    named, *experts = re.split(r", ?expert=", text.strip(), maxsplit=1)
    match = re.fullmatch(rf"([^:]+)(?::({NUMBER}))?(?::({NUMBER}))?", named)
    if not match:
        raise argparse.ArgumentTypeError(f"{quoted(text)} is not NAME or NAME:SCALE")
    scales = [float(each) for each in match.groups()[1:] if each] or [1.0]
    lora = {"name": match[1], "scale": scales[-1], "text_encoder_scale": scales[0]}
    return lora | {"expert": experts[0] if experts else None}


def _upscale(text: str) -> Fields:
    match = re.fullmatch(rf"(.+?)(?::({NUMBER}))?", text.strip())
    if not match:
        raise argparse.ArgumentTypeError(f"{quoted(text)} is not NAME or NAME:SCALE")
    return {"name": match[1], "scale": float(match[2]) if match[2] else None}


def _control(text: str) -> Fields:
    picture, *rest = re.split(r", ?(mode|start|end)=", text)
    settings: dict[str, object] = {}
    for name, value in zip(rest[::2], rest[1::2], strict=True):
        if name != "mode" and not re.fullmatch(NUMBER, value.strip()):
            raise argparse.ArgumentTypeError(f"{name} is {quoted(value)}, and must be such as 0.5")
        settings[name] = value if name == "mode" else float(value)
    return {**_picture(picture), **settings}


def _picture(text: str) -> Fields:
    match = re.fullmatch(rf"([^=]+)=(.+?)(?::({NUMBER}))?", text)
    if not match:
        raise argparse.ArgumentTypeError(f"{quoted(text)} is not NAME=FILE or NAME=FILE:SCALE")
    file = os.path.expanduser(match[2])  # noqa: PTH111 - the shell does not, after the =
    return {"name": match[1], "image": file, "scale": float(match[3] or 1)}


def _hires(text: str) -> Fields:
    if re.fullmatch(NUMBER, text := text.strip()) and float(text):
        return {"scale": float(text)}
    return dict(zip(("width", "height"), arguments.size(text), strict=True))
