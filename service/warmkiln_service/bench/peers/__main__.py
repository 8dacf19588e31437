"""One peer's turn, in a process of its own. It reads an order, and writes its result."""

import base64
import importlib
import io
import json
import os
import sys
import time
from pathlib import Path
from typing import Any

import torch

from warmkiln_cache.hosting.allocator import keep_freed_memory
from warmkiln_service.bench import memory
from warmkiln_service.bench.peers import Setup
from warmkiln_service.bench.peers.drawing import draw
from warmkiln_service.bench.reference import diffusers_pipeline
from warmkiln_service.bench.trial import WARM_UP_PROMPT, WARM_UP_STEPS, Trial


def _take_turn(runtime: Any, setup: Setup, first_start: bool) -> dict[str, Any]:
    trial = setup.trial
    pipeline = diffusers_pipeline(trial.source, Path(trial.data_dir))
    settings = runtime.accelerate(pipeline, setup)
    draw(pipeline, trial, WARM_UP_PROMPT, WARM_UP_STEPS)
    result = {"ready_at": time.monotonic(), "settings": settings}
    if first_start:
        if hasattr(runtime, "tune"):
            runtime.tune(pipeline, setup)
        return result
    started, file = time.perf_counter(), io.BytesIO()
    image = draw(pipeline, trial, trial.prompt, trial.steps)
    result["seconds"] = time.perf_counter() - started
    image.save(file, "png")
    result["png"] = base64.b64encode(file.getvalue()).decode()
    return result | {"peak_rss_bytes": memory.counter(os.getpid(), "VmHWM")}


def _main() -> None:
    order = json.load(sys.stdin)
    setup = Setup(Trial(**order["trial"]), order["precision"], Path(order["folder"]))
    keep_freed_memory()
    torch.set_num_threads(setup.trial.threads)
    runtime = importlib.import_module(f"{__package__}.{order['module']}")
    print("\n" + json.dumps(_take_turn(runtime, setup, order["first_start"])))


if __name__ == "__main__":
    _main()
