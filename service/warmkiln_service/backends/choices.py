"""What a build chose. It is a file of the plan, so every replica can say what really runs."""

from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from warmkiln_service.rewrites.tuning import Choice

_FILE = "choices.json"


class Choices(BaseModel, frozen=True):
    format_version: Literal[1] = 1
    rewrites: dict[str, int] = {}  # in how many places each one applied
    measured: dict[str, Choice] = {}  # by the sample of work that was timed

    def write(self, folder: Path) -> None:
        (folder / _FILE).write_text(self.model_dump_json())

    @staticmethod
    def read(folder: Path) -> "Choices":
        """A backend that chooses nothing writes no file."""
        file = folder / _FILE
        return Choices.model_validate_json(file.read_bytes()) if file.exists() else Choices()
