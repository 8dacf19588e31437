"""A module built empty, and where in its files each of its tensors is."""

import logging
import re
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from accelerate import init_empty_weights
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming, rename_source_key

from warmkiln_service.models.formats import accounting, folder, tensor_files
from warmkiln_service.models.mapped import Stored, offload
from warmkiln_service.models.precision import named_tensors
from warmkiln_service.models.quantized.packed_tensors import joined

log = logging.getLogger(__name__)

_WRAPPERS = re.compile(r"\b(text|vision)_model\.")  # transformers 5 has fewer than its files do
# Positions are always 0, 1, 2 and so on. The rest are the other half of a CLIP, and heads.
_INERT = r"position_ids$|^((vision_model|visual_projection|text_projection|lm_head)\.|logit_scale$)"


def is_quantised(place: Path) -> bool:
    return bool(folder.read_json(place / "config.json").get("quantization_config"))


def size_on_disk(files: Iterable[Path]) -> int:
    """Of the tensors, by their headers: however many values a byte packs, and with any scales."""
    size = 0
    for file in (each for each in files if each.suffix in tensor_files.ENDINGS):
        header = tensor_files.check(file)
        ranges = tensor_files.byte_ranges(header or {})
        size += file.stat().st_size if header is None else sum(end - start for start, end in ranges)
    return size


def empty_module(kind: Any, place: Path) -> nn.Module:
    """Its parameters are on the meta device. Buffers are real, as files leave some out."""
    with init_empty_weights(include_buffers=False):
        if hasattr(kind, "config_class"):
            module = kind(kind.config_class.from_pretrained(place, dtype=torch.float32))
        else:
            module = kind.from_config(kind.load_config(place))
    if hasattr(module, "tie_weights"):
        module.tie_weights()
    made: nn.Module = module.eval().requires_grad_(False)
    return made


def mapped_sources(module: nn.Module, files: Iterable[Path]) -> dict[str, Stored]:
    """Empty unless headers alone say where every tensor is."""
    found, metadata = _mapped(files)
    return _matched(module, joined(found, type(module).__name__, metadata))[0]


def find_sources(
    module: nn.Module, staged: Path, origin: Path, offload_dir: Path
) -> dict[str, Stored]:
    found, metadata = _mapped(staged.iterdir())
    for file in staged.glob("*.bin"):  # a pickle does not say where its tensors are
        found |= offload(tensor_files.read(file).tensors.items(), offload_dir)
    found = joined(found, origin, metadata)
    sources, used = _matched(module, found)
    if sources:
        _refuse_unused(module, origin, found, used)
        return sources
    log.info("the tensors of a %s have old names, so it is converted in RAM", type(module).__name__)
    converted = whole_module(type(module), staged, origin)
    return offload(named_tensors(converted).items(), offload_dir)


def whole_module(
    kind: Any, staged: Path, origin: Path, dtype: torch.dtype = torch.float32
) -> nn.Module:
    """As its library loads it."""
    safetensors = any(staged.glob("*.safetensors"))
    module, report = kind.from_pretrained(
        staged, dtype=dtype, use_safetensors=safetensors, output_loading_info=True
    )
    # The libraries would fill these with random numbers, and only warn.
    if missing := sorted(report["missing_keys"]):
        raise ValueError(f"{len(missing)} tensors are missing, such as {missing[0]}")
    _refuse_unused(module, origin, report["unexpected_keys"], ())
    loaded: nn.Module = module.eval().requires_grad_(False)
    return loaded


def _refuse_unused(
    module: nn.Module, origin: Path, held: Iterable[str], used: Collection[str]
) -> None:
    ignored = getattr(module, "_keys_to_ignore_on_load_unexpected", None) or ()
    unused = accounting.unaccounted(held, used, re.compile("|".join([_INERT, *ignored])))
    fix = f"give a plain {type(module).__name__}, with any adapter merged or in a file of its own"
    accounting.refuse(origin, "tensor", unused, fix)


def _mapped(files: Iterable[Path]) -> tuple[dict[str, Stored], dict[str, str]]:
    found = dict[str, Stored]()
    metadata = dict[str, str]()
    for file in (each for each in files if each.suffix == ".safetensors"):
        tensors, stated = tensor_files.mapped(file)
        found |= tensors
        metadata |= stated
    return found, metadata


def _matched(module: nn.Module, found: Mapping[str, Stored]) -> tuple[dict[str, Stored], set[str]]:
    """With the names in `found` that were taken. Empty unless it has all that the module saves."""
    unwrapped = {_WRAPPERS.sub("", ours): name for name, ours in _renamed(module, found).items()}
    saved = _by_tensor(module.state_dict(keep_vars=True).items())
    sources = {}
    used = set()
    for name, tensor in named_tensors(module).items():
        names = saved.get(id(tensor), [name])
        keys = [n if n in found else unwrapped.get(_WRAPPERS.sub("", n), "") for n in names]
        used.update(keys)  # an older file may hold a buffer that the module now makes itself
        source = next((found[key] for key in keys if key), None)
        source = source if id(tensor) in saved else Stored.of(tensor)
        if source is None or source.shape != tensor.shape:
            return {}, set()
        if tensor.is_floating_point() and not source.dtype.is_floating_point:
            raise ValueError(
                f"{name} is quantised to {source.dtype}, which its config does not say"
            )
        sources[name] = source
    return sources, used


def _renamed(module: Any, names: Iterable[str]) -> dict[str, str]:
    """As transformers renames a file's tensors. Loading a language model whole takes much RAM."""
    if not isinstance(module, PreTrainedModel):
        return {name: name for name in names}
    rules = [each for each in get_model_conversion_mapping(module) if type(each) is WeightRenaming]
    start = module.base_model_prefix
    own = module.state_dict()
    return {name: rename_source_key(name, rules, [], start, own)[0] for name in names}


def _by_tensor(named: Iterable[tuple[str, Tensor]]) -> dict[int, list[str]]:
    """A file has only one of the names of tied weights."""
    names: dict[int, list[str]] = {}
    for name, tensor in named:
        names.setdefault(id(tensor), []).append(name)
    return names
