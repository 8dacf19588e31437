"""What a build chose. It is a file of the plan, so every replica can say what really runs."""

from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from warmkiln_service.rewrites.tuning import Choice

CHOICES_FILE = "choices.json"
_ADDED_FILE = "later-choices.json"  # the first may be shared with other plans


class Choices(BaseModel, frozen=True):
    format_version: Literal[1] = 1
    rewrites: dict[str, int] = {}  # in how many places each one applied
    measured: dict[str, Choice] = {}  # by the sample of work that was timed

    def write(self, folder: Path) -> None:
        (folder / CHOICES_FILE).write_text(self.model_dump_json())

    @staticmethod
    def add_rewrites(folder: Path, rewrites: dict[str, int]) -> None:
        first = Choices.read(folder)
        both = first.model_copy(update={"rewrites": first.rewrites | rewrites})
        (folder / _ADDED_FILE).write_text(both.model_dump_json())

    @staticmethod
    def read(folder: Path) -> "Choices":
        """A backend that chooses nothing writes no file."""
        for file in (folder / _ADDED_FILE, folder / CHOICES_FILE):
            if file.exists():
                return Choices.model_validate_json(file.read_bytes())
        return Choices()
