"""OpenAI's request for images, and what it means to the service."""

import argparse
import io
from collections.abc import Mapping
from typing import Any, Literal, cast

from PIL import Image, ImageChops, ImageOps
from pydantic import BaseModel, Field, ValidationError

from warmkiln import calls
from warmkiln.cli import arguments
from warmkiln.errors import InvalidArgumentError, quoted, suggestion
from warmkiln.v1.inference_pb2 import GenerateStreamRequest

_WITH_ALPHA = "PNG", "WEBP", "AVIF", "GIF", "TIFF"
_WITHOUT_EFFECT = "quality", "style", "moderation", "input_fidelity", "output_compression"


class Extras(BaseModel):
    """GenerateRequest's own fields. None takes an image: the client would read a text as a path."""

    negative_prompt: str | None = None
    model_hash: str | None = None
    seed: int | None = None
    steps: int | None = None
    guidance_scale: float | None = None
    scheduler: str | None = None
    miss_policy: str | None = None
    deep_cache_interval: int | None = None
    strength: float | None = None
    hires: float | None = None
    refiner: str | None = None
    vae: str | None = None
    clip_skip: int | None = None
    prior_steps: int | None = None


class Order(Extras):
    prompt: str
    model: str = ""
    n: int = Field(default=1, ge=1)
    size: str = "auto"
    response_format: Literal["b64_json", "url"] = "b64_json"
    output_format: Literal["png", "jpeg", "webp"] = "png"
    background: Literal["auto", "opaque"] = "auto"
    stream: bool = False
    partial_images: int = Field(default=0, ge=0, le=3)
    user: str = ""
    quality: str = "auto"
    style: str = "auto"
    moderation: str = "auto"
    input_fidelity: str = "auto"
    output_compression: int | None = None

    @classmethod
    def read(cls, given: Mapping[str, Any]) -> "Order":
        for name in given:
            if name not in cls.model_fields:
                hint = suggestion(name, cls.model_fields)
                raise InvalidArgumentError(f"unknown parameter {quoted(name)}; {hint}")
        try:
            return cls.model_validate({k: v for k, v in given.items() if v is not None})
        except ValidationError as error:
            first = error.errors()[0]
            name = str(first["loc"][0])
            raise InvalidArgumentError(f"{name}: {first['msg'].lower()}", field=name) from None

    def warnings(self) -> list[str]:
        ignored = (name for name in _WITHOUT_EFFECT if getattr(self, name) not in (None, "auto"))
        return [f"{name} has no effect here" for name in ignored]

    def request(self, image: bytes | None, mask: bytes | None) -> GenerateStreamRequest:
        try:
            width, height = (0, 0) if self.size == "auto" else arguments.size(self.size)
        except argparse.ArgumentTypeError as error:
            raise InvalidArgumentError(f"size: {error}", field="size") from None
        options = self.model_dump(include={"model", *Extras.model_fields})
        options |= {"width": width, "height": height, "batch_size": self.n}
        options |= {"image_format": self.output_format, "init_image": image, "mask_image": mask}
        previews = int(self.stream and self.partial_images > 0)
        return calls.generate_request(self.prompt, previews, cast(calls.GenerateOptions, options))


def holes_in(file: bytes, max_pixels: int) -> bytes | None:
    """OpenAI repaints what is transparent, and the service what is white. None if nothing is."""
    try:
        image = Image.open(io.BytesIO(file), formats=_WITH_ALPHA)
        if not image.has_transparency_data or image.width * image.height > max_pixels:
            return None
        holes = ImageChops.invert(ImageOps.exif_transpose(image).convert("RGBA").getchannel("A"))
    except Exception:  # noqa: BLE001 - the service gets the file, and says what is wrong with it
        return None
    holes.info.clear()
    holes.save(mask := io.BytesIO(), "png", compress_level=1)
    return mask.getvalue() if holes.getbbox() else None
