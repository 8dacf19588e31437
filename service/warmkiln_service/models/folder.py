"""Reading a diffusers folder as people have it: re-saved, half-downloaded, or from Windows."""

import json
from pathlib import Path
from typing import Any

from warmkiln.errors import FailedPreconditionError
from warmkiln_cache.hosting.settings import decode_text

INDEX_FILE = "model_index.json"
MAX_TEXT_BYTES = 64 << 20
# Best first. Pickles load with weights_only, so they run no code.
WEIGHT_ENDINGS = (
    ".safetensors",
    ".safetensors.index.json",
    ".fp16.safetensors",
    ".bin",
    ".fp16.bin",
)
WEIGHT_STEMS = ("diffusion_pytorch_model", "model", "pytorch_model")


def damaged(path: Path, problem: str) -> FailedPreconditionError:
    return FailedPreconditionError(f"{path} {problem}. Download or copy the model again")


def read_text(path: Path) -> str:
    try:
        if path.stat().st_size > MAX_TEXT_BYTES:
            raise damaged(path, f"is over {MAX_TEXT_BYTES >> 20} MiB")
        return decode_text(path.read_bytes()).replace("\r\n", "\n")
    except FileNotFoundError:
        raise damaged(path, "is missing") from None
    except UnicodeDecodeError:
        raise damaged(path, "is not text") from None


def read_json(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise damaged(path, f"is not valid JSON ({error})") from None
    if not isinstance(value, dict):
        raise damaged(path, "is not a JSON object")
    return value


def find_weights(part: Path) -> Path | None:
    names = (stem + ending for ending in WEIGHT_ENDINGS for stem in WEIGHT_STEMS)
    return next((part / name for name in names if (part / name).is_file()), None)


def weight_files(part: Path) -> dict[str, Path]:
    """A module's weight files, by the names under which its library looks for them."""
    first = find_weights(part)
    if first is None:
        raise damaged(part, "has no .safetensors or .bin weights")
    files = {first.name.replace(".fp16.", "."): first}
    if first.suffix == ".json":
        shards = read_json(first).get("weight_map")
        if not isinstance(shards, dict):
            raise damaged(first, "has no weight_map")
        for shard in sorted(set(map(str, shards.values()))):
            if Path(shard).name != shard or not (part / shard).is_file():
                raise damaged(first, f"names {shard!r}, which is not beside it")
            files[shard] = part / shard
    for path in files.values():
        with path.open("rb") as file:
            if file.read(23) == b"version https://git-lfs":
                raise FailedPreconditionError(
                    f"{path} is a Git LFS pointer, not weights: run `git lfs pull` in the folder"
                )
    return files
