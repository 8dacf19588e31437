"""Writes a module's weights as they come, so that they are never all in memory."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path

from safetensors.torch import save_file
from torch import Tensor

DIFFUSERS_STEM = "diffusion_pytorch_model"
_SHARD_BYTES = 1 << 30


def write_shards(tensors: Iterable[tuple[str, Tensor]], folder: Path, stem: str) -> None:
    places = dict[str, str]()
    for number, shard in enumerate(_shards(tensors), 1):
        save_file(shard, file := folder / f"{stem}-{number:05}.safetensors", {"format": "pt"})
        places |= dict.fromkeys(shard, file.name)
        shard.clear()  # or else it would stay while the next is filled
    index = json.dumps({"metadata": {}, "weight_map": places})
    (folder / f"{stem}.safetensors.index.json").write_text(index)


def _shards(tensors: Iterable[tuple[str, Tensor]]) -> Iterator[dict[str, Tensor]]:
    shard = dict[str, Tensor]()
    size = 0
    for name, tensor in tensors:
        shard[name] = tensor
        size = size + tensor.nbytes
        if size >= _SHARD_BYTES:
            yield shard
            shard = {}
            size = 0
    if shard:
        yield shard
