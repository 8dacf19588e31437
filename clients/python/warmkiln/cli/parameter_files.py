"""The file of `generate --parameters`: a block of text, or a picture that holds its parameters."""

import io
import json
from collections.abc import Mapping
from typing import Any

from PIL import ExifTags, Image, UnidentifiedImageError

from warmkiln.cli import arguments, infotext, request_values
from warmkiln.cli.infotext import Infotext
from warmkiln.errors import InvalidArgumentError
from warmkiln.messages import message
from warmkiln.text_files import decode_text
from warmkiln.v1.inference_pb2 import GenerateRequest

MAX_CHARACTERS = 1 << 18
_FORMATS = "PNG", "JPEG", "WEBP"
_NEWEST_VERSION = 1  # of the request in our own PNGs
_IN_UTF_16 = b"UNICODE\0"  # how AUTOMATIC1111's EXIF comment begins
_DAMAGED = "its stored request is damaged"

# Another tool's block, or the fields of the request in one of our own PNGs.
Stored = Infotext | dict[str, Any]


def read_parameters(source: str) -> Stored:
    data = arguments.read_input("--parameters", source)
    try:
        texts = _texts_in(data)
        return _request(texts["warmkiln"]) if "warmkiln" in texts else _block(texts)
    except InvalidArgumentError as error:
        raise InvalidArgumentError(f"{arguments.input_name(source)}: {error}") from None


def _texts_in(data: bytes) -> Mapping[str, str]:
    try:
        image = Image.open(io.BytesIO(data), formats=_FORMATS)
        texts = dict(getattr(image, "text", {}))
        comment = image.getexif().get_ifd(ExifTags.IFD.Exif).get(ExifTags.Base.UserComment)
    except UnidentifiedImageError:
        return {"parameters": decode_text(data, "replace")}
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise InvalidArgumentError(f"it is damaged ({error}): give the whole file") from None
    if isinstance(comment, bytes) and comment.startswith(_IN_UTF_16):
        texts.setdefault("parameters", comment[len(_IN_UTF_16) :].decode("utf-16-be", "replace"))
    return texts


def _block(texts: Mapping[str, str]) -> Infotext:
    text = arguments.unwrapped(texts.get("parameters", ""))
    if len(text) > MAX_CHARACTERS:
        raise InvalidArgumentError(
            f"it has over {MAX_CHARACTERS} characters: give one picture's parameters"
        )
    if infotext.is_a_block(text):
        return infotext.parse(request_values.text("it", text))
    if texts.keys() & {"prompt", "workflow"}:
        raise InvalidArgumentError("it holds a ComfyUI workflow, which is not read: use flags")
    raise InvalidArgumentError(
        "it has no parameters, such as `Steps: 28, Sampler: Euler`: give such a text, or a PNG, "
        "JPEG or WebP as its tool saved it. Ours have them only with --png-text"
    )


def _request(text: str) -> dict[str, Any]:
    try:
        stored = json.loads(text)
        version = int(stored["version"])
        request = dict(stored["request"])
    except (ValueError, TypeError, KeyError, OverflowError, RecursionError):
        raise InvalidArgumentError(_DAMAGED) from None
    if version > _NEWEST_VERSION:
        raise InvalidArgumentError("a newer warmkiln wrote it: upgrade this one")
    # None is ever stored. The client would take one for a path, and send that file.
    if _names_an_image(request, request_values.FIELDS):
        raise InvalidArgumentError(f"{_DAMAGED}: it names an image file")
    try:
        message(GenerateRequest, request)
    except InvalidArgumentError as error:
        raise InvalidArgumentError(f"{_DAMAGED}, or from a newer warmkiln: {error}") from None
    return request


def _names_an_image(given: object, fields: Mapping[str, Any]) -> bool:
    if isinstance(given, list):
        return any(_names_an_image(each, fields) for each in given if isinstance(each, dict))
    if not isinstance(given, dict):
        return False
    return any(
        field.type == field.TYPE_BYTES
        or (field.message_type and _names_an_image(given[name], field.message_type.fields_by_name))
        for name, field in fields.items()
        if name in given
    )
