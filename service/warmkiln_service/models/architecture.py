"""A module as its config and back: all that a build knows of a model."""

import functools
import inspect
import re
from pathlib import Path
from typing import Any

import torch
from torch import nn

from warmkiln.manifests import key_digest
from warmkiln_service.models.precision import named_tensors

_PLAIN = bool, int, float, str, tuple, list


def architecture_of(module: Any) -> dict[str, Any]:
    """The module's config with defaults filled in, so that old and new files agree."""
    if hasattr(module, "config_class"):  # a model of transformers
        return {k: v for k, v in module.config.to_dict().items() if not k.startswith("_")}
    used = module._get_init_keys(type(module))
    return {name: value for name, value in module.config.items() if name in used}


def layers_digest(block: nn.Module) -> str:
    """Equal for two blocks that do the same work, if given the same weights and arguments."""
    layers = dict(block.named_modules())
    processors = {path: vars(each).get("processor") for path, each in layers.items()}
    classes = {_class_of(each) for each in (*layers.values(), *filter(None, processors.values()))}
    files = tuple(sorted(set(map(inspect.getfile, classes))))
    described = {name: str(tuple(each.shape)) for name, each in named_tensors(block).items()}
    for path, layer in layers.items():
        plain = {name: each for name, each in vars(layer).items() if isinstance(each, _PLAIN)}
        plain.pop("layer_idx", None)  # a language model's layers need it only to generate text
        # Some blocks hold their own number, and never read it.
        settings = sorted((n, repr(v)) for n, v in plain.items() if path or _is_read(n, files))
        settings += _read_from(vars(layer).get("config"), files)
        described[f"{path}/"] = repr([_class_of(layer), _class_of(processors[path]), settings])
    return key_digest(described)


def _class_of(held: object) -> type:
    """One of ours that only rounds differently names the class that a script would have."""
    kind: type = vars(type(held)).get("stands_for", type(held))
    return kind


def _read_from(config: Any, files: tuple[str, ...]) -> list[tuple[str, str]]:
    """The layers of transformers hold their model's config."""
    held = sorted(vars(config).items()) if hasattr(config, "to_dict") else []
    return [(n, repr(each)) for n, each in held if n != "dtype" and _is_read(n, files)]


@functools.cache
def _is_read(attribute: str, files: tuple[str, ...]) -> bool:
    use = re.compile(rf"""[."']{attribute}\b(?! = )""")
    return any(use.search(Path(file).read_text("utf-8")) for file in files)


def without_weights(kind: Any, config: dict[str, Any]) -> nn.Module:
    with torch.device("meta"):
        module: nn.Module = (
            kind(kind.config_class.from_dict(config))
            if hasattr(kind, "config_class")
            else kind.from_config(config)
        )
    return module.eval().requires_grad_(False)
