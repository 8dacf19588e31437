"""One request's pictures. They are decoded when first needed, inside the memory budget."""

import math
from contextlib import ExitStack
from typing import NamedTuple

from PIL import Image

from warmkiln.errors import InvalidArgumentError
from warmkiln.v1 import inference_pb2 as pb
from warmkiln_service.config.settings import Settings
from warmkiln_service.pipeline.images.unmasked import WHITE_FROM
from warmkiln_service.rpc.requests import images
from warmkiln_service.rpc.requests.checks import choice
from warmkiln_service.rpc.requests.lazy import lazy_property
from warmkiln_service.rpc.requests.references import FIELD, KEPT_SIDE, reference_from
from warmkiln_service.serving.generation.decoding import Room

# A picture is reduced to no less than this many times the size that it is then resized to.
_OVERSAMPLING = 3
_KEPT_BYTES_A_PIXEL = 8  # as it was decoded, and flattened
_NEARLY_WHITE = 224
_MOST_DARK_SHARE = 0.05  # of what a mask of white strokes shows: their smoothed edges
_READINGS: dict[int, int] = {number: number for number in pb.MaskReading.values()}


class FlatImage(NamedTuple):
    field: str
    pixels: Image.Image  # in RGB, and perhaps reduced
    size: tuple[int, ...]  # before that


class InputImages:
    def __init__(self, request: pb.GenerateRequest, limits: Settings, room: Room) -> None:
        self._request = request
        self._limits = limits
        self._room = room
        self._reading = choice("mask_reading", request.mask_reading, _READINGS)
        self._held = ExitStack()
        is_known = request.width > 0 < request.height and not request.HasField("hires")
        longest = max(request.width, request.height) if is_known else limits.max_side
        # A model reads a reference image at its own size, whatever is drawn.
        has_own_sizes = bool(request.reference_images or request.image_prompts)
        self._least_side = max(_OVERSAMPLING * longest, KEPT_SIDE if has_own_sizes else 0)

    def close(self) -> None:
        for name in ("image", "last_image", "mask", "controls", "_decoded", "_opened"):
            vars(self).pop(name, None)
        self._held.close()

    @property
    def stored_size(self) -> tuple[int, int]:
        """Of init_image, from its header. It may be on its side."""
        return self._opened["init_image"].size

    @property
    def has_mask(self) -> bool:
        from_holes = self._request.init_image and self._reading == pb.MASK_READING_TRANSPARENT
        return bool(self._request.mask_image or (from_holes and self.mask))

    @lazy_property
    def image(self) -> FlatImage:
        return _photo(self._decoded["init_image"])

    @lazy_property
    def last_image(self) -> FlatImage:
        return _photo(self._decoded["last_image"])

    @lazy_property
    def mask(self) -> FlatImage | None:
        """White is repainted."""
        given = self._decoded.get("mask_image")
        source = given or self._decoded["init_image"]
        holes = source.holes
        if holes and self._reading == pb.MASK_READING_TRANSPARENT:
            return FlatImage(source.field, holes.convert("RGB"), source.size)
        if not given:
            return None
        if holes and self._reading == pb.MASK_READING_UNSPECIFIED:
            _check_has_one_reading(given, holes)
        return FlatImage(given.field, given.flattened("black"), given.size)

    @lazy_property
    def controls(self) -> list[FlatImage]:
        count = len(self._request.controls)
        return [_control(self._decoded[f"controls[{at}].image"]) for at in range(count)]

    def references(self, keeps_alpha: bool) -> tuple[Image.Image, ...]:
        names = (f"{FIELD}[{at}]" for at in range(len(self._request.reference_images)))
        return tuple(reference_from(self._decoded[name], keeps_alpha) for name in names)

    def image_prompt(self, index: int) -> Image.Image:
        return self._decoded[f"image_prompts[{index}].image"].flattened("white", is_photo=True)

    @lazy_property
    def _opened(self) -> dict[str, images.InputImage]:
        request = self._request
        given = {n: getattr(request, n) for n in ("init_image", "mask_image", "last_image")}
        files = {field: data for field, data in given.items() if data}
        for name in ("controls", "image_prompts"):
            files |= {f"{name}[{at}].image": e.image for at, e in enumerate(getattr(request, name))}
        files |= {f"{FIELD}[{at}]": each for at, each in enumerate(request.reference_images)}
        return {
            field: images.open_image(field, data, self._limits) for field, data in files.items()
        }

    @lazy_property
    def _decoded(self) -> dict[str, images.Decoded]:
        """One is decoded at a time, and all are kept at their reduced size."""
        opened = self._opened.values()
        side = self._least_side
        for each in opened:
            each.reduce_to(side)
        kept = [math.prod(e.file.size) // max(1, min(e.file.size) // side) ** 2 for e in opened]
        others = (sum(kept) - max(kept)) * _KEPT_BYTES_A_PIXEL
        self._held.enter_context(self._room(max(each.peak_bytes for each in opened) + others))
        return {each.field: each.decoded(side) for each in opened}


def _photo(decoded: images.Decoded) -> FlatImage:
    return FlatImage(decoded.field, decoded.flattened("white", is_photo=True), decoded.size)


def _check_has_one_reading(mask: images.Decoded, holes: Image.Image) -> None:
    shown = holes.point(lambda level: 255 if level < WHITE_FROM else 0)
    shades = mask.pixels.convert("L").histogram(shown)
    has_a_clear_part = sum(shades) < math.prod(holes.size)
    if has_a_clear_part and sum(shades[:_NEARLY_WHITE]) >= _MOST_DARK_SHARE * sum(shades):
        raise InvalidArgumentError(
            "mask_image has transparency, so it could mean that its transparent part or that its "
            "white part is to be repainted: set mask_reading to transparent or white, or send "
            "white strokes on black",
            field="mask_image",
        )


def _control(decoded: images.Decoded) -> FlatImage:
    flat = decoded.flattened("black")
    if decoded.holes and not flat.getbbox() and decoded.pixels.getchannel("A").getbbox():
        raise InvalidArgumentError(
            f"{decoded.field} is black on a transparent ground, which counts as black too: "
            "send white lines on black",
            field=decoded.field,
        )
    return FlatImage(decoded.field, flat, decoded.size)
