"""OpenAI's request for images, with what a video's shares, and what it means to the service."""

import argparse
import json
from abc import abstractmethod
from collections.abc import Mapping
from contextlib import suppress
from typing import Annotated, Any, Literal, Self, TypeVar, cast

from pydantic import BaseModel, BeforeValidator, Field, TypeAdapter, ValidationError

from warmkiln import calls
from warmkiln.cli import arguments
from warmkiln.errors import InvalidArgumentError, quoted, suggestion
from warmkiln.messages import message
from warmkiln.v1.inference_pb2 import GenerateRequest, GenerateStreamRequest, Model
from warmkiln_service.gateway.pictures import Picture

T = TypeVar("T")
MAX_ITEMS = 64  # of a list. The service has lower limits of its own.
_RANDOM_SEED = -1  # as in AUTOMATIC1111
PICTURES = "image", "images", "mask"
IGNORED = "user", "safety_identifier"
LITELLMS_OWN = "extra_headers", "extra_query"  # options that it writes into the body
_WITHOUT_EFFECT = (
    *("quality", "complexity", "style", "moderation", "input_fidelity", "output_compression"),
    *("store", "previous_request_id", "encrypted_edit_state"),
    *("frame_count", "frame_duration_ms", "svg"),  # for formats that are refused
    *LITELLMS_OWN,
)
_SCALE_OR_SWITCH = TypeAdapter[float | bool](float | bool)
_ASKS_NOTHING: tuple[object, ...] = "auto", "", "false", {}


def _listed(value: object) -> object:
    """A form has only text."""
    return [each.strip() for each in value.split(",", 16)] if isinstance(value, str) else value


def _from_json(value: object) -> object:
    """A form may have a list or an object as JSON text."""
    if isinstance(value, str) and value.startswith(("[", "{")):
        with suppress(ValueError, RecursionError):  # a name may begin so too
            return json.loads(value)
    return value


def _as_a_list(value: object) -> object:
    """One item may stand alone."""
    value = _from_json(value)
    return value if isinstance(value, list) else [value]


def _as_hires(value: object) -> object:
    """A scale may stand alone, and true means the usual one."""
    if isinstance(value := _from_json(value), dict):
        return value
    if (plain := _SCALE_OR_SWITCH.validate_python(value)) is True:
        return {}
    return {"scale": plain} if plain else None


def _as_upscale(value: object) -> object:
    return _named(_from_json(value)) if value else None


def _named(value: object) -> object:
    return {"name": value} if isinstance(value, str) else value


Several = Annotated[list[T], Field(max_length=MAX_ITEMS), BeforeValidator(_as_a_list)]


class LoraParameter(BaseModel, extra="forbid"):
    name: str
    scale: float | None = None
    text_encoder_scale: float | None = None
    expert: str | None = None


class PictureParameter(BaseModel, extra="forbid"):
    name: str
    image: Picture
    scale: float | None = None


class ControlParameter(PictureParameter):
    start: float | None = None
    end: float | None = None
    mode: str | None = None


class HiresParameter(BaseModel, extra="forbid"):
    scale: float | None = None
    width: int | None = None
    height: int | None = None
    steps: int | None = None
    strength: float | None = None
    upscaler: str | None = None


class UpscaleParameter(BaseModel, extra="forbid"):
    name: str
    scale: float | None = None


class Extras(BaseModel):
    """GenerateRequest's own fields. An image is a Picture: the client reads a text as a path."""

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
    hires: Annotated[HiresParameter | None, BeforeValidator(_as_hires)] = None
    upscale: Annotated[UpscaleParameter | None, BeforeValidator(_as_upscale)] = None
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
    loras: Several[Annotated[LoraParameter, BeforeValidator(_named)]] | None = None
    controls: Several[ControlParameter] | None = None
    image_prompts: Several[PictureParameter] | None = None
    skip_defaults: Annotated[list[str], Field(max_length=16), BeforeValidator(_listed)] | None = (
        None
    )


class MediaRequest(Extras, extra="allow"):
    """For images or for a video."""

    prompt: str
    model: str = ""
    n: int = Field(default=1, ge=1, lt=2**31)
    size: str = "auto"
    num_inference_steps: int | None = None  # diffusers' name for steps

    @classmethod
    def _validated(cls, given: Mapping[str, Any]) -> Self:
        try:
            request = cls.model_validate({k: v for k, v in given.items() if v is not None})
        except ValidationError as error:
            raise _first_of(error, given) from None
        if len({request.steps, request.num_inference_steps} - {None}) > 1:
            raise InvalidArgumentError(
                "steps and num_inference_steps are the same: send one", field="num_inference_steps"
            )
        return request

    @property
    @abstractmethod
    def pictures(self) -> list[bytes]: ...

    @property
    @abstractmethod
    def pictures_name(self) -> str: ...

    @property
    def steps_name(self) -> str:
        return "steps" if self.num_inference_steps is None else "num_inference_steps"

    def warnings(self) -> list[str]:
        others = {name: e for name, e in (self.model_extra or {}).items() if e is not False}
        unused = (name for name in _WITHOUT_EFFECT if others.get(name, "") not in _ASKS_NOTHING)
        return [f"{name} has no effect here" for name in unused]

    def _shared_options(self) -> dict[str, Any]:
        try:
            width, height = (0, 0) if self.size == "auto" else arguments.size(self.size)
        except argparse.ArgumentTypeError as error:
            raise InvalidArgumentError(f"size: {error}", field="size") from None
        options = self.model_dump(include={"model", *Extras.model_fields})
        options |= {"width": width, "height": height, "batch_size": self.n}
        options["steps"] = getattr(self, self.steps_name)
        options["seed"] = None if self.seed == _RANDOM_SEED else self.seed
        return options


