"""Input images, as cameras, phones and editors save them."""

import io
from dataclasses import dataclass
from importlib.util import find_spec

import numpy as np
from PIL import Image, ImageCms, ImageOps, UnidentifiedImageError

from warmkiln.errors import InvalidArgumentError
from warmkiln_service.error_text import gist

# Only these: Pillow opens some others by running a program.
_FORMATS = ("PNG", "JPEG", "WEBP", "AVIF", "GIF", "BMP", "TIFF")
_HEIC_BRANDS = (b"heic", b"heix", b"hevc", b"mif1", b"msf1")
_SAME_ASPECT = 1.05


@dataclass(frozen=True)
class InputImage:
    """Only its header has been read."""

    field: str
    file: Image.Image

    def decoded(self, background: str, *, is_photo: bool) -> Image.Image:
        """Upright, in 8-bit RGB. A photo's colours are made sRGB; a mask's values are data."""
        try:
            image = _in_8_bits(ImageOps.exif_transpose(self.file))
            if image.has_transparency_data:
                behind = Image.new("RGBA", image.size, background)
                image = Image.alpha_composite(behind, image.convert("RGBA"))
        except Exception as error:  # each decoder fails in its own way
            raise _damaged(self.field, error) from error
        profile = self.file.info.get("icc_profile")
        return (
            _in_srgb(image, profile, self.field) if is_photo and profile else image.convert("RGB")
        )


def open_image(field: str, data: bytes, max_pixels: int) -> InputImage:
    if _is_heic(data) and find_spec("pillow_heif") is None:
        raise InvalidArgumentError(
            f"{field} is a HEIC file, and this server lacks the `heic` extra: send a JPEG or PNG",
            field=field,
        )
    try:
        image = _opened(data)
        width, height = image.size
        if width * height > max_pixels:
            raise Image.DecompressionBombError(f"{width}x{height}")
        if image.format == "PNG":
            _opened(data).verify()  # its checksums, with nothing decoded
    except Image.DecompressionBombError:
        raise InvalidArgumentError(
            f"{field} has over {max_pixels} pixels, the max_input_pixels: shrink it", field=field
        ) from None
    except UnidentifiedImageError:
        raise InvalidArgumentError(
            f"{field} is damaged, or is not a {', '.join(_FORMATS)} or HEIC file: "
            "send the file's own bytes, not a path or base64",
            field=field,
        ) from None
    except Exception as error:
        raise _damaged(field, error) from error
    return InputImage(field, image)


def resized(image: Image.Image, size: tuple[int, int]) -> Image.Image:
    """As diffusers would."""
    return image.resize(size, Image.Resampling.LANCZOS)


def is_stretched(image: Image.Image, size: tuple[int, int]) -> bool:
    change = image.width * size[1] / (image.height * size[0])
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
    levels = np.nan_to_num(np.asarray(image, np.float32)) * (255 if image.mode == "F" else 1 / 257)
    return Image.fromarray(levels.round().clip(0, 255).astype(np.uint8))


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
