"""One contender's turn: what it is asked for, and what is measured."""

from dataclasses import dataclass
from pathlib import Path

WARM_UP_STEPS = 1
WARM_UP_PROMPT = "a small green square"


@dataclass(frozen=True)
class Trial:
    source: str
    data_dir: str
    width: int
    height: int
    steps: int
    guidance_scale: float
    prompt: str
    seed: int


@dataclass(frozen=True)
class Measurement:
    seconds: float
    ready_seconds: float  # from the start of its process until it could take a request
    peak_rss_bytes: int
    png: bytes
    engine_ready_seconds: float | None = None  # the part of ready_seconds after the model loaded


def peak_rss_bytes(pid: int) -> int:
    """The kernel's own high-water mark, which no sampling can miss."""
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return next(int(line.split()[1]) * 1024 for line in lines if line.startswith("VmHWM:"))
