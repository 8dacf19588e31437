"""What tests run in the process of the simulated GPU. Each task gets the device first."""

import math
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
from torch.nn.modules.module import register_module_forward_hook

from tests.support.fakes import FakeCompiler
from tests.support.servers import inference_server
from warmkiln import Client

CALL = "a denoiser's call"
_DENOISERS = (
    *("UNet2DConditionModel", "SD3Transformer2DModel", "FluxTransformer2DModel"),
    *("PriorTransformer", "StableCascadeUNet"),
    *(f"{each}Transformer2DModel" for each in ("ZImage", "Flux2", "QwenImage", "Krea2")),
)


@contextmanager
def serving(gpu, on_call=lambda output: None, **settings):
    """Each call of a denoiser goes into the log, and is work for the device."""

    def note(module, inputs, output):
        if type(module).__name__ in _DENOISERS and "_original" not in vars(module):
            gpu.log.append(CALL)
            gpu.work()
            on_call(output)

    with (
        tempfile.TemporaryDirectory() as home,
        register_module_forward_hook(note),
        inference_server(Path(home), **{"backend": "eager"} | settings) as address,
        Client(address) as kiln,
    ):
        yield kiln


def waits_and_images(gpu, settings, requests):
    """By each request's name: its image, and the waits between each two of its denoiser calls."""
    found = {}
    with serving(gpu, **settings) as kiln:
        for name, request in requests.items():
            kiln.generate(**request)  # it loads weights, and works out the request's shapes
            gpu.log.clear()
            found[name] = kiln.generate(**request).images[0], _waits_between_calls(gpu)
    return found


def shared_steps(gpu, settings, requests):
    """Their images when they run at once, the calls that they shared, and the waits."""
    compiler = FakeCompiler()
    compiler.may_finish.set()
    with pytest.MonkeyPatch.context() as patch, ThreadPoolExecutor(len(requests)) as callers:
        compiler.install(patch)
        patch.setattr("warmkiln_service.scheduling.scheduler._GRACE_SECONDS", 1)
        patch.setattr(
            "warmkiln_service.scheduling.policy.LatencyEstimate.seconds", lambda latency, now: 1.0
        )
        with serving(gpu, backend="auto", **settings) as kiln:
            kiln.compile(requests=[requests[0] | {"batch_size": n} for n in (1, len(requests))])
            for each in requests:
                kiln.generate(**each)
            gpu.log.clear()
            results = list(callers.map(lambda each: kiln.generate(**each), requests))
    shared = sum(each.calls for use in results[0].engines for each in use.shared)
    return [each.images[0] for each in results], shared, _waits_between_calls(gpu)


def on_a_slow_device(gpu, request, lag, spoilt_call=0):
    """The most calls that the device was ever behind by, the waits, and any error."""
    behind = []

    def note(output):
        behind.append(math.ceil(gpu.backlog() / lag))
        if len(behind) == spoilt_call:
            output[0].fill_(torch.nan)

    gpu.lag = lag
    with serving(gpu, note) as kiln, ThreadPoolExecutor(1) as caller:
        error = caller.submit(kiln.generate, **request).exception()
    return max(behind), _waits_between_calls(gpu), error and str(error)


def timings(gpu, request, lag):
    with serving(gpu) as kiln:
        kiln.generate(**request)
        gpu.lag = lag
        return {field.name: each for field, each in kiln.generate(**request).timings.ListFields()}


def _waits_between_calls(gpu):
    gaps = "|".join(gpu.log).split(CALL)[1:-1]
    return [[each for each in gap.split("|") if each.startswith("wait")] for gap in gaps]
