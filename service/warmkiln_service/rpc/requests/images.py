"""Input images, as cameras, phones and editors save them."""

import io
import math
from contextlib import closing
from dataclasses import dataclass, replace
from importlib.util import find_spec

import numpy as np
from PIL import ExifTags, Image, ImageChops, ImageCms, ImageOps, UnidentifiedImageError

from warmkiln.errors import InvalidArgumentError
from warmkiln_hosting.error_text import gist
from warmkiln_service.config.settings import Settings

# Only these: Pillow opens some others by running a program.
_FORMATS = ("PNG", "JPEG", "WEBP", "AVIF", "GIF", "BMP", "TIFF")
_HEIC_BRANDS = (b"heic", b"heix", b"hevc", b"mif1", b"msf1")
_SAME_ASPECT = 1.05
_ON_ITS_SIDE = 5, 6, 7, 8  # EXIF's orientations
_OPAQUE_MODES = {"L": "L", "1": "L", "CMYK": "CMYK"}  # a colour profile is for one of these, or RGB
# Pillow holds four bytes a pixel, and a decoder or a conversion has up to three more such copies.
_PEAK_BYTES_A_PIXEL, _COEFFICIENT_BYTES = 16, 8
_COPIES_OF_A_FILE = 4  # gRPC's, protobuf's, ours and the decoder's


