"""Runs diffusers' converter on a single file's tensors, and finds out which of them it took."""

import bisect
import itertools
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from diffusers import ModelMixin
from diffusers.loaders import single_file_utils as conversions
from diffusers.loaders.single_file_model import SINGLE_FILE_LOADABLE_CLASSES
from torch import Tensor

from warmkiln_service.models.mapped import Stored
from warmkiln_service.models.modules import empty_module
from warmkiln_service.models.packed_tensors import pieces
from warmkiln_service.models.shards import DIFFUSERS_STEM, write_shards

DENOISER_MARK = "model.diffusion_model."
_T5_MARK = "text_encoders.t5xxl.transformer."
_FIRST_TAG = 2  # a converter may fill in zeros and ones of its own
_CLIP_L_PROJECTION = "text_encoders.clip_l.transformer.text_projection.weight"


def keeps_types(kind: Any) -> bool:
    """Whole and at fp32, a 20B model would take 80 GB of RAM."""
    return str(kind.__name__).endswith(("Transformer2DModel", "T5EncoderModel"))


def convert(kind: Any, held: Mapping[str, Stored], place: Path) -> list[str]:
    """Writes weights beside the config in `place`, and names the tensors that went into them."""
    if keeps_types(kind):
        return _convert_by_rows(kind, held, place)
    module, used = _convert_whole(kind, held, place)
    module.save_pretrained(place)
    return used


def _convert_by_rows(kind: Any, held: Mapping[str, Stored], place: Path) -> list[str]:
    """These converters only rename, and cut or reorder rows, which a packed tensor has too.

    So they run on a number for each row, and those that come out say which rows go where.
    """
    module, names = empty_module(kind, place), list(held)
    rows = [(held[name].shape or [1])[0] for name in names]
    starts = list(itertools.accumulate(rows, initial=_FIRST_TAG))
    tags = {
        name: torch.arange(start, start + count).view(-1, *[1] * (len(held[name].shape) - 1))
        for name, start, count in zip(names, starts, rows, strict=False)
    }
    wanted, used = {name: each.shape for name, each in module.state_dict().items()}, set[str]()
    own = {name.removeprefix(_T5_MARK).removeprefix(DENOISER_MARK): t for name, t in tags.items()}
    is_renamed = isinstance(module, ModelMixin) and not wanted.keys() <= own.keys()
    made = _renamed(kind, own, module.config) if is_renamed else own

    def converted() -> Iterator[tuple[str, Tensor]]:
        for key in (each for each in wanted if each in made):
            numbers = made[key].flatten().long()
            at = bisect.bisect(starts, int(numbers[0])) - 1
            chosen, source = numbers - starts[at], held[names[at]]
            is_of_one = at >= 0 and chosen.min() >= 0 and chosen.max() < rows[at]
            if not is_of_one or len(chosen) * source.shape[1:].numel() != wanted[key].numel():
                raise ValueError(f"{key} has another size")
            used.add(names[at])
            yield from _rows_of(key, source, chosen, wanted[key])

    # A file has only one of the names of tied weights.
    tied = {id(each) for name, each in module.state_dict(keep_vars=True).items() if name in made}
    if missing := [n for n, t in module.state_dict(keep_vars=True).items() if id(t) not in tied]:
        raise ValueError(f"{len(missing)} tensors are missing, such as {missing[0]}")
    write_shards(converted(), place, DIFFUSERS_STEM if isinstance(module, ModelMixin) else "model")
    return sorted(used)


def _renamed(kind: Any, tags: Mapping[str, Tensor], config: Any) -> dict[str, Tensor]:
    rename = SINGLE_FILE_LOADABLE_CLASSES[kind.__name__]["checkpoint_mapping_fn"]
    try:
        return dict(rename(checkpoint=dict(tags), config=config))
    except KeyError as error:
        raise ValueError(f"it lacks a tensor or has an unknown one, named with {error}") from None


def _rows_of(
    key: str, source: Stored, chosen: Tensor, shape: torch.Size
) -> Iterator[tuple[str, Tensor]]:
    if source.shape[1:] != shape[1:] or not source.shape:
        yield key, torch.atleast_1d(source.read())[chosen].reshape(shape)
        return
    for name, piece in pieces(key, source):
        yield name, piece.read().index_select(0, chosen)


def _convert_whole(kind: Any, held: Mapping[str, Stored], config: Path) -> tuple[Any, list[str]]:
    """The module, and the names of the tensors that went into it.

    Converters only rename, cut and reorder, and do not say what they leave. So a first run is on
    tensors that are each filled with their own number, and those that come out were used.
    """
    names = dict(enumerate(held, _FIRST_TAG))
    tagged = {
        name: torch.tensor(float(tag)).expand(held[name].shape) for tag, name in names.items()
    }
    results = _converted(kind, tagged, config).state_dict().values()
    corners = {int(each[(at,) * each.ndim]) for each in results for at in (0, -1) if each.numel()}
    used = [names[tag] for tag in sorted(corners & names.keys())]
    del results
    # Detection reads the names and sizes of the others.
    return _converted(kind, tagged | {name: held[name].read() for name in used}, config), used


def _converted(kind: Any, given: Mapping[str, Tensor], config: Path) -> Any:
    tensors = dict(given)
    options = {"config": str(config), "local_files_only": True, "torch_dtype": torch.float32}
    if kind.__name__.startswith("CLIP"):
        module = conversions.create_diffusers_clip_model_from_ldm(kind, tensors, **options)
        own, projection = given.get(_CLIP_L_PROJECTION), getattr(module, "text_projection", None)
        if own is not None and projection is not None and own.shape == projection.weight.shape:
            projection.weight.data = own.float().contiguous()  # diffusers puts an identity there
    else:
        module = kind.from_single_file(tensors, **options)
    if missing := [name for name, tensor in module.named_parameters() if tensor.is_meta]:
        raise ValueError(f"{len(missing)} tensors are missing, such as {missing[0]}")
    return module
