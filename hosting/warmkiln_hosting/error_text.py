"""An error's text, made fit for a caller or for one line."""

import re
from contextlib import suppress
from pathlib import Path

_PATH_START = re.compile(r"(?<![\w.:/])/")


def gist(error: BaseException | str, limit: int = 160) -> str:
    """A library's own message, on one line."""
    return " ".join(str(error).split())[:limit]


def headline(error: BaseException) -> str:
    """An error without the log that follows it."""
    return str(error).partition("\n")[0]


def without_folders(message: str) -> str:
    """A folder's name may hold spaces, so the disk is asked where each path's last name starts."""
    for start in reversed([found.start() for found in _PATH_START.finditer(message)]):
        rest = message[start:]
        ends = [found.end() for found in re.finditer("/", rest)]
        real = [end for end in ends[1:] if _is_folder(rest[:end])]
        unbroken = len(rest.partition(" ")[0].rpartition("/")[0]) + 1
        keep = max([*real, unbroken])
        # A part's folder says which file is meant.
        inner = [end for end in ends if end < keep][-1:] if _is_part(rest[:keep]) else []
        message = message[:start] + rest[(inner or [keep])[0] :]
    return message


def _is_folder(text: str) -> bool:
    with suppress(OSError, ValueError):  # too long to be a path
        return Path(text).is_dir()
    return False


def _is_part(text: str) -> bool:
    return Path(text).parent.joinpath("model_index.json").exists()
