"""OpenAI's request for images, and what it means to the service."""

import argparse
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal, cast

from pydantic import BaseModel, BeforeValidator, Field, ValidationError

from warmkiln import calls
from warmkiln.cli import arguments
from warmkiln.errors import InvalidArgumentError, quoted, suggestion
from warmkiln.v1.inference_pb2 import GenerateStreamRequest

_WITHOUT_EFFECT = "quality", "style", "moderation", "input_fidelity", "output_compression"


def _listed(value: object) -> object:
    """A form has only text."""
    return [each.strip() for each in value.split(",", 16)] if isinstance(value, str) else value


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
    step_cache_threshold: float | None = None
    prompt_syntax: str | None = None
    strength: float | None = None
    hires: float | bool | None = None
    refiner: str | None = None
    vae: str | None = None
    clip_skip: int | None = None
    prior_steps: int | None = None
    keep_unmasked: bool | None = None
    mask_blur: int | None = None
    mask_reading: str | None = None
    png_text: bool | None = None
    timestep_spacing: str | None = None
    flow_shift: float | None = None
    guidance_rescale: float | None = None
    skip_defaults: Annotated[list[str], Field(max_length=16), BeforeValidator(_listed)] | None = (
        None
    )


class ImageRequest(Extras):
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
    safety_identifier: str = ""
    quality: str = "auto"
    style: str = "auto"
    moderation: str = "auto"
    input_fidelity: str = "auto"
    output_compression: int | None = None

    @classmethod
    def read(cls, given: Mapping[str, Any]) -> "ImageRequest":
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
        unstreamed = ["partial_images has no effect without stream"] * (
            self.partial_images > 0 and not self.stream
        )
        return [*(f"{name} has no effect here" for name in ignored), *unstreamed]

    def request(
        self,
        image: bytes | None = None,
        mask: bytes | None = None,
        references: Sequence[bytes] = (),
    ) -> GenerateStreamRequest:
        try:
            width, height = (0, 0) if self.size == "auto" else arguments.size(self.size)
        except argparse.ArgumentTypeError as error:
            raise InvalidArgumentError(f"size: {error}", field="size") from None
        options = self.model_dump(include={"model", *Extras.model_fields})
        options |= {"width": width, "height": height, "batch_size": self.n}
        options |= {"image_format": self.output_format, "init_image": image, "mask_image": mask}
        options["reference_images"] = references
        options["mask_reading"] = self.mask_reading or ("transparent" if image else None)
        previews = int(self.stream and self.partial_images > 0)
        return calls.generate_request(self.prompt, previews, cast(calls.GenerateOptions, options))
