"""diffusers' own pipeline in a process of its own. It reads a Trial, and writes its result."""

import base64
import io
import json
import os
import sys
import time
from pathlib import Path
from typing import Any

import torch
from diffusers import StableDiffusionPipeline

from warmkiln_service.bench.trial import WARM_UP_PROMPT, WARM_UP_STEPS, Trial, peak_rss_bytes
from warmkiln_service.models.snapshots import open_snapshots
from warmkiln_service.pipeline.model import locate_source


def _draw(pipeline: Any, trial: Trial, prompt: str, steps: int) -> Any:
    return pipeline(
        prompt,
        width=trial.width,
        height=trial.height,
        num_inference_steps=steps,
        guidance_scale=trial.guidance_scale,
        generator=torch.Generator("cpu").manual_seed(trial.seed),
    ).images[0]


def _faster_channels_last(pipeline: Any, trial: Trial) -> list[str]:
    """Which layout is eager's best differs by module and by CPU, so time both."""
    modules = {"unet": pipeline.unet, "vae": pipeline.vae.decoder}
    seconds: dict[Any, list[float]] = {module: [] for module in modules.values()}

    def start(module: Any, *_: object) -> None:
        seconds[module].append(-time.perf_counter())

    def stop(module: Any, *_: object) -> None:
        seconds[module][-1] += time.perf_counter()

    hooks = [module.register_forward_pre_hook(start) for module in modules.values()]
    hooks += [module.register_forward_hook(stop) for module in modules.values()]
    best = []
    for layout in (torch.channels_last, torch.contiguous_format):
        for module in modules.values():
            module.to(memory_format=layout)
            seconds[module].clear()
        for _ in range(2):
            _draw(pipeline, trial, WARM_UP_PROMPT, WARM_UP_STEPS)
        best.append({name: min(seconds[module]) for name, module in modules.items()})
    for hook in hooks:
        hook.remove()
    return [name for name in modules if best[0][name] < best[1][name]]


def _main() -> None:
    given = json.load(sys.stdin)
    trial, channels_last = Trial(**given["trial"]), given["channels_last"]
    with open_snapshots(Path(trial.data_dir)) as snapshots:
        folder = locate_source(trial.source, snapshots).folder
    pipeline = StableDiffusionPipeline.from_pretrained(folder, dtype=torch.float32)
    pipeline.set_progress_bar_config(disable=True)
    if channels_last is None:
        print(json.dumps({"channels_last": _faster_channels_last(pipeline, trial)}))
        return
    for name in channels_last:
        pipeline.components[name].to(memory_format=torch.channels_last)
    ready_at = time.monotonic()
    _draw(pipeline, trial, WARM_UP_PROMPT, WARM_UP_STEPS)
    started, file = time.perf_counter(), io.BytesIO()
    image = _draw(pipeline, trial, trial.prompt, trial.steps)
    seconds = time.perf_counter() - started
    image.save(file, "png")
    result = {
        "seconds": seconds,
        "ready_at": ready_at,
        "peak_rss_bytes": peak_rss_bytes(os.getpid()),
        "png": base64.b64encode(file.getvalue()).decode(),
    }
    print(json.dumps(result))


if __name__ == "__main__":
    _main()
