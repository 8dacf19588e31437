"""Loads the modules of a pipeline that is ONNX already."""

import os
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor

from warmkiln.errors import BuildFailedError, FailedPreconditionError
from warmkiln.manifests import key_digest
from warmkiln_service.backends.base import Runner
from warmkiln_service.models.architecture import without_weights
from warmkiln_service.models.formats import folder
from warmkiln_service.models.parts import Part, digest_config
from warmkiln_service.models.sources.weight_store import WeightStore

OpenGraph = Callable[[Path], Runner]

_GRAPH_FILE = "model.onnx"
_MOST_FILES = 4096  # an exporter may write each tensor to a file of its own
_HALVES = MappingProxyType({"vae": ("_decoder", "_encoder")})
# diffusers' own script wrote no configs, and was for Stable Diffusion 1.x and 2.x.
_USUAL_CONFIGS: Mapping[str, Mapping[str, Any]] = MappingProxyType(
    {
        "unet": {"sample_size": 64, "cross_attention_dim": 768},
        "text_encoder": {"hidden_size": 768, "num_attention_heads": 12},
        "vae": {
            "block_out_channels": (128, 256, 512, 512),
            "down_block_types": ("DownEncoderBlock2D",) * 4,
            "up_block_types": ("UpDecoderBlock2D",) * 4,
        },
        "safety_checker": {},
    }
)


def is_exported(path: Path) -> bool:
    unet = path / "unet"
    return (unet / _GRAPH_FILE).is_file() and folder.find_weights(unet, "") is None


def load_exported(
    path: Path, name: str, kind: Any, is_sd1: bool, weight_store: WeightStore, open_graph: OpenGraph
) -> Part:
    places = {half: path / (name + half) for half in _HALVES.get(name, ("",))}
    places = {half: each for half, each in places.items() if half != "_encoder" or each.is_dir()}
    graphs = {}
    digests = {}
    for half, place in places.items():
        graphs[half], digests[place.name] = _open(place, weight_store, open_graph)
    file = next(iter(places.values())) / "config.json"
    if file.exists() or not is_sd1 or name not in _USUAL_CONFIGS:
        config = folder.read_json(file)
    else:
        config = dict(_USUAL_CONFIGS[name])
        if name == "unet" and isinstance(channels := graphs[""].sizes["sample"][1], int):
            config["in_channels"] = channels
    module: Any = without_weights(kind, config)
    module.graphs = graphs
    if name == "safety_checker":
        module.forward = lambda clip_input, images: _check(graphs[""], clip_input, images)
    size = sum(file.stat().st_size for place in places.values() for file in place.iterdir())
    return Part(module, key_digest(digests | {"config": digest_config(config)}), fixed_size=size)


def _open(place: Path, weight_store: WeightStore, open_graph: OpenGraph) -> tuple[Any, str]:
    """From copies that nobody changes, because the runtime maps its files."""
    if not (place / _GRAPH_FILE).is_file():
        raise folder.damaged(place / _GRAPH_FILE, "is missing")
    files = [each for each in place.iterdir() if each.is_file() and each.suffix != ".json"]
    files = [each for each in files if not each.name.startswith(".")]
    if len(files) > _MOST_FILES:
        raise FailedPreconditionError(f"{place} has over {_MOST_FILES} files: join its weights")
    with tempfile.TemporaryDirectory(dir=weight_store.folder) as staged:
        digests = {}
        for each in files:
            pinned, digests[each.name] = weight_store.pin(each, copy=True)
            os.link(pinned, Path(staged, each.name))  # it refuses a symbolic link out of the folder
        try:
            return open_graph(Path(staged, _GRAPH_FILE)), key_digest(digests)
        except BuildFailedError as error:
            raise FailedPreconditionError(f"{place / _GRAPH_FILE} did not load: {error}") from error


def _check(graph: Runner, clip_input: Tensor, images: Tensor) -> tuple[Tensor, list[bool]]:
    *_, caught = graph({"clip_input": clip_input, "images": images.permute(0, 2, 3, 1)}).values()
    return torch.where(caught.bool()[:, None, None, None], 0, images), caught.bool().tolist()
