"""Programs that some tests need. Without one they skip, unless CI is set."""

import os
import shutil
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def find_program(name, folder=""):
    program = shutil.which(ROOT / ".tools" / folder / "bin" / name) or shutil.which(name)
    if not program:
        verdict = pytest.fail if os.environ.get("CI") else pytest.skip
        verdict(f"this needs {name}: see docs/contributing.md")
    return program
