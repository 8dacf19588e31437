"""What a block of AUTOMATIC1111's or Forge's parameters means as a request's fields."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import PureWindowsPath
from typing import Any, TypeVar

from warmkiln.cli.infotext import Infotext
from warmkiln.cli.request_values import number, whole_number
from warmkiln.errors import InvalidArgumentError, quoted
from warmkiln.v1.inference_pb2 import Model

T = TypeVar("T")
# The clip skip there that means clip_skip = 0 here, for the families that count layers.
_USUAL_CLIP_SKIP = {"stable-diffusion": 1, "stable-diffusion-xl": 2}
_TAKE_WEIGHTS = "stable-diffusion", "stable-diffusion-xl", "stable-cascade"
_DISTILLED = "flux", "flux-kontext", "flux2"  # their guidance_scale is Forge's Distilled CFG Scale
_GUIDED_FROM_ZERO = "z-image", "krea2"  # their guidance_scale is the CFG scale less 1
_LEAST_Z_IMAGE_CFG = 2
_USUAL_HIRES_STRENGTH = 0.7  # there
_ONLY_A_RECORD = re.compile(r".*hash(es)?|version|user|created date|batch (size|pos)")
_AS_HERE = re.compile(r"emphasis: original|hires upscaler: lanczos|hires .*: use same .*")
_HINTS = {
    "denoising strength": "it needs --init-image",
    "mask blur": "it needs --mask-image",
    "hires upscaler": "the server has none of that name, so Lanczos enlarges it",
    "vae": "the server has none of that name for this model",
}
_BUILT_IN_UPSCALERS = {  # the names there of files that it downloads
    "R-ESRGAN 4x+": "RealESRGAN_x4plus",
    "R-ESRGAN 4x+ Anime6B": "RealESRGAN_x4plus_anime_6B",
    "R-ESRGAN 2x+": "RealESRGAN_x2plus",
}
_LORA_TAG = re.compile(r"<(?:lora|lyco):[^<>]*>", re.IGNORECASE)


class _Unread:
    """A block's settings. Those that nothing has taken are named to the user."""

    def __init__(self, block: Infotext) -> None:
        self._given = block.settings
        self._taken: set[str] = set()

    def peek(self, name: str) -> str:
        values = [value for each, value in self._given if each.lower() == name.lower()]
        if values[1:]:
            raise InvalidArgumentError(
                f"--parameters has {name} twice: give it one picture's parameters"
            )
        return values[0] if values else ""

    def take(self, name: str) -> str:
        self._taken.add(name.lower())
        return self.peek(name)

    def take_as(self, name: str, kind: Callable[[str, str], T]) -> T | None:
        value = self.take(name)
        return kind(f"in --parameters, {name}", value) if value else None

    def left(self) -> list[str]:
        return [
            quoted(f"{name}: {value}" if value else name, 200)
            + (f" ({_HINTS[name.lower()]})" if name.lower() in _HINTS else "")
            for name, value in self._given
            if name.lower() not in self._taken
            and not _ONLY_A_RECORD.fullmatch(name.lower())
            and not _AS_HERE.fullmatch(f"{name}: {value}".lower())
        ]


def model_named_in(block: Infotext) -> str:
    return _Unread(block).peek("Model")


def passes_in(block: Infotext) -> set[str]:
    """The fields of those after the first."""
    marks = {"Hires upscale": "hires", "Hires resize": "hires", "Refiner": "refiner"}
    return {field for name, field in marks.items() if _Unread(block).peek(name)}


def fields_of(
    block: Infotext,
    model: Model,
    flags: Mapping[str, Any],
    most_steps: int,
    upscalers: Sequence[str] = (),
) -> tuple[dict[str, Any], list[str]]:
    """The fields, and the settings that they do not cover. `flags` are the fields that will win."""
    settings = _Unread(block)
    width, height = settings.take_as("Size", _size) or (None, None)
    seed = settings.take_as("Seed", whole_number)
    fields = {
        "prompt": _LORA_TAG.sub("", block.prompt) if "loras" in flags else block.prompt,
        "negative_prompt": block.negative_prompt,
        "prompt_syntax": "a1111" if model.family in _TAKE_WEIGHTS else None,
        # A block leaves these out to say that there was none.
        "skip_defaults": ["negative_prompt", "clip_skip"],
        "model": settings.take("Model"),
        "width": width,
        "height": height,
        "seed": None if seed == -1 else seed,
        "steps": settings.take_as("Steps", whole_number),
        "scheduler": _scheduler(settings),
        "guidance_scale": _guidance(settings, model.family),
        "flow_shift": settings.take_as("Shift", number),
        "clip_skip": _clip_skip(settings, model.family),
        "vae": _vae(settings, model),
        "refiner": _refiner(settings),
    }
    if "hires" in passes_in(block):
        fields["hires"] = _hires(settings, flags, most_steps) | _upscaler(settings, upscalers)
    elif "init_image" in flags:
        fields["strength"] = settings.take_as("Denoising strength", number)
    if "mask_image" in flags:
        fields["mask_blur"] = settings.take_as("Mask blur", whole_number)
    return fields, settings.left()


