"""PEFT's config, which a LoRA may have in its metadata or in a file beside it."""

import math
import re
from collections.abc import Mapping
from typing import Any

from warmkiln_service.models.formats import accounting

_PARTS = "unet", "transformer", "text_encoder", "text_encoder_2", "text_encoder_3"
_USUAL_ALPHA = 8
_USED = "lora_alpha", "alpha_pattern", "use_rslora"
_INERT = re.compile(
    # Where it came from, and how it was trained.
    r"^(task_type|auto_mapping|peft_version|base_model_name_or_path|revision|inference_mode"
    r"|lora_dropout|runtime_config|megatron_core|qalora_group_size|eva_config"
    # Its tensors say these themselves.
    r"|r|rank_pattern|target_modules|exclude_modules|layers_to_transform|layers_pattern"
    r"|use_dora|lora_bias"
    # PEFT itself overrides it for a linear layer.
    r"|fan_in_fan_out)$"
)
# The other ways to start one change the base weights too, and the file does not hold that change.
_PLAIN_VALUES: Mapping[str, tuple[object, ...]] = {
    "peft_type": ("LORA",),
    "bias": ("none",),
    "init_lora_weights": (True, "gaussian", "eva", "orthogonal"),
}
_MOST_REPEATS = 3  # in a pattern, or else matching it could take for ever


def check(label: str, settings: Mapping[str, Any]) -> None:
    """An option that is off has no effect, whatever it is."""
    on = {key: value for key, value in settings.items() if value}
    plain = [key for key, value in on.items() if value in _PLAIN_VALUES.get(_bare(key), ())]
    unused = accounting.unaccounted({_bare(key) for key in on.keys() - plain}, _USED, _INERT)
    fix = "merge it into the model with PEFT, or save it as a plain LoRA"
    accounting.refuse(label, "setting", unused, fix)


def factor(settings: Mapping[str, Any], key: str, path: str, rank: int, alpha: Any) -> float:
    """`key` is the layer's name in the file, and `alpha` is what its tensors say, if anything."""
    start = f"{key.partition('.')[0]}."
    own = {name: value for name, value in settings.items() if name == _bare(name)}
    own |= {_bare(name): value for name, value in settings.items() if name.startswith(start)}
    if alpha is None:
        patterns = (own.get("alpha_pattern") or {}).items()
        special = (
            value for each, value in patterns if _matches(each, path, key.removeprefix(start))
        )
        alpha = next(special, own.get("lora_alpha", _USUAL_ALPHA if own else rank))
    return float(alpha) / (math.sqrt(rank) if own.get("use_rslora") else rank)


def _bare(key: str) -> str:
    """diffusers writes the settings of each part under its name."""
    part, _, name = key.partition(".")
    return name if part in _PARTS and name else key


def _matches(pattern: str, *names: str) -> bool:
    if re.search(r"\)[*+{]", pattern) or sum(map(pattern.count, "*+{")) > _MOST_REPEATS:
        raise ValueError("an alpha_pattern repeats too much")
    return any(re.fullmatch(rf"(.*\.)?({pattern})", each) for each in names)
