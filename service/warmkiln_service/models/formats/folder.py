"""Reading a diffusers folder as people have it: re-saved, half-downloaded, or from Windows."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from warmkiln.errors import FailedPreconditionError
from warmkiln.text_files import decode_text
from warmkiln_service.models.formats import tensor_files

INDEX_FILE, MODULAR_INDEX_FILE = "model_index.json", "modular_model_index.json"
MAX_TEXT_BYTES = 64 << 20
# Beside its weights, these are all that is read from a part's folder.
SMALL_FILES = (
    "config.json",
    "scheduler_config.json",
    "preprocessor_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "vocab.txt",
    "spiece.model",
    "tokenizer.model",
    "chat_template.jinja",
    "chat_template.json",
    "processor_config.json",
)
_WEIGHT_STEMS = ("diffusion_pytorch_model", "model", "pytorch_model")


def damaged(path: Path, problem: str) -> FailedPreconditionError:
    return FailedPreconditionError(f"{path} {problem}. Download or copy the model again")


def read_text(path: Path) -> str:
    try:
        if path.stat().st_size > MAX_TEXT_BYTES:
            raise damaged(path, f"is over {MAX_TEXT_BYTES >> 20} MiB")
        return decode_text(path.read_bytes())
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


def weight_names(variant: str) -> Iterator[list[str]]:
    """Best first. As in diffusers, a part that lacks the variant has its plain files read."""
    marks = dict.fromkeys([f".{variant}" if variant else "", "", ".fp16", ".bf16"])
    for kind in ("safetensors", "bin"):  # pickles load with weights_only, so they run no code
        for mark in marks:
            endings = f"{mark}.{kind}", f".{kind}.index{mark}.json", f".{kind}{mark}.index.json"
            yield [stem + ending for ending in dict.fromkeys(endings) for stem in _WEIGHT_STEMS]


def find_weights(part: Path, variant: str) -> Path | None:
    paths = (part / name for names in weight_names(variant) for name in names)
    return next(filter(Path.is_file, paths), None)


def shards_of(index: Path) -> list[str]:
    places = read_json(index).get("weight_map")
    if not isinstance(places, dict):
        raise damaged(index, "has no weight_map")
    shards = sorted(set(map(str, places.values())))
    for shard in shards:
        if Path(shard).name != shard or not shard.endswith((".safetensors", ".bin")):
            raise damaged(index, f"names {shard!r}, which is not a weight file beside it")
    return shards


def weight_files(part: Path, variant: str) -> dict[str, Path]:
    """A module's weight files, by the names under which its library looks for them."""
    first = find_weights(part, variant)
    if first is None:
        raise damaged(part, "has no .safetensors or .bin weights")
    stem = first.name.partition(".")[0]
    kind = "bin" if ".bin" in first.suffixes else "safetensors"
    is_index = first.suffix == ".json"
    files = {shard: part / shard for shard in shards_of(first)} if is_index else {}
    files[f"{stem}.{kind}.index.json" if is_index else f"{stem}.{kind}"] = first
    for path in files.values():
        if not path.is_file():
            raise damaged(first, f"names {path.name!r}, which is not beside it")
        if path.suffix != ".json":
            tensor_files.check(path)
    return files
