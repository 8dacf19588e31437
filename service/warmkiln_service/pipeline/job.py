"""A request, checked and with every default filled in."""

from dataclasses import dataclass

from warmkiln_service.pipeline.model import Model
from warmkiln_service.pipeline.prompts import Tokens


@dataclass(frozen=True)
class Shape:
    """All that decides which engines a request needs."""

    width: int
    height: int
    batch_size: int
    guided: bool | None  # None, like 0 below, for a component that does not read the prompt
    prompt_tokens: int
    deep_cache: bool = False  # whether some steps are shallow


@dataclass(frozen=True)
class Job:
    model: Model
    shape: Shape
    prompt: Tokens
    negative_prompt: Tokens
    steps: int
    guidance_scale: float
    seed: int
    scheduler: str
    deep_cache_interval: int = 1

    @property
    def seeds(self) -> range:
        return range(self.seed, self.seed + self.shape.batch_size)
