"""Runs diffusers' converter on a single file's tensors, and finds out which of them it took."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from diffusers.loaders import single_file_utils as conversions
from diffusers.loaders.single_file_model import SINGLE_FILE_LOADABLE_CLASSES
from torch import Tensor

from warmkiln_service.models.mapped import Stored
from warmkiln_service.models.modules import empty_module
from warmkiln_service.models.shards import DIFFUSERS_STEM, write_shards

DENOISER_MARK = "model.diffusion_model."
# Their converters rename and cut each tensor by itself.
_TENSOR_BY_TENSOR = tuple(
    f"{each}Transformer2DModel" for each in ("Flux2", "Krea2", "QwenImage", "QwenImage21", "ZImage")
)
_FIRST_TAG = 2  # a converter may fill in zeros and ones of its own
_CLIP_L_PROJECTION = "text_encoders.clip_l.transformer.text_projection.weight"


def convert(kind: Any, held: Mapping[str, Stored], place: Path) -> list[str]:
    """Writes weights beside the config in `place`, and names the tensors that went into them."""
    if kind.__name__ in _TENSOR_BY_TENSOR:
        return _convert_each(kind, held, place)
    module, used = _convert_whole(kind, held, place)
    module.save_pretrained(place)
    return used


def _convert_each(kind: Any, held: Mapping[str, Stored], place: Path) -> list[str]:
    """Each keeps its type. Whole and at fp32, a 20B model would take 80 GB of RAM."""
    rename = SINGLE_FILE_LOADABLE_CLASSES[kind.__name__]["checkpoint_mapping_fn"]
    wanted = {name: each.shape for name, each in empty_module(kind, place).state_dict().items()}
    used = []

    def converted() -> Iterator[tuple[str, Tensor]]:
        for name, stored in held.items():
            given = {name.removeprefix(DENOISER_MARK): stored.read()}
            try:
                made = given if given.keys() <= wanted.keys() else rename(given)
            except KeyError:  # it has no name for the tensor, which then counts as unused
                continue
            if made and all(wanted.get(key) == each.shape for key, each in made.items()):
                used.append(name)
                for key, each in made.items():
                    del wanted[key]
                    yield key, each.clone(memory_format=torch.contiguous_format)

    write_shards(converted(), place, DIFFUSERS_STEM)
    if wanted:
        raise ValueError(f"{len(wanted)} tensors are missing, such as {next(iter(wanted))}")
    return used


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
    elif kind.__name__.startswith("T5"):
        module = conversions.create_diffusers_t5_model_from_checkpoint(kind, tensors, **options)
        module.tie_weights()
    else:
        module = kind.from_single_file(tensors, **options)
    if missing := [name for name, tensor in module.named_parameters() if tensor.is_meta]:
        raise ValueError(f"{len(missing)} tensors are missing, such as {missing[0]}")
    return module
