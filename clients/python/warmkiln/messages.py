"""Request messages from Python values. protobuf's own errors do not say which field was wrong."""

import io
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, TypeVar

from google.protobuf.message import Message
from google.protobuf.message_factory import GetMessageClass
from PIL import ExifTags, Image

from warmkiln.errors import InvalidArgumentError, quoted, suggestion

MessageT = TypeVar("MessageT", bound=Message)
ImageInput = bytes | Image.Image | str | os.PathLike[str]  # a file's bytes, a picture, or a path
MAX_IMAGE_FILE_BYTES = 1 << 30
# What a message's place can take alone: the field that it is short for.
_SHORTHANDS = {"Lora": "name", "Hires": "scale", "Refiner": "model", "Upscale": "name"}


def message(kind: type[MessageT], fields: Mapping[str, object], path: str = "") -> MessageT:
    # A dict, because protobuf's own table breaks on a name that is not valid Unicode.
    made = kind()
    known = dict(kind.DESCRIPTOR.fields_by_name)
    for name, given in fields.items():
        if name not in known:
            raise InvalidArgumentError(
                f"unknown field {quoted(path + str(name))}; {suggestion(str(name), known)}",
                field=path + str(name),
            )
        if given is None or _is_off(known[name], given):
            continue
        value = _value(known[name], given, path + name)
        try:
            made.MergeFrom(kind(**{name: value}))
        except (TypeError, ValueError) as error:
            raise InvalidArgumentError(
                f"{path}{name} cannot be {quoted(str(value))}: {error}", field=path + name
            ) from None
    return made


def _is_off(field: Any, given: object) -> bool:
    """`hires=False` must not be an empty message, which asks for the usual second pass."""
    is_single = field.message_type and not field.is_repeated
    return bool(is_single and isinstance(given, str | int | float) and not given)


def _value(field: Any, given: Any, path: str) -> object:
    if field.type == field.TYPE_BYTES and field.is_repeated:
        pictures = given if isinstance(given, list | tuple) else [given]
        return [_image_bytes(each, f"{path}[{at}]") for at, each in enumerate(pictures)]
    if field.type == field.TYPE_BYTES:
        return _image_bytes(given, path)
    if field.enum_type and isinstance(given, str):
        return _number(field, given, path)
    if not field.message_type:
        return [given] if field.is_repeated and isinstance(given, str) else given
    if not field.is_repeated:
        return _inner(field, given, path)
    is_several = isinstance(given, Iterable) and not isinstance(given, str | Mapping)
    several = given if is_several else [given]
    return [_inner(field, each, f"{path}[{at}]") for at, each in enumerate(several)]


def _inner(field: Any, given: object, path: str) -> object:
    short = _SHORTHANDS.get(field.message_type.name)
    if given is True and short == "scale":
        given = {}
    elif short and isinstance(given, str | int | float):
        given = {short: given}
    if isinstance(given, Mapping):
        return message(GetMessageClass(field.message_type), given, f"{path}.")
    return given


def _number(field: Any, given: str, path: str) -> int:
    prefix = field.enum_type.values[0].name.removesuffix("UNSPECIFIED")
    labels = {v.name.removeprefix(prefix).lower(): v.number for v in field.enum_type.values[1:]}
    label = given.upper().removeprefix(prefix).lower()
    if label not in labels:
        raise InvalidArgumentError(
            f"unknown {field.name} {quoted(given)}; {suggestion(given, labels)}", field=path
        )
    return int(labels[label])


def _image_bytes(given: object, path: str) -> object:
    if isinstance(given, Image.Image):
        file = io.BytesIO()
        # Both are lossless, and keep the orientation and the colour profile.
        kind = "tiff" if given.mode in ("CMYK", "F", "I", "LAB", "YCbCr") else "png"
        kept = {"icc_profile": given.info.get("icc_profile"), "exif": _orientation(given)}
        given.save(file, kind, compress_level=1, **kept)
        given = file.getvalue()
    elif isinstance(given, str | os.PathLike):
        given = _read(Path(given), path)
    if isinstance(given, bytes) and not given:  # the server would take it for unset
        raise InvalidArgumentError(f"{path} is empty: give an image file", field=path)
    return given


def _orientation(image: Image.Image) -> Image.Exif:
    image.load()
    exif = Image.Exif()
    exif.update(
        {tag: each for tag, each in image.getexif().items() if tag == ExifTags.Base.Orientation}
    )
    return exif


def _read(file: Path, path: str) -> bytes:
    try:
        with file.open("rb") as opened:
            data = opened.read(MAX_IMAGE_FILE_BYTES + 1)
    except (OSError, ValueError) as error:
        raise InvalidArgumentError(
            f"{path}: cannot read {quoted(str(file), 300)} ({getattr(error, 'strerror', error)})",
            field=path,
        ) from None
    if len(data) > MAX_IMAGE_FILE_BYTES:
        raise InvalidArgumentError(f"{path} is over 1 GiB: give an image file", field=path)
    return data
