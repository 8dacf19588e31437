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


def _draw(pipeline: Any, trial: Trial, prompt: str, steps: int) -> tuple[float, bytes]:
    started, file = time.perf_counter(), io.BytesIO()
    (image,) = pipeline(
        prompt,
        width=trial.width,
        height=trial.height,
        num_inference_steps=steps,
        guidance_scale=trial.guidance_scale,
        generator=torch.Generator("cpu").manual_seed(trial.seed),
    ).images
    seconds = time.perf_counter() - started
    image.save(file, "png")
    return seconds, file.getvalue()


def _main() -> None:
    trial = Trial(**json.load(sys.stdin))
    with open_snapshots(Path(trial.data_dir)) as snapshots:
        folder = locate_source(trial.source, snapshots).folder
    pipeline = StableDiffusionPipeline.from_pretrained(folder, dtype=torch.float32)
    pipeline.set_progress_bar_config(disable=True)
    # Eager's fastest setting on a CPU.
    pipeline.unet.to(memory_format=torch.channels_last)
    pipeline.vae.to(memory_format=torch.channels_last)
    ready_at = time.monotonic()
    _draw(pipeline, trial, WARM_UP_PROMPT, WARM_UP_STEPS)
    seconds, png = _draw(pipeline, trial, trial.prompt, trial.steps)
    result = {
        "seconds": seconds,
        "ready_at": ready_at,
        "peak_rss_bytes": peak_rss_bytes(os.getpid()),
        "png": base64.b64encode(png).decode(),
    }
    print(json.dumps(result))


if __name__ == "__main__":
    _main()
