"""What tests run in the process of the simulated GPU. Each task gets the device first."""

import gc
import math
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import torch
from torch.nn.modules.module import register_module_forward_hook

from tests.support.servers import inference_server
from warmkiln import Client

_DENOISERS = (
    *("UNet2DConditionModel", "SD3Transformer2DModel", "FluxTransformer2DModel"),
    *("PriorTransformer", "StableCascadeUNet"),
    *(f"{each}Transformer2DModel" for each in ("ZImage", "Flux2", "QwenImage", "Krea2")),
)


@contextmanager
def serving(gpu, on_call=lambda output: None, **settings):
    """Each call of a denoiser is work for the device."""

    def note(module, inputs, output):
        if type(module).__name__ in _DENOISERS and "_original" not in vars(module):
            gpu.work()
            on_call(output)

    with (
        tempfile.TemporaryDirectory() as home,
        register_module_forward_hook(note),
        inference_server(Path(home), **{"backend": "eager"} | settings) as address,
        Client(address) as kiln,
    ):
        yield kiln


def images(gpu, settings, requests):
    with serving(gpu, **settings) as kiln:
        return {name: kiln.generate(**each).images[0] for name, each in requests.items()}


def on_a_slow_device(gpu, request, lag, spoilt_call=0):
    """How many calls it was behind by at each, how often it went idle, and any error."""
    behind, idle = [], []

    def note(output):
        behind.append(math.ceil(gpu.backlog() / lag))
        idle.append(gpu.idle_waits)
        if len(behind) == spoilt_call:
            output[0].fill_(torch.nan)

    gpu.lag = lag
    with serving(gpu, note) as kiln, ThreadPoolExecutor(1) as caller:
        gc.collect()  # a full collection during the request would stall the host
        error = caller.submit(kiln.generate, **request).exception()
    return behind, idle[-1] - idle[0], error and str(error)


def timings(gpu, request, lag):
    with serving(gpu) as kiln:
        kiln.generate(**request)
        gpu.lag = lag
        return {field.name: each for field, each in kiln.generate(**request).timings.ListFields()}