def _size(name: str, text: str) -> tuple[int, int]:
    if not (match := re.fullmatch(r"([0-9]{1,9}) ?[xX×] ?([0-9]{1,9})", text)):
        raise InvalidArgumentError(f"{name} is {quoted(text)}, and must be such as 512x768")
    return int(match[1]), int(match[2])


def _scheduler(settings: _Unread) -> str:
    """The server knows their names."""
    sampler = settings.take("Sampler")
    if sampler in ("", "Undefined"):  # as Civitai writes it
        return ""
    schedule = settings.take("Schedule type")
    return sampler if sampler.lower().endswith(schedule.lower()) else f"{sampler} {schedule}"


def _guidance(settings: _Unread, family: str) -> float | None:
    if settings.peek("Hires CFG Scale") == settings.peek("CFG scale"):
        settings.take("Hires CFG Scale")
    if family in _DISTILLED and (settings.peek("Distilled CFG Scale") or _is_unguided(settings)):
        if _is_unguided(settings):
            settings.take("CFG scale")
        return settings.take_as("Distilled CFG Scale", number)
    scale = settings.take_as("CFG scale", number)
    if family == "z-image" and scale is not None and 1 < scale <= _LEAST_Z_IMAGE_CFG:
        raise InvalidArgumentError(
            f"--parameters has CFG scale {scale:g}, and Z-Image is guided only above "
            f"{_LEAST_Z_IMAGE_CFG}: make it 1, or more than that"
        )
    return max(0, scale - 1) if scale is not None and family in _GUIDED_FROM_ZERO else scale


def _is_unguided(settings: _Unread) -> bool:
    return settings.peek("CFG scale") in ("1", "1.0")


def _clip_skip(settings: _Unread, family: str) -> int | None:
    if family not in _USUAL_CLIP_SKIP:
        return None
    return max(0, (settings.take_as("Clip skip", whole_number) or 0) - _USUAL_CLIP_SKIP[family])


def _vae(settings: _Unread, model: Model) -> str:
    file = PureWindowsPath(settings.peek("VAE"))
    name = next((each for each in (file.name, file.stem) if each in model.vaes), "")
    if name:
        settings.take("VAE")
    return name


def _upscaler(settings: _Unread, names: Sequence[str]) -> dict[str, str]:
    given = settings.peek("Hires upscaler")
    if (name := _BUILT_IN_UPSCALERS.get(given, given)) not in names:
        return {}
    settings.take("Hires upscaler")
    return {"upscaler": name}


def _refiner(settings: _Unread) -> dict[str, Any] | None:
    if not (title := settings.take("Refiner")):
        return None
    name = re.sub(r" \[[0-9a-f]{8,12}\]$", "", title)
    return {"model": name, "start": settings.take_as("Refiner switch at", number)}


def _hires(settings: _Unread, flags: Mapping[str, Any], most_steps: int) -> dict[str, Any]:
    scale = settings.take_as("Hires upscale", number)
    size = settings.take_as("Hires resize", _size)
    hires: dict[str, Any] = (
        {"width": size[0], "height": size[1]} if size and any(size) else {"scale": scale}
    )
    hires["strength"] = settings.take_as("Denoising strength", number) or _USUAL_HIRES_STRENGTH
    strength = flags.get("hires", {}).get("strength") or hires["strength"]
    first = flags.get("steps") or settings.take_as("Steps", whole_number)
    # There, the second pass runs all of its steps. Here it runs the share that is its strength.
    if (runs := settings.take_as("Hires steps", whole_number) or first) and strength > 0:
        hires["steps"] = math.ceil(min(runs / strength, most_steps))
    return hires
