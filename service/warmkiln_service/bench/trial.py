"""One contender's turn: what it is asked for, and what is measured."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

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
    threads: int
    device: str = "cpu"
    is_transformer: bool = False
    prompt: str = ""
    seed: int = 0
    family: str = ""

    @property
    def on_gpu(self) -> bool:
        return self.device != "cpu"


class Drawn(NamedTuple):
    png: bytes
    encoding_seconds: float
    loading_seconds: float = 0  # of components that did not fit in memory, which is not timed


@dataclass(frozen=True)
class Measurement:
    seconds: float
    ready_seconds: float  # from the start of its process until its warm-up image was done
    peak_rss_bytes: int
    png: bytes
    details: dict[str, Any] = field(default_factory=dict)  # what only some contenders have
    matmul_gflops: float = 0  # just before the turn: it shows how much the machine drifts
