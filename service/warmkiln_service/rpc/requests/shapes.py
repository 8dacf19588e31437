"""Sizes, from what a caller gave and the model's defaults."""

import math
from dataclasses import replace

from warmkiln.errors import InvalidArgumentError
from warmkiln.v1 import engine_pb2
from warmkiln.v1 import inference_pb2 as pb
from warmkiln_service.config.settings import Settings
from warmkiln_service.pipeline.components.unets import UNET_DENOISER
from warmkiln_service.pipeline.model import Model
from warmkiln_service.pipeline.shape import Shape
from warmkiln_service.pipeline.step_caches import deep_cache
from warmkiln_service.rpc.requests import videos
from warmkiln_service.rpc.requests.checks import check_multiple, check_range, nearest_multiple

Size = tuple[int, int]
MAX_HIRES_SCALE = 8
_USUAL_HIRES_SCALE = 2.0


def read_shape(model: Model, given: engine_pb2.Shape, limits: Settings) -> Shape:
    width, height = given.width or model.defaults.width, given.height or model.defaults.height
    check_size(model, (width, height), limits)
    piece = model.prompts.piece_length
    batch_size = given.batch_size or 1
    tokens = given.prompt_tokens or piece
    check_range("batch_size", batch_size, 1, limits.max_batch_size)
    most = piece if model.prompts.is_fixed else max(piece, limits.max_prompt_tokens)
    check_multiple("prompt_tokens", tokens, piece, most)
    guided = (
        given.guided
        if given.HasField("guided")
        else model.defaults.guidance_scale > model.traits.guided_above
    )
    has_a_unet = model.family.denoiser is UNET_DENOISER
    if given.deep_cache and not (has_a_unet and deep_cache.suits(model.parts["unet"].config)):
        raise InvalidArgumentError(
            f"DeepCache cannot be used with the kind of denoiser that {model.name} has: "
            "leave deep_cache_interval unset",
            field="deep_cache_interval",
        )
    guided = guided and model.traits.runs_negative
    shape = Shape(
        width=width,
        height=height,
        batch_size=batch_size,
        guided=guided,
        prompt_tokens=tokens,
        deep_cache=given.deep_cache,
    )
    shape = replace(shape, frames=videos.read_frames(model, given.frames, shape, limits))
    videos.check_memory(model, shape)
    return shape


def shape_message(shape: Shape) -> engine_pb2.Shape:
    return engine_pb2.Shape(
        width=shape.width,
        height=shape.height,
        batch_size=shape.batch_size,
        guided=shape.guided,
        prompt_tokens=shape.prompt_tokens,
        deep_cache=shape.deep_cache,
        frames=shape.frames,
    )


def check_size(model: Model, size: Size, limits: Settings) -> None:
    (width, height) = size
    multiple = model.traits.size_multiple
    longest = min(limits.max_side, model.traits.longest_side or limits.max_side)
    check_multiple("width", width, multiple, longest)
    check_multiple("height", height, multiple, longest)
    if width * height > limits.max_pixels:
        raise InvalidArgumentError(
            f"width x height is {width}x{height}, over the limit of {limits.max_pixels} "
            f"pixels; the nearest valid size is {_text(_fitted(model, size, limits))}",
            field="width" if width >= height else "height",
        )


def following(
    model: Model, given: Size, image: Size, limits: Settings, warnings: list[str]
) -> Size:
    """An unset side comes from the image."""
    if any(given):
        return _in_proportion(model, given, image)
    multiple = model.traits.size_multiple
    width, height = (max(multiple, side // multiple * multiple) for side in image)  # as diffusers
    if (fitted := _fitted(model, (width, height), limits)) != (width, height):
        raise InvalidArgumentError(
            f"init_image is {_text(image)}, which is more than this server draws: shrink it, or "
            f"set width and height; the nearest valid size is {_text(fitted)}",
            field="init_image",
        )
    if (width, height) != image:
        warnings.append(
            f"init_image is {_text(image)}, and was resized to {width}x{height}: "
            f"sides must be multiples of {multiple}"
        )
    return width, height


def of_a_video(model: Model, given: Size, frame: Size) -> Size:
    """In a given frame's proportions, and with no side set, at about the model's usual area."""
    if any(given):
        return _in_proportion(model, given, frame)
    scale = math.sqrt(model.defaults.width * model.defaults.height / math.prod(frame))
    width, height = (nearest_multiple(side * scale, model.traits.size_multiple) for side in frame)
    return width, height


def hires_size(model: Model, first: Size, hires: pb.Hires, warnings: list[str]) -> Size:
    if hires.scale and (hires.width or hires.height):
        raise InvalidArgumentError("give a scale or a size, not both", field="scale")
    if hires.width or hires.height:
        return _in_proportion(model, (hires.width, hires.height), first)
    scale = hires.scale or _USUAL_HIRES_SCALE
    multiple = model.traits.size_multiple
    check_range("scale", scale, 1, MAX_HIRES_SCALE)
    exact = [round(side * scale, 6) for side in first]
    width, height = (nearest_multiple(side, multiple) for side in exact)
    if [width, height] != exact:
        warnings.append(
            f"hires.scale gives {exact[0]:g}x{exact[1]:g}, which was rounded to {width}x{height}, "
            f"the nearest multiples of {multiple}"
        )
    return width, height


def _in_proportion(model: Model, given: Size, like: Size) -> Size:
    multiple = model.traits.size_multiple
    return (
        given[0] or nearest_multiple(given[1] * like[0] / like[1], multiple),
        given[1] or nearest_multiple(given[0] * like[1] / like[0], multiple),
    )


def _fitted(model: Model, size: Size, limits: Settings) -> Size:
    longest = min(limits.max_side, model.traits.longest_side or limits.max_side)
    shrink = min(1, math.sqrt(limits.max_pixels / math.prod(size)), longest / max(size))
    multiple = model.traits.size_multiple
    width, height = (max(1, int(side * shrink / multiple)) * multiple for side in size)
    return width, height


def _text(size: Size) -> str:
    return f"{size[0]}x{size[1]}"
