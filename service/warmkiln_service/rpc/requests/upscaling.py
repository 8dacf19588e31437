"""The size that an upscaler is asked for, and the job of the call Upscale."""

import math

from warmkiln.errors import InvalidArgumentError
from warmkiln.v1 import inference_pb2 as pb
from warmkiln_service.config.settings import Settings
from warmkiln_service.pipeline.job import Job, Pass, RequestShape
from warmkiln_service.pipeline.upscaler import Upscaler
from warmkiln_service.rpc.requests import images
from warmkiln_service.rpc.requests.checks import check_range, nearest_multiple
from warmkiln_service.rpc.requests.shapes import Size
from warmkiln_service.serving.generation.decoding import Room

MAX_SCALE = 8
_LONGEST_SIDES = {pb.IMAGE_FORMAT_WEBP: ("WebP", 16_383), pb.IMAGE_FORMAT_JPEG: ("JPEG", 65_500)}


def upscaled_size(
    size: Size,
    upscaler: Upscaler,
    given: pb.Upscale | pb.UpscaleRequest,
    image_format: pb.ImageFormat.ValueType,
    limits: Settings,
) -> Size:
    scale = upscaler.config.scale
    if given.HasField("scale"):
        check_range("scale", scale := given.scale, 1, MAX_SCALE)
    width, height = (nearest_multiple(side * scale, 1) for side in size)
    result = f"{size[0]}x{size[1]} at a scale of {scale:g} is {width}x{height}"
    if width * height > (most := limits.max_upscaled_pixels):
        largest = math.floor(100 * math.sqrt(most / math.prod(size))) / 100
        fix = f"set scale to {largest:g} or less" if largest >= 1 else "shrink the picture"
        raise InvalidArgumentError(
            f"{result}, over {most} pixels, the max_upscaled_pixels: {fix}", field="scale"
        )
    name, longest = _LONGEST_SIDES.get(image_format, ("", math.inf))
    if max(width, height) > longest:
        raise InvalidArgumentError(
            f"{result}, and no side of a {name} can be over {longest}: lower the scale, or set "
            "image_format to PNG",
            field="scale",
        )
    return width, height


def upscaling_job(
    request: pb.UpscaleRequest, upscaler: Upscaler, limits: Settings, room: Room
) -> Job:
    def result_of(size: Size) -> Size:
        return upscaled_size(size, upscaler, request, request.image_format, limits)

    if not request.image:
        raise InvalidArgumentError("image is empty: send the file's bytes", field="image")
    opened = images.open_image("image", request.image, limits)
    result_of(opened.size)  # its header is enough to refuse one that is too large
    with room(opened.peak_bytes):
        image = opened.decoded(max(opened.size)).with_its_transparency()
    only = Pass(steps=0, image=image)
    return Job(RequestShape.of_upscaler(upscaler), (only,), 0, upscaled_size=result_of(image.size))
