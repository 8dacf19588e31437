"""Names of folders that are safe in the commands of a compiler."""

import os
import re
from pathlib import Path


def plain_name(folder: str) -> str:
    """Inductor puts its own and torch's paths into commands unquoted: name them with no spaces."""
    aliases = Path(f"/proc/{os.getpid()}/fd")
    if re.fullmatch(r"[\w./+-]*", folder) or not (Path(folder).is_dir() and aliases.is_dir()):
        return folder
    return str(aliases / str(os.open(folder, os.O_RDONLY)))
