"""DPM++ SDE, with its noise from each image's seed and on the host, as every other sampler's is."""

from collections.abc import Sequence
from typing import Any

import torch
from diffusers import DPMSolverSDEScheduler
from diffusers.schedulers.scheduling_dpmsolver_sde import BrownianTreeNoiseSampler
from torch import Tensor

from warmkiln_service.pipeline.proxies.transfers import upload


class SeededSdeScheduler(DPMSolverSDEScheduler):  # type: ignore[misc]
    noise_sampler: Any

    def step(
        self,
        model_output: Tensor,
        timestep: Tensor,
        sample: Tensor,
        generator: Sequence[torch.Generator],
        return_dict: bool = True,
    ) -> Any:
        """A pipeline passes its generators to a scheduler that takes them."""
        if self.noise_sampler is None:
            seeds = [each.initial_seed() for each in generator]
            device = sample.device
            noise = BrownianTreeNoiseSampler(
                torch.empty(sample.shape),
                sigma_min=float(self.sigmas[self.sigmas > 0].min()),
                sigma_max=float(self.sigmas.max()),
                seed=seeds,
            )
            self.noise_sampler = lambda start, end: upload(noise(start, end), device)
        return super().step(model_output, timestep, sample, return_dict)
