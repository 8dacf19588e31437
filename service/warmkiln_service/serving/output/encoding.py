"""Pictures as files."""

import io
import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from PIL import Image, PngImagePlugin

from warmkiln_service.pipeline.images.pictures import Pixels
from warmkiln_service.serving.output.png import write_png

Format = Literal["png", "jpeg", "webp"]
PARAMETERS_VERSION = 1
_QUALITY = 95


@dataclass(frozen=True)
class EncodedImage:
    data: bytes
    mime_type: str
    width: int
    height: int
    seed: int
    blocked: bool | None = None  # by the safety checker, if one ran


def encode(
    pixels: Pixels,
    image_format: Format,
    seed: int,
    parameters: Mapping[str, Any] | None = None,
    cfg_scale: float = 1,
) -> EncodedImage:
    if image_format == "png":
        text = _text({**parameters, "seed": seed}, cfg_scale) if parameters else None
        data = write_png(pixels, text)
    else:
        image = Image.fromarray(pixels)
        if image.mode == "RGBA" and image_format == "jpeg":  # which has no transparency
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert(
                "RGB"
            )
        image.save(file := io.BytesIO(), image_format, quality=_QUALITY)
        data = file.getvalue()
    height, width, _ = pixels.shape
    return EncodedImage(data, f"image/{image_format}", width, height, seed)


def _text(parameters: Mapping[str, Any], cfg_scale: float) -> PngImagePlugin.PngInfo:
    text = PngImagePlugin.PngInfo()
    text.add_text("parameters", _as_galleries_read_it(parameters, cfg_scale))
    text.add_text("warmkiln", json.dumps({"version": PARAMETERS_VERSION, "request": parameters}))
    return text


def _as_galleries_read_it(given: Mapping[str, Any], cfg_scale: float) -> str:
    """AUTOMATIC1111's layout. A prompt is kept to one line, so that it cannot pass for settings."""
    tags = (f"<lora:{each['name']}:{each['scale']:g}>" for each in given.get("loras", ()))
    model = given["model"]
    settings = {
        "Steps": given["steps"],
        "Sampler": given["scheduler"],
        "CFG scale": f"{cfg_scale:g}",
        "Seed": given["seed"],
        "Size": f"{given['width']}x{given['height']}",
        "Model hash": given["model_hash"][:10],
        "Model": json.dumps(model) if {*model} & {*",:"} else model,
    }
    lines = [" ".join([given["prompt"], *tags])]
    lines += [f"Negative prompt: {given['negative_prompt']}"] if "negative_prompt" in given else []
    lines.append(", ".join(f"{name}: {value}" for name, value in settings.items()))
    return "\n".join(" ".join(line.replace("\0", " ").split()) for line in lines)
