"""A module as its config and back: all that a build knows of a model."""

from typing import Any

import torch
from torch import nn


def architecture_of(module: Any) -> dict[str, Any]:
    """The module's config with defaults filled in, so that old and new files agree."""
    if hasattr(module, "config_class"):  # a model of transformers
        return {k: v for k, v in module.config.to_dict().items() if not k.startswith("_")}
    used = module._get_init_keys(type(module))
    return {name: value for name, value in module.config.items() if name in used}


def without_weights(kind: Any, config: dict[str, Any]) -> nn.Module:
    with torch.device("meta"):
        module: nn.Module = (
            kind(kind.config_class.from_dict(config))
            if hasattr(kind, "config_class")
            else kind.from_config(config)
        )
    return module.eval().requires_grad_(False)
