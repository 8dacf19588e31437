"""diffusers with torch.compile. Freezing lets inductor pack the weights for oneDNN and MKL."""

import os
from typing import Any

import torch
import torch._inductor.config

from warmkiln_service.bench.peers import Setup


def accelerate(pipeline: Any, setup: Setup) -> str:
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(setup.folder)
    torch._inductor.config.freezing = True  # tracing reads it too, so an option would be too late
    if setup.precision == "bf16":
        pipeline.to(torch.bfloat16)
    for module in (pipeline.unet, pipeline.vae.decoder):
        module.to(memory_format=torch.channels_last)
        module.compile(fullgraph=True, dynamic=False)
    return "freezing, channels-last, one static graph"
