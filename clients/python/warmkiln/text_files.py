"""Small text files, as people save them."""

import io
import json
from pathlib import Path

from warmkiln.errors import InvalidArgumentError

MAX_TEXT_FILE_BYTES = 1 << 20


def decode_text(data: bytes, errors: str = "strict") -> str:
    """Windows editors add a byte order mark and CRLF, and PowerShell writes UTF-16."""
    return io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data), errors).read()


def read_text(path: Path, flag: str) -> str:
    """A small file that someone wrote, with every line ending as \\n."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_TEXT_FILE_BYTES + 1)
        if len(data) > MAX_TEXT_FILE_BYTES:
            raise InvalidArgumentError(f"{path} is over 1 MiB: check {flag}")
        return decode_text(data)
    except OSError as error:
        raise InvalidArgumentError(f"cannot read {path}: {error.strerror}; check {flag}") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InvalidArgumentError(f"{path}, line {line}, is not UTF-8: save it as that") from None
