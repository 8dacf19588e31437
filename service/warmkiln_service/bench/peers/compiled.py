"""diffusers with torch.compile, as diffusers advises for a GPU, and with freezing on a CPU."""

import os
from typing import Any

import torch
import torch._inductor.config

from warmkiln_service.bench.peers import Setup
from warmkiln_service.bench.peers.drawing import place


def accelerate(pipeline: Any, setup: Setup) -> str:
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(setup.folder)
    on_gpu = setup.trial.on_gpu
    if setup.trial.is_transformer:
        place(pipeline, setup)
        pipeline.transformer.compile_repeated_blocks(fullgraph=True)
        pipeline.vae.decoder.compile(dynamic=False)
        return "repeated blocks, and the VAE's decoder"
    # It packs the weights for oneDNN and MKL. Tracing reads it too, so an option would be too late.
    torch._inductor.config.freezing = not on_gpu
    place(pipeline, setup)
    if on_gpu:
        pipeline.fuse_qkv_projections()
    for module in (pipeline.unet, pipeline.vae.decoder):
        module.to(memory_format=torch.channels_last)
        module.compile(fullgraph=True, dynamic=False, mode="reduce-overhead" if on_gpu else None)
    own = "fused QKV, reduce-overhead" if on_gpu else "freezing"
    return f"{own}, channels-last, one static graph"
