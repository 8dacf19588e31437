"""A module built empty, and where in its files each of its tensors is."""

import logging
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from accelerate import init_empty_weights
from torch import Tensor, nn

from warmkiln_service.models import folder, tensor_files
from warmkiln_service.models.mapped import Stored, map_safetensors, offload
from warmkiln_service.models.precision import named_tensors

log = logging.getLogger(__name__)

_WRAPPERS = re.compile(r"\b(text|vision)_model\.")  # transformers 5 has fewer than its files do
_SCALES = ("scale_weight", "weight_scale")


def is_quantised(place: Path) -> bool:
    return bool(folder.read_json(place / "config.json").get("quantization_config"))


def size_on_disk(files: Iterable[Path]) -> int:
    """Of the tensors, by their headers: however many values a byte packs, and with any scales."""
    size = 0
    for file in (each for each in files if each.suffix in tensor_files.ENDINGS):
        header = tensor_files.check(file)
        ranges = (
            entry["data_offsets"] for name, entry in (header or {}).items() if name[:2] != "__"
        )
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
    return _matched(module, _mapped(files))


def find_sources(module: nn.Module, staged: Path, offload_dir: Path) -> dict[str, Stored]:
    found = _mapped(staged.iterdir())
    for file in staged.glob("*.bin"):  # a pickle does not say where its tensors are
        found |= offload(tensor_files.read(file).tensors.items(), offload_dir)
    is_fp8 = any(
        each.dtype.is_floating_point and each.dtype.itemsize == 1 for each in found.values()
    )
    if is_fp8 and any(name.endswith(_SCALES) for name in found):
        raise ValueError("its fp8 weights have scales, which diffusers would leave out")
    if sources := _matched(module, found):
        return sources
    log.info("the tensors of a %s have old names, so it is converted in RAM", type(module).__name__)
    return offload(named_tensors(whole_module(type(module), staged)).items(), offload_dir)


def whole_module(kind: Any, staged: Path, dtype: torch.dtype = torch.float32) -> nn.Module:
    """As its library loads it."""
    safetensors = any(staged.glob("*.safetensors"))
    module, report = kind.from_pretrained(
        staged, dtype=dtype, use_safetensors=safetensors, output_loading_info=True
    )
    # The libraries would fill these with random numbers, and only warn.
    if missing := sorted(report["missing_keys"]):
        raise ValueError(f"{len(missing)} tensors are missing, such as {missing[0]}")
    loaded: nn.Module = module.eval().requires_grad_(False)
    return loaded


def _mapped(files: Iterable[Path]) -> dict[str, Stored]:
    found: dict[str, Stored] = {}
    for file in (each for each in files if each.suffix == ".safetensors"):
        found |= map_safetensors(file, tensor_files.check(file) or {})
    return found


def _matched(module: nn.Module, found: Mapping[str, Stored]) -> dict[str, Stored]:
    """Empty unless the files have every tensor that the module saves."""
    unwrapped = {_WRAPPERS.sub("", name): each for name, each in found.items()}
    saved = _by_tensor(module.state_dict(keep_vars=True).items())
    sources = {}
    for name, tensor in named_tensors(module).items():
        names = saved.get(id(tensor), ())
        candidates = (found.get(n) or unwrapped.get(_WRAPPERS.sub("", n)) for n in names)
        source = next(filter(None, candidates), None) if names else Stored.of(tensor)
        if source is None or source.shape != tensor.shape:
            return {}
        sources[name] = source
    return sources


def _by_tensor(named: Iterable[tuple[str, Tensor]]) -> dict[int, list[str]]:
    """A file has only one of the names of tied weights."""
    names: dict[int, list[str]] = {}
    for name, tensor in named:
        names.setdefault(id(tensor), []).append(name)
    return names
