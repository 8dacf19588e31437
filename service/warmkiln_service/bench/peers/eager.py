"""diffusers as it comes, with each module in the memory layout that is faster here."""

import json
import time
from typing import Any

import torch

from warmkiln_service.bench.peers import Setup
from warmkiln_service.bench.peers.drawing import draw, place
from warmkiln_service.bench.trial import WARM_UP_PROMPT, WARM_UP_STEPS, Trial
from warmkiln_service.pipeline.components.autoencoders import pixels_per_latent
from warmkiln_service.scheduling.run_ahead import Marker

_LAYOUTS_FILE = "layouts.json"


def accelerate(pipeline: Any, setup: Setup) -> str:
    place(pipeline, setup)
    file = setup.folder / _LAYOUTS_FILE
    chosen = json.loads(file.read_text()) if file.exists() else []
    for name in chosen:
        pipeline.components[name].to(memory_format=torch.channels_last)
    return f"channels-last: {', '.join(chosen) or 'nothing'}"


def tune(pipeline: Any, setup: Setup) -> None:
    """Runs after the first start's warm-up, so that it does not count as time to ready."""
    modules = {} if setup.trial.is_transformer else {"unet": pipeline.unet}
    modules |= {} if "z_dim" in pipeline.vae.config else {"vae": pipeline.vae.decoder}  # not 3D
    plain = _fastest_calls(pipeline, setup.trial, modules)
    for module in modules.values():
        module.to(memory_format=torch.channels_last)
    changed = _fastest_calls(pipeline, setup.trial, modules)
    chosen = [name for name in modules if changed[name] < plain[name]]
    (setup.folder / _LAYOUTS_FILE).write_text(json.dumps(chosen))


def _fastest_calls(pipeline: Any, trial: Trial, modules: dict[str, Any]) -> dict[str, float]:
    seconds: dict[Any, list[float]] = {module: [] for module in modules.values()}

    def now() -> float:
        Marker(torch.device(trial.device)).wait()
        return time.perf_counter()

    def start(module: Any, *_: object) -> None:
        seconds[module].append(-now())

    def stop(module: Any, *_: object) -> None:
        seconds[module][-1] += now()

    hooks = [module.register_forward_pre_hook(start) for module in modules.values()]
    hooks += [module.register_forward_hook(stop) for module in modules.values()]
    if not trial.is_transformer:
        draw(pipeline, trial, WARM_UP_PROMPT, WARM_UP_STEPS + 1)
    elif modules:  # only its decoder is compared, and its steps may take minutes
        vae = pipeline.vae
        scale = pixels_per_latent(pipeline.vae.config)
        size = 1, vae.config.latent_channels, trial.height // scale, trial.width // scale
        with torch.no_grad():
            vae.decode(torch.randn(size).to(vae.device, vae.dtype))
    for hook in hooks:
        hook.remove()
    return {name: min(seconds[module]) for name, module in modules.items()}
