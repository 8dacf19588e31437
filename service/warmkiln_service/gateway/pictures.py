"""A picture in a request: a form's file, or a data URL. Nothing is fetched, and no path is read."""

import base64
import re
from typing import Annotated

from pydantic import BeforeValidator

_DATA_URL = re.compile(r"data:[^,]{0,200};base64,", re.IGNORECASE)
_FIX = "upload the file, or send it as data:image/png;base64,..."


def _file_of(given: object) -> bytes:
    if isinstance(given, dict):
        keys = {key for key, each in given.items() if each is not None}
        if "file_id" in keys:
            raise ValueError(f"this server keeps no files, so file_id names none: {_FIX}")
        if keys != {"image_url"}:
            raise ValueError("it must have image_url, and nothing else")
        given = given["image_url"]
    if isinstance(given, str):
        given = _decoded(given)
    if not (isinstance(given, bytes) and given):
        raise ValueError(f"it holds no picture: {_FIX}")
    return given


def _decoded(url: str) -> bytes:
    if not (start := _DATA_URL.match(url)):
        raise ValueError(f"this server fetches no URL, and reads no path: {_FIX}")
    try:
        return base64.b64decode("".join(url[start.end() :].split()), validate=True)
    except ValueError:
        raise ValueError("its base64 is damaged: send the whole of it") from None


Picture = Annotated[bytes, BeforeValidator(_file_of)]
