"""stable-diffusion.cpp, with its weights in Q8_0. It reads files under their makers' names."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor, nn

from warmkiln_service.bench.peers import Draw, Setup
from warmkiln_service.bench.reference import diffusers_pipeline
from warmkiln_service.models.add_ons.lora.aliases import aliased_layers
from warmkiln_service.pipeline.families.flux2 import FLUX2_KLEIN

_FILES = "diffusion_model", "llm", "vae"


def start(setup: Setup) -> tuple[Draw, str]:
    from stable_diffusion_cpp import StableDiffusion

    trial = setup.trial
    files = {name: setup.folder / f"{name}.safetensors" for name in _FILES}
    if trial.family != FLUX2_KLEIN.name:
        raise SystemExit("it reads no diffusers folder, and only klein's is converted for it")
    if not files["vae"].exists():
        _write(diffusers_pipeline(trial.source, Path(trial.data_dir), None), files)
    paths = {f"{name}_path": str(file) for name, file in files.items()}
    model = StableDiffusion(
        **paths, wtype="q8_0", n_threads=trial.threads, vae_decode_only=True, verbose=False
    )

    def draw(prompt: str, steps: int) -> Any:
        size = {"width": trial.width, "height": trial.height}
        sampling = {"sample_method": "euler", "sample_steps": steps, "seed": trial.seed}
        (drawn,) = model.generate_image(prompt, cfg_scale=trial.guidance_scale, **size, **sampling)
        image = drawn.convert("RGB")  # it adds an alpha channel
        # Its tokenizer, its noise and the scale of its latents are its own, and so is its picture.
        if image.size != (trial.width, trial.height) or image.entropy() < 4:
            raise SystemExit("it drew a blank picture, or one of another size")
        return image

    return draw, "Q8_0"


def _write(pipeline: Any, files: dict[str, Path]) -> None:
    encoder = pipeline.text_encoder.state_dict()
    save_file(dict(_by_makers_names(pipeline.transformer)), files["diffusion_model"])
    save_file({n: each for n, each in encoder.items() if n.startswith("model.")}, files["llm"])
    save_file(pipeline.vae.state_dict(), files["vae"])


def _by_makers_names(transformer: nn.Module) -> Iterator[tuple[str, Tensor]]:
    for name, targets in aliased_layers(transformer, FLUX2_KLEIN.lora_names).items():
        pieces = [transformer.get_parameter(f"{each.path}.weight").data for each in targets]
        if targets[0].is_swapped:
            pieces = [*reversed(pieces[0].chunk(2))]
        if not name.endswith("norm"):  # it is listed with its `.scale` too
            weight = torch.cat(pieces) if pieces[1:] else pieces[0]
            yield name if name.endswith(".scale") else f"{name}.weight", weight
