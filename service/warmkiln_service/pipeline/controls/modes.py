"""The kinds of picture that Union models are told they have, by their makers' numbers."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

_FLUX = MappingProxyType(
    {"canny": 0, "tile": 1, "depth": 2, "blur": 3, "pose": 4, "gray": 5, "low_quality": 6}
)
_SDXL = MappingProxyType(
    {"pose": 0, "depth": 1}
    | dict.fromkeys(("softedge", "hed", "pidi", "scribble", "ted"), 2)
    | dict.fromkeys(("canny", "lineart", "anime_lineart", "mlsd"), 3)
    | {"normal": 4, "segment": 5, "tile": 6, "repaint": 7}  # only ProMax has the last two
)
_OTHER_SPELLINGS = MappingProxyType(
    {"openpose": "pose", "grey": "gray", "lq": "low_quality", "soft_edge": "softedge"}
)
MODE_NAMES = tuple({**_FLUX, **_SDXL})


def modes_of(config: Any) -> Mapping[str, int]:
    """None for a ControlNet that is told none, as a Union that tells by the picture is."""
    if config.get("num_mode"):
        return {name: each for name, each in _FLUX.items() if each < config.num_mode}
    return {name: each for name, each in _SDXL.items() if each < config.get("num_control_type", 0)}


def plain_mode(name: str) -> str:
    plain = name.strip().lower().replace(" ", "_").replace("-", "_")
    return _OTHER_SPELLINGS.get(plain, plain)
