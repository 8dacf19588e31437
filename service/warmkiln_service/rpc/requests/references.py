"""A request's reference images: whether its model takes them, and the size that they suggest."""

import math

from PIL import Image

from warmkiln.errors import InvalidArgumentError
from warmkiln.v1 import inference_pb2 as pb
from warmkiln_service.config.settings import Settings
from warmkiln_service.pipeline.families.base import Task
from warmkiln_service.pipeline.model import Model
from warmkiln_service.pipeline.stages.pipelines import arguments_of
from warmkiln_service.rpc.requests import images
from warmkiln_service.rpc.requests.checks import check_count, nearest_multiple

FIELD = "reference_images"
SHORTEST_SIDE, WIDEST_RATIO = 64, 8  # FLUX.2's own limits
KEPT_SIDE = 2048  # of a square. It is as much as a server draws by default.
_SIDE_MULTIPLE = 32  # Qwen-Image shifts a picture that it edits at any other size


def check_references(request: pb.GenerateRequest, model: Model, task: Task) -> None:
    count = len(request.reference_images)
    most = model.traits.references
    if count and not most:
        has_another_way = "image" in model.traits.tasks
        fix = "send the picture as init_image" if has_another_way else "leave it unset"
        raise InvalidArgumentError(
            f"{model.name} is a {model.family.name} model that takes no {FIELD}: {fix}", field=FIELD
        )
    if count and task != "edit":
        kind = model.family.pipelines.get(task)
        if not (kind and "image_reference" in arguments_of(kind)):
            raise InvalidArgumentError(
                f"{model.name} cannot use {FIELD} together with init_image: send one of them",
                field=FIELD,
            )
        most = 1
    check_count(FIELD, count, most)


def check_prompt(model: Model, field: str, text: str) -> None:
    """A processor would look for a picture in place of such a mark."""
    processor = model.parts.get("processor")
    marks = (getattr(processor, name, None) for name in ("image_token", "video_token"))
    for mark in (each for each in marks if each and each in text):
        raise InvalidArgumentError(
            f"{field} has {mark}, which {model.name} keeps for pictures: remove it", field=field
        )


def reference_from(decoded: images.Decoded, keeps_alpha: bool) -> Image.Image:
    short, long = sorted(decoded.size)
    if short < SHORTEST_SIDE or long > WIDEST_RATIO * short:
        raise InvalidArgumentError(
            "{} is {}x{}: send one whose sides are at least {} pixels, and within {} times each "
            "other".format(decoded.field, *decoded.size, SHORTEST_SIDE, WIDEST_RATIO),
            field=decoded.field,
        )
    if keeps_alpha:
        image = decoded.with_its_transparency()
    else:
        image = decoded.flattened("white", is_photo=True)
    shrink = KEPT_SIDE / math.sqrt(image.width * image.height)
    size = round(image.width * shrink), round(image.height * shrink)
    return images.resized(image, size) if shrink < 1 else image


def fitted_to(
    size: tuple[int, int], pictures: tuple[Image.Image, ...], model: Model, limits: Settings
) -> tuple[Image.Image, ...]:
    """A first picture that has the output's proportions gets its size."""
    if not pictures:
        return ()
    first, *others = pictures
    if images.is_stretched(first.size, size) and size != size_like(model, first.size, limits):
        return pictures
    return images.resized(first, size), *others


def size_like(model: Model, size: tuple[int, ...], limits: Settings) -> tuple[int, int]:
    """With a picture's proportions, and the area of the model's default size."""
    area = model.defaults.width * model.defaults.height
    multiple = model.traits.size_multiple
    scale = math.sqrt(min(area, limits.max_pixels) / math.prod(size))
    if model.traits.enlarges_references:
        unit = math.lcm(multiple, _SIDE_MULTIPLE)
        width, height = (nearest_multiple(side * scale, unit) for side in size)
    else:  # as its pipeline rounds the reference
        width, height = (max(1, int(side * min(1, scale)) // multiple) * multiple for side in size)
    return width, height