@dataclass(frozen=True)
class InputImage:
    """Only its header has been read."""

    field: str
    file: Image.Image
    size: tuple[int, int]  # as it is stored, which may be on its side
    file_bytes: int

    def reduce_to(self, least_side: int) -> None:
        """A JPEG can be decoded at a half, a quarter or an eighth of its size."""
        self.file.draft(None, (least_side, least_side))

    @property
    def peak_bytes(self) -> int:
        """Of decoding it. A progressive JPEG keeps all its coefficients at any size."""
        coefficients = (
            math.prod(self.size) * _COEFFICIENT_BYTES if "progressive" in self.file.info else 0
        )
        pixels = math.prod(self.file.size) * _PEAK_BYTES_A_PIXEL
        return coefficients + pixels + self.file_bytes * _COPIES_OF_A_FILE

    def decoded(self, least_side: int) -> "Decoded":
        """Upright, in 8 bits, and reduced as far as leaves both sides that long."""
        try:
            with closing(self.file) as file:
                file.load()
                exif = file.getexif()
                profile = file.info.get("icc_profile")
                image = _in_8_bits(file)
                mode = (
                    "RGBA" if image.has_transparency_data else _OPAQUE_MODES.get(image.mode, "RGB")
                )
                image = image if image.mode == mode else image.convert(mode)
                image = image.reduce(max(1, min(image.size) // least_side))
            image.info = {"exif": exif.tobytes()}
            is_turned = exif.get(ExifTags.Base.Orientation) in _ON_ITS_SIDE
            ImageOps.exif_transpose(image, in_place=True)
        except Exception as error:  # each decoder fails in its own way
            raise _damaged(self.field, error) from error
        return Decoded(self.field, image, self.size[:: -1 if is_turned else 1], profile)


@dataclass(frozen=True)
class Decoded:
    field: str
    pixels: Image.Image  # perhaps reduced
    size: tuple[int, ...]  # upright, and before that
    profile: bytes | None

    @property
    def holes(self) -> Image.Image | None:
        """White where it is transparent. None if it is so nowhere."""
        if self.pixels.mode != "RGBA":
            return None
        holes = ImageChops.invert(self.pixels.getchannel("A"))
        return holes if holes.getbbox() else None

    def flattened(self, background: str, *, is_photo: bool = False) -> Image.Image:
        """In RGB. A photo's colours are made sRGB; a mask's values are data."""
        image = self.pixels
        if image.mode == "RGBA":
            image = Image.new("RGB", image.size, background)
            image.paste(self.pixels, mask=self.pixels)
        if is_photo and self.profile:
            return _in_srgb(image, self.profile, self.field)
        return image if image.mode == "RGB" else image.convert("RGB")

    def with_its_transparency(self) -> Image.Image:
        """A photo in sRGB. It is RGBA only if it is transparent somewhere."""
        if not self.holes:
            return self.flattened("white", is_photo=True)
        image = replace(self, pixels=self.pixels.convert("RGB")).flattened("white", is_photo=True)
        image.putalpha(self.pixels.getchannel("A"))
        return image


def open_image(field: str, data: bytes, limits: Settings) -> InputImage:
    if _is_heic(data) and find_spec("pillow_heif") is None:
        raise InvalidArgumentError(
            f"{field} is a HEIC file, and this server lacks the `heic` extra: send a JPEG or PNG",
            field=field,
        )
    excess = f"over {limits.max_input_pixels} pixels, the max_input_pixels"
    try:
        image = _opened(data)
        if math.prod(image.size) > limits.max_input_pixels:
            raise Image.DecompressionBombError
        if max(image.size) > limits.max_input_side:
            excess = f"a side of over {limits.max_input_side} pixels, the max_input_side"
            raise Image.DecompressionBombError
        if image.format == "PNG":
            _opened(data).verify()  # its checksums, with nothing decoded
    except Image.DecompressionBombError:
        raise InvalidArgumentError(f"{field} has {excess}: shrink it", field=field) from None
    except UnidentifiedImageError:
        raise InvalidArgumentError(
            f"{field} is damaged, or is not a {', '.join(_FORMATS)} or HEIC file: "
            "send the file's own bytes, not a path or base64",
            field=field,
        ) from None
    except Exception as error:
        raise _damaged(field, error) from error
    return InputImage(field, image, image.size, len(data))


def resized(image: Image.Image, size: tuple[int, int]) -> Image.Image:
    """As diffusers would."""
    return image.resize(size, Image.Resampling.LANCZOS)


def is_stretched(before: tuple[int, ...], after: tuple[int, int]) -> bool:
    change = before[0] * after[1] / (before[1] * after[0])
    return not 1 / _SAME_ASPECT < change < _SAME_ASPECT


def _is_heic(data: bytes) -> bool:
    return data[4:8] == b"ftyp" and data[8:12] in _HEIC_BRANDS and b"avif" not in data[:40]


def _opened(data: bytes) -> Image.Image:
    if _is_heic(data):
        from pillow_heif import HeifImageFile

        image: Image.Image = HeifImageFile(io.BytesIO(data))
        return image
    return Image.open(io.BytesIO(data), formats=_FORMATS)


def _in_8_bits(image: Image.Image) -> Image.Image:
    """Pillow would clip a deeper grey image to white."""
    if image.mode != "F" and not image.mode.startswith("I"):
        return image
    levels = np.array(image, np.float32)
    levels *= 255 if image.mode == "F" else 1 / 257
    np.nan_to_num(levels, copy=False).round(out=levels).clip(0, 255, out=levels)
    return Image.fromarray(levels.astype(np.uint8))


def _in_srgb(image: Image.Image, profile: bytes, field: str) -> Image.Image:
    try:
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        mode = {"GRAY": "L", "CMYK": "CMYK"}.get(source.profile.xcolor_space.strip(), "RGB")
        target = ImageCms.createProfile("sRGB")
        converted = ImageCms.profileToProfile(image.convert(mode), source, target, outputMode="RGB")
    except (OSError, ImageCms.PyCMSError) as error:
        raise InvalidArgumentError(
            f"{field} has a colour profile that is damaged: save it again as sRGB", field=field
        ) from error
    return converted or image


def _damaged(field: str, error: Exception) -> InvalidArgumentError:
    cause = gist(error, 120) or type(error).__name__
    return InvalidArgumentError(f"{field} is damaged ({cause}): send the whole file", field=field)
