"""Model families. To add one, declare it and list it in FAMILIES."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

from warmkiln_service.pipeline.families.base import Family
from warmkiln_service.pipeline.families.flow import FLUX, SD3
from warmkiln_service.pipeline.families.generic import generic_family
from warmkiln_service.pipeline.families.stable_diffusion import (
    STABLE_DIFFUSION,
    STABLE_DIFFUSION_XL,
)
from warmkiln_service.pipeline.families.two_stage import KANDINSKY, STABLE_CASCADE

__all__ = ["COMPONENT_NAMES", "FAMILIES", "STABLE_DIFFUSION", "STABLE_DIFFUSION_XL", "family_of"]

FAMILIES = MappingProxyType(
    {
        family.name: family
        for family in (STABLE_DIFFUSION, STABLE_DIFFUSION_XL, SD3, FLUX, KANDINSKY, STABLE_CASCADE)
    }
)
COMPONENT_NAMES = tuple(
    dict.fromkeys(each.name for family in FAMILIES.values() for each in family.components)
)


def family_of(index: Mapping[str, Any], place: object) -> Family:
    """`index` is a model_index.json, and `place` is for messages."""
    known = (each for each in FAMILIES.values() if index.get("_class_name") in each.classes)
    return next(known, None) or generic_family(index, place)
