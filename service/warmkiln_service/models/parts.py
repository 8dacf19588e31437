"""Loading one subfolder of a checkpoint, and hashing what it holds."""

import hashlib
import json
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import nn

from warmkiln.manifests import key_digest
from warmkiln_service.models import folder
from warmkiln_service.models.snapshots import Snapshots
from warmkiln_service.models.sources import Source
from warmkiln_service.models.weights import Weights

# These say how a file was saved, and not what the model is.
_PROVENANCE = ("_name_or_path", "name_or_path", "_diffusers_version", "transformers_version")


@dataclass(frozen=True, eq=False)
class Part:
    value: Any  # a module, tokenizer, scheduler or image processor
    hash: str  # of its contents: never a name, path or date

    @cached_property
    def weights(self) -> Weights:
        return Weights(self.value)


def load_part(source: Source, kind: Any, snapshots: Snapshots, device: torch.device) -> Part:
    """The library loads from a private folder that holds exactly what was hashed."""
    is_module = issubclass(kind, nn.Module)
    origin = source.fetched(with_weights=is_module)
    texts = [file for file in folder.SMALL_FILES if (origin / file).exists()]
    if is_module and "config.json" not in texts:
        raise folder.damaged(origin / "config.json", "is missing")
    if not texts:
        raise folder.damaged(origin, "is missing or empty")
    with tempfile.TemporaryDirectory(prefix="warmkiln-") as scratch:
        staged = Path(scratch)
        digests = {file: _stage_text(origin / file, staged / file) for file in texts}
        for file, (pinned, digest) in (pin_weights(source, snapshots) if is_module else {}).items():
            digests[file] = digest
            (staged / file).symlink_to(pinned)
        try:
            value = _load_module(kind, staged) if is_module else _load_other(kind, staged)
        except Exception as error:  # a damaged file fails in any of a dozen libraries' own ways
            cause = " ".join(str(error).replace(scratch, origin.name).split())[:240]
            raise folder.damaged(origin, f"did not load ({cause})") from error
    return Part(value.to(device) if is_module else value, key_digest(digests))


def pin_weights(source: Source, snapshots: Snapshots) -> dict[str, tuple[Path, str]]:
    files = folder.weight_files(source.path, source.variant)
    return {name: snapshots.pin(path, copy=source.mutable) for name, path in files.items()}


def digest_config(config: Mapping[str, Any]) -> str:
    kept = {key: value for key, value in config.items() if key not in _PROVENANCE}
    return hashlib.sha256(json.dumps(kept, sort_keys=True).encode()).hexdigest()


def _stage_text(origin: Path, staged: Path) -> str:
    if origin.suffix == ".json":
        config = folder.read_json(origin)
        staged.write_text(json.dumps(config))
        return digest_config(config)
    text = origin.read_bytes() if origin.suffix == ".model" else folder.read_text(origin).encode()
    staged.write_bytes(text)
    return hashlib.sha256(text).hexdigest()


def _load_other(kind: Any, staged: Path) -> Any:
    return kind.from_pretrained(staged, trust_remote_code=False)


def _load_module(kind: Any, staged: Path) -> Any:
    safetensors = any(staged.glob("*.safetensors"))
    module, report = kind.from_pretrained(
        staged, dtype=torch.float32, use_safetensors=safetensors, output_loading_info=True
    )
    # The libraries would fill these with random numbers, and only warn.
    if missing := sorted(report["missing_keys"]):
        raise ValueError(f"{len(missing)} tensors are missing, such as {missing[0]}")
    return module.eval().requires_grad_(False)
