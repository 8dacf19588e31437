"""A model's memory settings, applied to the modules that its family names."""

from collections.abc import Collection, Mapping
from dataclasses import replace

from torch import nn

from warmkiln.errors import FailedPreconditionError, quoted, suggestion
from warmkiln_service.config.memory import OffloadSettings, Storage
from warmkiln_service.config.models import TEXT_ENCODERS
from warmkiln_service.config.recipe import Precision
from warmkiln_service.memory.limits import MemoryLimits
from warmkiln_service.memory.placed_modules import PlacedModules, Role
from warmkiln_service.models.parts import Part
from warmkiln_service.models.quantized.casting import narrow_names
from warmkiln_service.models.quantized.packing import in_bf16, packed, packed_in_file
from warmkiln_service.pipeline.families import FAMILIES
from warmkiln_service.pipeline.families.base import Family
from warmkiln_service.pipeline.precisions import PrecisionRule


def place_modules(
    model: str,
    family: Family,
    parts: Mapping[str, Part],
    rule: PrecisionRule,
    offloading: OffloadSettings,
    limits: MemoryLimits,
) -> PlacedModules:
    names = _names(family, parts)
    for setting in ("always_offload", "never_offload", "storage"):
        _check_names(setting, offloading, names)
    # Its pipeline runs whole, so its components cannot take turns.
    if family.eager_reason and offloading.offload == "model":
        offloading = offloading.model_copy(update={"offload": "group"})
    elif family.eager_reason and offloading.offload == "balanced":
        offloading = offloading.model_copy(update={"device_map": "sequential"})
    roles = {
        parts[part]: Role(
            each, precision_of(parts[part], family, family.main_component(part), rule)
        )
        for part, each in names.items()
    }
    return PlacedModules(model, roles, offloading, limits)


def precision_of(part: Part, family: Family, component: str, rule: PrecisionRule) -> Precision:
    if not part.weights:
        return part.fixed_precision
    return rule.of(family, component, getattr(part.value, "config", None))


def storage_of(
    family: Family, parts: Mapping[str, Part], offloading: OffloadSettings
) -> dict[str, Storage]:
    """By part."""
    named = ((part, name) for part, names in _names(family, parts).items() for name in names)
    return {part: offloading.storage[name] for part, name in named if name in offloading.storage}


def with_packed_layers(
    family: Family, parts: Mapping[str, Part], rule: PrecisionRule, stored: Collection[str]
) -> dict[str, Part]:
    """The parts in `stored` have a `storage`."""
    changed = dict(parts)
    components = {each.name for each in family.components}
    for name, part in parts.items():
        if not (weights := part.weights):
            continue
        component = family.main_component(name)
        kept = set[str]()
        stays_packed = name in stored or (
            _is_large(family, name, part) and component not in rule.widened
        )
        if stays_packed:
            kept = packed_in_file(weights, precision_of(part, family, component, rule))
            kept |= narrow_names(weights) if name in stored else set()
            kept |= in_bf16(weights) if _stays_in_bf16(part, family, component, rule) else set()
        has_engines = component in components and not family.eager_reason
        method = rule.rounded.get(component) if has_engines else None
        if method == "int8_dynamic" and not stays_packed:
            method = None  # its engine rounds the weights that it gains by
        if kept or method:
            weights = packed(weights, kept, method)
            changed[name] = replace(part, value=weights.meta_module, weights=weights)
    return changed


def _stays_in_bf16(part: Part, family: Family, component: str, rule: PrecisionRule) -> bool:
    """On a CPU that will compute in fp32. A generic model's code may read any layer's weight."""
    is_on_a_cpu = part.weights is not None and part.weights.device.type == "cpu"
    is_wide = precision_of(part, family, component, rule.unmeasured) == "fp32"
    has_other_backends = rule.compares_backends and not family.needs_free_sizes
    return is_on_a_cpu and is_wide and not (family.is_generic or has_other_backends)


def _is_large(family: Family, name: str, part: Part) -> bool:
    """A UNet's or a CLIP's file is widened, which keeps its rewrites, and LoRAs on its engines."""
    if name in (each.part for each in family.denoisers):
        return bool(family.denoiser.blocks)
    is_clip = type(part.value).__name__.startswith("CLIP")
    return name in TEXT_ENCODERS and not (is_clip or family.is_generic)


def _names(family: Family, parts: Mapping[str, Part]) -> dict[str, tuple[str, ...]]:
    """Those that run at every step come first."""
    stepping = {each.part for each in family.components if each.stage == "denoise"}
    modules = (name for name, part in parts.items() if isinstance(part.value, nn.Module))
    return {
        part: (part, *(each.name for each in family.components if each.part == part))
        for part in sorted(modules, key=lambda name: name not in stepping)
    }


def _check_names(
    setting: str, offloading: OffloadSettings, own: Mapping[str, tuple[str, ...]]
) -> None:
    """The server's settings are for all its models, so any family's names will do."""
    components = (each for family in FAMILIES.values() for each in family.components)
    known = {*own, "safety_checker", *(n for each in components for n in (each.name, each.part))}
    known -= {"controlnet", "upscaler"} if setting == "storage" else set()
    for name in getattr(offloading, setting):
        if name not in known:
            advice = suggestion(name, sorted(known))
            raise FailedPreconditionError(f"{setting} has {quoted(name)}; {advice}", field=setting)
