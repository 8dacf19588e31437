"""Model families. To add one, declare it in a file, and list that in _FILES."""

from collections.abc import Mapping
from importlib import import_module
from types import MappingProxyType
from typing import Any

from warmkiln_service.pipeline.architectures import unets
from warmkiln_service.pipeline.architectures.base import ControlNetArchitecture
from warmkiln_service.pipeline.families.base import Family
from warmkiln_service.pipeline.families.generic import generic_family, has_second_expert
from warmkiln_service.pipeline.families.published import PublishedModel

_FILES = (
    "stable_diffusion",
    "sd3",
    "flux",
    "flux2",
    "flux3",
    "z_image",
    "qwen_image",
    "krea2",
    "wan",
    "ltx2",
    "two_stage",
    "upscalers",
)
_DECLARED = tuple(
    each for file in _FILES for each in vars(import_module(f"{__name__}.{file}")).values()
)
FAMILIES = MappingProxyType({each.name: each for each in _DECLARED if isinstance(each, Family)})
PUBLISHED_MODELS = tuple(each for each in _DECLARED if isinstance(each, PublishedModel))
# A Union has all the tensors that mark a plain ControlNet.
CONTROLNETS = (
    unets.UNION_CONTROLNET,
    unets.CONTROLNET,
    *(each for each in _DECLARED if isinstance(each, ControlNetArchitecture)),
)
COMPONENT_NAMES = tuple(
    dict.fromkeys(each.name for family in FAMILIES.values() for each in family.components)
)


def family_of(index: Mapping[str, Any], place: object) -> Family:
    """`index` is a model_index.json, and `place` is for messages."""
    has_experts = has_second_expert(index)
    known = (
        each
        for each in FAMILIES.values()
        if index.get("_class_name") in each.classes and has_experts == bool(each.denoisers[1:])
    )
    return next(known, None) or generic_family(index, place)
