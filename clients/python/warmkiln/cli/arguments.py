"""Flags that several commands share."""

import argparse
import os
import re
import sys
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from typing import NoReturn

from warmkiln.errors import InvalidArgumentError, quoted

# Each digit can match in one way only, so a long run of them takes linear time.
NUMBER = r"[+-]?(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)"
MAX_INPUT_BYTES = 256 << 20
# A chat's fence, a terminal's colours, and the byte order marks of files that were joined.
_WRAPPING = re.compile(r"^[ \t]*```\w*[ \t]*$|\x1b\[[0-9;]{0,32}[mK]|^\ufeff", re.MULTILINE)


class Parser(argparse.ArgumentParser):
    def __init__(self, prog: str, description: str, epilog: str | None = None) -> None:
        super().__init__(
            prog,
            description=description,
            epilog=epilog,
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,  # a new flag must never change what an old command line means
        )

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message} (see --help)\n")

    def add_address(self, name: str, service: str, usual: str) -> None:
        variable = f"WARMKILN_{name.upper()}"
        self.add_argument(
            f"--{name}",
            metavar="HOST:PORT",
            default=os.environ.get(variable) or usual,
            help=f"{service} (default: ${variable}, or %(default)s)",
        )

    def add_list(
        self, flag: str, kind: Callable[[str], object], metavar: str, meaning: str
    ) -> None:
        self.add_argument(
            flag, type=kind, action="extend", nargs="+", default=[], metavar=metavar, help=meaning
        )

    def add_json(self) -> None:
        self.add_argument("--json", action="store_true", help="print JSON")


def size(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"\s*([0-9]{1,9})\s*[xX×]\s*([0-9]{1,9})\s*", text)
    if not match or 0 in (sides := (int(match[1]), int(match[2]))):
        raise argparse.ArgumentTypeError(f"{quoted(text)} is not WIDTHxHEIGHT, such as 512x768")
    return sides


def count(text: str) -> int:
    """In a request zero means the default, which is not what someone who types 0 asks for."""
    if not re.fullmatch(r"[0-9]{1,9}", text := text.strip()) or int(text) == 0:
        raise argparse.ArgumentTypeError(f"{quoted(text)} is not a whole number of 1 or more")
    return int(text)


def input_name(source: str) -> str:
    return "standard input" if source == "-" else source


def read_input(flag: str, source: str) -> bytes:
    """A dash is standard input."""
    try:
        with nullcontext(sys.stdin.buffer) if source == "-" else Path(source).open("rb") as file:
            data = file.read(MAX_INPUT_BYTES + 1)
    except OSError as error:
        raise InvalidArgumentError(
            f"cannot read {source}: {error.strerror}; check {flag}"
        ) from None
    if len(data) > MAX_INPUT_BYTES:
        raise InvalidArgumentError(f"{input_name(source)} is over 256 MiB: give {flag} less")
    return data


def unwrapped(text: str) -> str:
    """Without what copying adds to it. No line changes its number."""
    return _WRAPPING.sub("", text)


def check_writable(flag: str, path: Path) -> None:
    """Find out now, and not after minutes of work, that the result cannot be saved."""
    if path.is_dir() or not path.parent.is_dir() or not os.access(path.parent, os.W_OK):
        raise InvalidArgumentError(
            f"{flag} {quoted(str(path))} must be a file in a folder that exists and can be written"
        )
