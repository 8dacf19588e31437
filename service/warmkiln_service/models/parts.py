"""Loading one subfolder of a checkpoint, and hashing what it holds."""

import hashlib
import json
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn

from warmkiln.errors import WarmkilnError
from warmkiln.manifests import key_digest
from warmkiln_hosting.error_text import gist
from warmkiln_service.config.recipe import Precision
from warmkiln_service.models.formats import folder, modules, tensor_files
from warmkiln_service.models.precision import DTYPES
from warmkiln_service.models.sources.source import Source
from warmkiln_service.models.sources.weight_store import WeightStore
from warmkiln_service.models.weights import CPU, Weights

# These say how a file was saved, and not what the model is.
_PROVENANCE = ("_name_or_path", "name_or_path", "_diffusers_version", "transformers_version")
_STATISTICS = "running_mean", "running_var"


@dataclass(frozen=True, eq=False)
class Part:
    value: Any  # a module, tokenizer, scheduler or image processor
    hash: str  # of its contents: never a name, path or date
    weights: Weights | None = None  # then `value` is a meta module, which never runs
    fixed_size: int = 0  # of a module that its library has loaded, and that cannot move
    fixed_precision: Precision = "fp32"  # of such a module
    has_guessed_config: bool = False  # it came in a file with no config beside it


def load_part(
    source: Source,
    kind: Any,
    weight_store: WeightStore,
    device: torch.device,
    offload_dir: Path,
    precision_for: Callable[[Any], Precision],
) -> Part:
    """The library loads from a private folder that holds exactly what was hashed.

    `precision_for` is given the config of a quantised module, which its library must load whole.
    """
    is_module = issubclass(kind, nn.Module)
    origin = source.fetched(with_weights=is_module)
    texts = [file for file in folder.SMALL_FILES if (origin / file).exists()]
    if is_module and "config.json" not in texts:
        raise folder.damaged(origin / "config.json", "is missing")
    if not (texts or source.texts):
        raise folder.damaged(origin, "is missing or empty")
    with tempfile.TemporaryDirectory(prefix="warmkiln-") as scratch:
        staged = Path(scratch)
        digests = {file: _stage_text(origin / file, staged / file) for file in texts}
        for file in source.texts.keys() - texts:
            (staged / file).write_text(source.texts[file], "utf-8")
            digests[file] = hashlib.sha256(source.texts[file].encode()).hexdigest()
        digests |= {option: repr(value) for option, value in source.options.items()}
        for file, (pinned, digest) in (
            pin_weights(source, weight_store) if is_module else {}
        ).items():
            digests[file] = digest
            (staged / file).symlink_to(pinned)
        origin = source.weights.path if source.weights else origin
        try:
            if is_module and modules.is_quantised(staged):
                precision = precision_for(config_in(staged))
                module = modules.whole_module(kind, staged, origin, DTYPES[precision]).to(device)
                size = modules.size_on_disk(staged.iterdir())
                return Part(module, key_digest(digests), None, size, precision)
            if is_module:
                return _open_module(kind, staged, origin, key_digest(digests), device, offload_dir)
            value = kind.from_pretrained(staged, trust_remote_code=False, **source.options)
            return Part(value, key_digest(digests))
        except Exception as error:  # a damaged file fails in any of a dozen libraries' own ways
            if isinstance(error, WarmkilnError) and scratch not in str(error):
                raise
            cause = gist(str(error).replace(scratch, origin.name), 240)
            raise folder.damaged(origin, f"did not load ({cause})") from error


def pin_weights(source: Source, weight_store: WeightStore) -> dict[str, tuple[Path, str]]:
    if file := source.weights:
        return {_name_for(file.path): weight_store.pin(file.path, copy=file.mutable)}
    files = folder.weight_files(source.path, source.variant)
    return {name: weight_store.pin(path, copy=source.mutable) for name, path in files.items()}


def _name_for(file: Path) -> str:
    return "pytorch_model.bin" if tensor_files.check(file) is None else "model.safetensors"


def config_in(place: Path) -> SimpleNamespace:
    return SimpleNamespace(**folder.read_json(place / "config.json"))


def digest_config(config: Mapping[str, Any]) -> str:
    kept = {key: value for key, value in config.items() if key not in _PROVENANCE}
    return hashlib.sha256(json.dumps(kept, sort_keys=True).encode()).hexdigest()


def _stage_text(origin: Path, staged: Path) -> str:
    if origin.suffix == ".json":
        config = folder.read_json(origin)
        staged.write_text(json.dumps(config))
        return digest_config(config)
    text = origin.read_bytes() if origin.suffix == ".model" else folder.read_text(origin).encode()
    if not text and origin.name == "merges.txt":  # the tokenizer would spell every word out
        raise folder.damaged(origin, "is empty")
    staged.write_bytes(text)
    return hashlib.sha256(text).hexdigest()


def _open_module(
    kind: Any, staged: Path, origin: Path, digest: str, device: torch.device, offload_dir: Path
) -> Part:
    meta_module = modules.empty_module(kind, staged)
    weights = Weights(
        meta_module, modules.find_sources(meta_module, staged, origin, offload_dir), device
    )
    # Pipelines read these few themselves, such as a prior's mean.
    for name, _ in list(meta_module.named_parameters(recurse=False)):
        tensor = weights.read(name, "fp32", device)
        setattr(meta_module, name, nn.Parameter(tensor, requires_grad=False))
    for name, buffer in list(meta_module.named_buffers()):  # and FLUX.2's mean of latents
        if name.endswith(_STATISTICS):
            buffer.copy_(weights.read(name, "fp32", CPU))
    return Part(meta_module, digest, weights)