class ImageRequest(MediaRequest):
    response_format: Literal["b64_json", "url"] = "b64_json"
    output_format: Literal["png", "jpeg", "webp"] = "png"
    background: Literal["auto", "opaque"] = "auto"
    stream: bool = False
    partial_images: int = Field(default=0, ge=0, le=3)
    image: Several[Picture] | None = None
    images: Several[Picture] | None = None  # OpenAI's name for it in JSON
    mask: Picture | None = None

    @classmethod
    def read(cls, given: Mapping[str, Any], *, is_an_edit: bool) -> Self:
        known = [*cls.model_fields, *IGNORED, *_WITHOUT_EFFECT]
        for name, value in given.items():
            if name not in (*known, "markup"):
                hint = suggestion(name, known)
                raise InvalidArgumentError(f"unknown parameter {quoted(name)}; {hint}")
            if name == "markup" and value is not None:
                raise InvalidArgumentError("no model here reads markup: use mask", field=name)
            if name in PICTURES and value is not None and not is_an_edit:
                raise InvalidArgumentError(f"{name} is for POST /v1/images/edits", field=name)
        request = cls._validated(given)
        request._check(is_an_edit)
        return request

    def _check(self, is_an_edit: bool) -> None:
        if self.image and self.images:
            raise InvalidArgumentError("image and images are the same: send one", field="images")
        if is_an_edit and not self.pictures:
            raise InvalidArgumentError(
                "this server keeps no earlier picture: send each as a file named `image`, or in "
                '`images` as {"image_url": "data:image/png;base64,..."}',
                field=self.pictures_name,
            )

    @property
    def pictures(self) -> list[bytes]:
        return self.image or self.images or []

    @property
    def pictures_name(self) -> str:
        return "image" if self.image or self.images is None else "images"

    @property
    def redrawing_name(self) -> str:
        """The parameter that asks for the first picture to be redrawn, if one does."""
        names = "mask", "strength", "mask_reading"
        return next((name for name in names if getattr(self, name) is not None), "")

    def ways_to_edit(self, model: Model | None) -> tuple[bool, ...]:
        """Whether the first picture is redrawn or is a reference, in the order to try."""
        if self.redrawing_name or len(self.pictures) != 1:
            return (bool(self.redrawing_name),)
        # If a model that is not described takes no references, it says so at once.
        return (not model.max_reference_images,) if model else (False, True)

    def warnings(self) -> list[str]:
        warnings = super().warnings()
        if self.partial_images > 0 and not self.stream:
            warnings.append("partial_images has no effect without stream")
        return warnings

    def request(self, *, redraws: bool) -> GenerateStreamRequest:
        previews = int(self.stream and self.partial_images > 0)
        return calls.generate_request(self.prompt, previews, self._options(redraws))

    def job_request(self, *, redraws: bool) -> GenerateRequest:
        """It picks no seed, which would make a repeat another request."""
        return message(GenerateRequest, {"prompt": self.prompt, **self._options(redraws)})

    def _options(self, redraws: bool) -> calls.GenerateOptions:
        """If it `redraws`, that is the first picture. All others are references."""
        options = self._shared_options()
        options |= {"image_format": self.output_format, "reference_images": self.pictures}
        if redraws and self.pictures:
            options["init_image"], *options["reference_images"] = self.pictures
            options |= {"mask_image": self.mask, "mask_reading": self.mask_reading or "transparent"}
        return cast(calls.GenerateOptions, options)


def _first_of(errors: ValidationError, given: Mapping[str, Any]) -> InvalidArgumentError:
    error = errors.errors(include_input=False)[0]
    name, *inner = error["loc"]
    # For a value that may be of two types, pydantic adds the type's name.
    steps = [] if inner == ["float"] else inner
    if name == "image" and not isinstance(given["image"], list):
        steps = []
    path = str(name) + "".join(f"[{e}]" if isinstance(e, int) else f".{e[:80]}" for e in steps)
    causes = {"extra_forbidden": "unknown parameter", "model_type": "it must be an object"}
    cause = error.get("ctx", {}).get("error") or causes.get(error["type"], error["msg"].lower())
    return InvalidArgumentError(f"{path}: {cause}", field=path)
