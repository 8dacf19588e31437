"""One peer's turn. It changes settings of its process, so that must be its own."""

import base64
import importlib
import io
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from warmkiln_cache.hosting.allocator import keep_freed_memory, use_one_heap
from warmkiln_service.bench import memory
from warmkiln_service.bench.peers import Setup
from warmkiln_service.bench.peers.drawing import draw
from warmkiln_service.bench.reference import diffusers_pipeline
from warmkiln_service.bench.timing import time_images
from warmkiln_service.bench.trial import WARM_UP_PROMPT, WARM_UP_STEPS, Drawn
from warmkiln_service.models.precision import DTYPES


def take_turn(
    module: str, setup: Setup, first_start: bool, when_ready: Callable[[], None] = lambda: None
) -> dict[str, Any]:
    trial = setup.trial
    use_one_heap()
    keep_freed_memory()
    torch.set_num_threads(trial.threads)
    runtime = importlib.import_module(f"{__package__}.{module}")
    # A large model does not fit in memory at fp32. Other runtimes narrow it themselves.
    dtype = DTYPES[setup.precision] if trial.is_transformer else torch.float32
    pipeline = diffusers_pipeline(trial.source, Path(trial.data_dir), dtype)
    settings = runtime.accelerate(pipeline, setup)
    draw(pipeline, trial, WARM_UP_PROMPT, WARM_UP_STEPS)
    result: dict[str, Any] = {"ready_at": time.monotonic(), "settings": settings}
    if first_start:
        if hasattr(runtime, "tune"):
            runtime.tune(pipeline, setup)
        return result

    def draw_file(prompt: str) -> Drawn:
        image = draw(pipeline, trial, prompt, trial.steps)
        started, file = time.perf_counter(), io.BytesIO()
        image.save(file, "png", compress_level=1)
        return Drawn(file.getvalue(), time.perf_counter() - started)

    when_ready()
    png, result["figures"] = time_images(draw_file, trial)
    result["png"] = base64.b64encode(png).decode()
    return result | {"peak_rss_bytes": memory.counter(os.getpid(), "VmHWM")}
