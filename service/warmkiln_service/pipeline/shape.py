"""The size of a request, or of an engine, in the caller's terms."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Shape:
    width: int
    height: int
    batch_size: int
    guided: bool | None  # None, like 0 below, for a component that does not read the prompt
    prompt_tokens: int
    deep_cache: bool = False  # whether some steps are shallow
