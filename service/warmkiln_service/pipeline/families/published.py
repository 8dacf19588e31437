"""A family's published models: what its files leave unsaid, so that they need no configs."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from warmkiln_service.pipeline.architectures.base import Architecture, Config
from warmkiln_service.pipeline.architectures.tokenizers import PublishedTokenizer
from warmkiln_service.pipeline.architectures.vaes import LatentSpace
from warmkiln_service.pipeline.families.base import Family


@dataclass(frozen=True, eq=False)
class Flavor:
    """One of the models that share an architecture, and that must be run differently."""

    name: str
    family: Family
    scheduler: Config
    # What a file's plain name or metadata says if it is this one, as a regular expression.
    words: str = ""
    marker: str = ""  # a tensor that only it has
    refines: tuple[str, ...] = ()  # flavors whose words its files have too
    distilled: bool = False
    options: Config = field(default_factory=dict)  # of the pipeline
    denoiser: Config = field(default_factory=dict)  # settings that tensors do not show
    vae: Config = field(default_factory=dict)  # the same


@dataclass(frozen=True)
class NeededEncoder:
    architectures: tuple[Architecture, ...]  # any of them will do
    tokenizer: PublishedTokenizer
    usual_file: str
    width: Callable[[Config], int] | None = None  # from the denoiser's config
    layers: int = 0  # it must have at least so many
    is_optional: bool = False


@dataclass(frozen=True, eq=False)
class PublishedModel:
    name: str
    architecture: Architecture
    flavors: tuple[Flavor, ...]
    encoders: Mapping[str, NeededEncoder]  # by part
    latents: LatentSpace
    applies: Callable[[Config], bool] = lambda config: True  # where rows share an architecture
    # That of a file that says nothing, where every tool takes it for that.
    usual_flavor: str = ""
    distilled_words: str = ""  # that say that a distilling LoRA is merged in, whatever the flavor


def flow_scheduler(**settings: Any) -> Config:
    return {"_class_name": "FlowMatchEulerDiscreteScheduler", **settings}
