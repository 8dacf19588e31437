"""One module of a single file, matched to its class from the header, and written once as a folder.

Each tensor keeps its type or its quantisation, and only one shard is in memory at a time.
"""

import copy
import json
import logging
import re
import shutil
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import diffusers
import torch
from torch import Tensor, nn

from warmkiln.errors import FailedPreconditionError
from warmkiln.manifests import key_digest
from warmkiln_service.models.architecture import without_weights
from warmkiln_service.models.formats import accounting
from warmkiln_service.models.formats.sections import FileTensor, Section
from warmkiln_service.models.formats.shards import DIFFUSERS_STEM, write_shards
from warmkiln_service.models.mapped import Stored
from warmkiln_service.models.parts import digest_config
from warmkiln_service.models.quantized.packed_tensors import pieces
from warmkiln_service.models.sources.source import Source
from warmkiln_service.models.sources.weight_store import WeightStore

log = logging.getLogger(__name__)

_RECORD_FILE, _RECORD_VERSION = "conversion.json", 2
# transformers' classes, and the files that were saved from them, differ in these.
WRAPPERS = re.compile(r"^((model|language_model|text_model)\.)+")


@dataclass(frozen=True)
class Conversion:
    path: Path  # of the file
    prefix: str  # of its section there
    kind: Any
    config: Mapping[str, Any]
    meta_module: nn.Module
    tensors: Mapping[str, Stored]  # by the module's names
    accounted_for: frozenset[str]  # the file's tensors that are used, or known to have no effect

    @property
    def saved(self) -> dict[str, Stored]:
        return dict(piece for name, each in self.tensors.items() for piece in pieces(name, each))

    def source(self, store: WeightStore) -> Source:
        """The folder, which is written unless it is there already."""
        digest = store.pin(self.path, copy=False)[1]
        saved = self.saved
        recipe = {
            "prefix": self.prefix,
            "config": digest_config(self.config),
            "tensors": key_digest({n: f"{each.dtype} {each.shape}" for n, each in saved.items()}),
            "by": diffusers.__version__,
        }
        done = store.conversions(digest) / key_digest(recipe)
        if _record_in(done).get("digests", ()) != _digests(done, store):
            log.info("converting the %s of %s, once", self.kind.__name__, self.path)
            _remove_outdated(done)
            (partial := done.with_suffix(".partial")).mkdir(parents=True)
            (partial / "config.json").write_text(json.dumps(self.config))
            stem = "model" if hasattr(self.kind, "config_class") else DIFFUSERS_STEM
            write_shards(((name, _copied(each)) for name, each in saved.items()), partial, stem)
            if store.pin(self.path, copy=False)[1] != digest:
                raise FailedPreconditionError(
                    f"{self.path} changed while it was being read: wait until it is written"
                )
            partial.rename(done)
            record = {"version": _RECORD_VERSION, "digests": _digests(done, store)}
            (done / _RECORD_FILE).write_text(json.dumps(record))
        return Source(done, mutable=False)


def matched(section: Section, kind: Any, config: Mapping[str, Any], inert: str = "") -> Conversion:
    """`section` has the library's names. Raises ValueError if it does not hold that module.

    `inert` matches the start of the names of further tensors that have no effect.
    """
    module = without_weights(kind, copy.deepcopy(dict(config)))
    held = {_bare(kind, name): each for name, each in section.tensors.items()}
    # A file needs only one of the names of tied weights.
    tied: dict[Tensor, list[str]] = {}
    for name, tensor in module.state_dict(keep_vars=True).items():
        tied.setdefault(tensor, []).append(name)
    tensors = dict[str, Stored]()
    missing = list[str]()
    quantised = list[str]()
    used = {each.origin for name, each in held.items() if inert and re.match(inert, name)}
    for wanted, names in tied.items():
        found = {name: held[key] for name in names if (key := _bare(kind, name)) in held}
        if not found:
            missing.append(names[0])
            continue
        name, first = next(iter(found.items()))
        tensors[name] = _in_shape(first, wanted.shape)
        used.update(each.origin for each in found.values())
        if wanted.is_floating_point() and not first.stored.dtype.is_floating_point:
            quantised.append(first.origin)
    if missing:
        raise ValueError(f"{len(missing)} tensors are missing, such as {missing[0]}")
    accounting.refuse(section.path, "quantised tensor", quantised, "use a file that has its scales")
    return Conversion(
        path=section.path,
        prefix=section.prefix,
        kind=kind,
        config=config,
        meta_module=module,
        tensors=tensors,
        accounted_for=frozenset(used),
    )


def _bare(kind: Any, name: str) -> str:
    return WRAPPERS.sub("", name) if hasattr(kind, "config_class") else name


def _in_shape(tensor: FileTensor, shape: torch.Size) -> Stored:
    """Files add or leave out sides of 1, and store some tables flat."""
    given = tensor.stored.shape
    if given == shape:
        return tensor.stored
    is_flat = len(given) == 1 and given.numel() == shape.numel()
    if not is_flat and [n for n in given if n != 1] != [n for n in shape if n != 1]:
        raise ValueError(f"{tensor.origin} has the size {list(given)}, and not {list(shape)}")
    return tensor.changed(shape, lambda values: values.reshape(shape)).stored


def _copied(stored: Stored) -> Tensor:
    """A pickle's tensors may share their memory, which safetensors refuses."""
    return stored.read().clone(memory_format=torch.contiguous_format)


def _record_in(place: Path) -> dict[str, Any]:
    with suppress(FileNotFoundError, ValueError):
        return dict(json.loads((place / _RECORD_FILE).read_bytes()))
    return {}


def _digests(done: Path, store: WeightStore) -> dict[str, str]:
    files = (each for each in done.glob("*") if each.name != _RECORD_FILE)
    return {each.name: store.pin(each, copy=False)[1] for each in files}


def _remove_outdated(done: Path) -> None:
    """What is left of this conversion, and the file's conversions of an earlier version."""
    for each in done.parent.glob("*"):
        is_earlier = _record_in(each).get("version", _RECORD_VERSION) < _RECORD_VERSION
        if is_earlier or each.stem == done.name:
            shutil.rmtree(each)
