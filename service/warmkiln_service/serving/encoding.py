"""Pictures as files."""

import io
from dataclasses import dataclass
from typing import Literal

from PIL import Image

Format = Literal["png", "jpeg", "webp"]
_QUALITY = 95


@dataclass(frozen=True)
class EncodedImage:
    data: bytes
    mime_type: str
    width: int
    height: int
    seed: int


def encode(image: Image.Image, image_format: Format, seed: int) -> EncodedImage:
    file = io.BytesIO()
    if image_format == "png":
        image.save(file, "png", compress_level=1)  # higher levels cost far more than they save
    else:
        image.save(file, image_format, quality=_QUALITY)
    return EncodedImage(file.getvalue(), f"image/{image_format}", *image.size, seed)
