"""Runs a transformer's ControlNets before each of its calls, whichever pipeline makes those.

diffusers has pipelines with ControlNets for only some of these families' tasks.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from warmkiln_service.backends.base import Tensors
from warmkiln_service.pipeline.call import Call
from warmkiln_service.pipeline.controls.base import ControlledPass
from warmkiln_service.pipeline.images.pictures import as_signed_pixels
from warmkiln_service.pipeline.job import Job
from warmkiln_service.pipeline.stages.proxy_set import ProxySet


class Steerer:
    """For one pass. Its `compute` stands in for that of the proxies."""

    def __init__(self, job: Job, proxies: ProxySet) -> None:
        assert job.model.family.steering
        self._steering = job.model.family.steering
        self._job = job
        self._proxies = proxies
        self._denoiser = proxies.call(job.model.family.denoiser)
        self._passes: list[ControlledPass] = []
        self._pipeline: Any = None
        self._step = 0
        self._hints: Tensors | None = None  # of this step's first call

    def begin(
        self, pipeline: Any, pictures: Sequence[Image.Image], noise: Sequence[torch.Generator]
    ) -> None:
        """Before the pipeline draws its noise, as diffusers encodes the pictures first."""
        job = self._job
        nets = job.request_shape.controlnets
        self._pipeline = pipeline
        for net, control, picture in zip(nets, job.controls, pictures, strict=True):
            config = net.value.config
            pixels = as_signed_pixels([picture], self._proxies.device).expand(
                len(noise), -1, -1, -1
            )
            call = self._proxies.call(job.model.family.controlnet_for(net.value), net)
            own = ControlledPass(
                control=control,
                config=config,
                transformer_config=self._denoiser.part.value.config,
                condition=self._steering.condition(pipeline, config, pixels, noise),
                guidance=job.guidance_scale,
                has_other_nets=len(set(nets)) > 1,
                run_net=partial(self._run_net, call, len(self._passes)),
                run_transformer=partial(self._proxies.compute, self._denoiser),
            )
            self._passes.append(own)

    def end_step(self) -> None:
        self._step += 1
        self._hints = None

    def compute(self, call: Call, inputs: Tensors) -> Tensors:
        if call != self._denoiser:
            return self._proxies.compute(call, inputs)
        if self._hints is None or not self._steering.reuses_hints:
            self._hints = self._summed_hints(inputs)
        return self._proxies.compute(call, {**inputs, **self._hints})

    def _summed_hints(self, inputs: Tensors) -> Tensors:
        # A whole graph takes hints at every step.
        always = self._denoiser.component.is_plain
        summed = dict[str, Tensor]()
        for own in (each for each in self._passes if always or self._applies(each)):
            for name, each in self._steering.hints(own, dict(inputs)).items():
                summed[name] = summed[name] + each if name in summed else each
        return summed

    def _run_net(self, call: Call, index: int, inputs: Tensors) -> Tensors:
        if self._applies(self._passes[index]):
            return self._proxies.compute(call, inputs)
        assert call.component.blank
        return call.component.blank(call.part.value.config, inputs)

    def _applies(self, own: ControlledPass) -> bool:
        is_due = own.control.applies_at(self._step, self._pipeline.num_timesteps)
        return is_due and bool(own.control.scale)
