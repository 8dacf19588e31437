"""diffusers' own pipeline, loaded by diffusers: what the benchmarks compare with."""

from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open

from warmkiln.errors import FailedPreconditionError
from warmkiln_service.config.models import ModelSettings
from warmkiln_service.models.mapped import FILE_TYPES
from warmkiln_service.models.sources.weight_store import open_weight_store
from warmkiln_service.pipeline.families.stable_diffusion import (
    STABLE_DIFFUSION,
    STABLE_DIFFUSION_XL,
)
from warmkiln_service.pipeline.loading.loader import Loader


def diffusers_pipeline(
    source: str, data_dir: Path, dtype: torch.dtype | None = torch.float32
) -> Any:
    """With no `dtype`, the VAE is in fp32, and the other modules are as their files have them."""
    with open_weight_store(data_dir) as weight_store:
        loader = Loader(weight_store, torch.device("cpu"))
        found = loader.locate(source)
        layout = loader.layout(ModelSettings(source=source))
    family = layout.family
    is_known = family in (STABLE_DIFFUSION, STABLE_DIFFUSION_XL) or (
        "text" in family.pipelines and getattr(family.denoiser.kind, "_repeated_blocks", None)
    )
    if not (is_known and found.path.is_dir()) or family.prior or family.is_generic:
        raise FailedPreconditionError(
            "the other runtimes are set up only for folders of SD, SDXL and the declared families "
            f"whose transformers list their repeated blocks, and {source} is not one"
        )
    for kind, part in loader.sources(layout).values():
        part.fetched(with_weights=issubclass(kind, torch.nn.Module))
    dtypes = dtype or {**_stored_types(found.path), "vae": torch.float32, "default": torch.float32}
    pipeline = family.pipeline.from_pretrained(found.path, dtype=dtypes, **family.fixed_options)
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def _stored_types(folder: Path) -> dict[str, torch.dtype]:
    """The widest of each component's."""
    found: dict[str, torch.dtype] = {}
    for path in folder.glob("*/*.safetensors"):
        with safe_open(path, "pt") as file:
            names = file.keys()
            for dtype in (FILE_TYPES[file.get_slice(name).get_dtype()] for name in names):
                found[path.parent.name] = torch.promote_types(
                    found.get(path.parent.name, dtype), dtype
                )
    return found
