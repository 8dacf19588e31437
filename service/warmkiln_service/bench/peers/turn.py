"""One peer's turn. It changes settings of its process, so that must be its own."""

import base64
import importlib
import io
import os
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch

from warmkiln_hosting.allocator import keep_freed_memory, use_one_heap
from warmkiln_service.bench import memory
from warmkiln_service.bench.peers import RUNTIMES, Draw, Setup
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
    pipeline = None if hasattr(runtime, "start") else _pipeline(module, setup)
    if pipeline:
        settings = runtime.accelerate(pipeline, setup)
        drawing: Draw = partial(draw, pipeline, trial)
    else:
        drawing, settings = runtime.start(setup)
    drawing(WARM_UP_PROMPT, WARM_UP_STEPS)
    settings += "; its components are loaded in turn" * setup.residence.takes_turns
    result: dict[str, Any] = {"ready_at": time.monotonic(), "settings": settings}
    if first_start:
        if hasattr(runtime, "tune"):
            runtime.tune(pipeline, setup)
        return result

    def draw_file(prompt: str) -> Drawn:
        setup.residence.loading_seconds = 0
        image = drawing(prompt, trial.steps)
        started = time.perf_counter()
        file = io.BytesIO()
        image.save(file, "png", compress_level=1)
        return Drawn(
            file.getvalue(), time.perf_counter() - started, setup.residence.loading_seconds
        )

    when_ready()
    png, result["figures"] = time_images(draw_file, trial)
    result["png"] = base64.b64encode(png).decode()
    return result | {"peak_rss_bytes": memory.counter(os.getpid(), "VmHWM")}


def _pipeline(module: str, setup: Setup) -> Any:
    trial = setup.trial
    narrows = any(each.narrows for each in RUNTIMES if each.module == module)
    load = partial(diffusers_pipeline, trial.source, Path(trial.data_dir))
    if not trial.is_transformer:
        return load(torch.float32)
    if trial.on_gpu or not (narrows or setup.precision == "fp32"):
        return load(DTYPES[setup.precision])
    setup.residence.take_over(pipeline := load(None))  # at fp32 it may not fit in memory
    if not narrows:
        setup.residence.widen_for_each_call()
    return pipeline
