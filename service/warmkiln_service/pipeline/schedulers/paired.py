"""Any solver on any schedule, as a scheduler that diffusers' pipelines can drive.

Each extends diffusers' Euler scheduler, which scales the input and adds noise to an image.
"""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from diffusers import EulerDiscreteScheduler, FlowMatchEulerDiscreteScheduler
from diffusers.schedulers.scheduling_utils import SchedulerOutput
from diffusers.utils.torch_utils import randn_tensor
from torch import Tensor

from warmkiln_service.pipeline.proxies.transfers import upload
from warmkiln_service.pipeline.schedulers import schedules
from warmkiln_service.pipeline.schedulers.solvers import Solver

# These three are ComfyUI's.
_FIXED_SHIFT_LEVELS, _DYNAMIC_SHIFT_LEVELS = 1000, 10_000
_NEARLY_ALL_NOISE = 1 - 1e-4


class ScheduleError(ValueError):
    """The request's sampler cannot take these steps."""


class Paired:
    """What the two kinds of model share."""

    is_flow: bool
    config: Any
    _step_index: int | None

    def pair(
        self, solver: type[Solver], schedule: str, generators: Sequence[torch.Generator]
    ) -> None:
        """With no schedule it keeps the Euler scheduler's sigmas. There is a generator a row."""
        self._kind = solver
        self._schedule = schedule
        self._generators = list(generators)
        self.order = solver.calls_a_step

    def step(
        self,
        model_output: Tensor,
        timestep: object,
        sample: Tensor,
        generator: object = None,
        return_dict: bool = True,
    ) -> Any:
        """Few flow pipelines pass their generators, so it uses those that it was paired with."""
        at = self._begin_index if self._step_index is None else self._step_index
        if at == self._begin_index:
            self._solver = self._kind(self._calls[at:], self.is_flow, self._noise)
        sample = sample.float()
        picture = self._picture(sample, model_output.float(), self._calls[at])
        result = self._solver.advance(at - self._begin_index, sample, picture)
        self._step_index = at + 1
        result = result.to(model_output.dtype)
        return SchedulerOutput(result) if return_dict else (result,)

    @property
    def has_stepped(self) -> bool:
        return self._step_index is not None

    def at_a_whole_step(self, latents: Tensor) -> Tensor:
        """For a refiner, which does the whole of a step that this pass left half done."""
        return latents if self._solver.step_start is None else self._solver.step_start

    def _picture(self, sample: Tensor, output: Tensor, sigma: float) -> Tensor:
        raise NotImplementedError

    def _use(self, sigmas: Sequence[float]) -> None:
        if not all(start > end for start, end in pairwise([*sigmas, 0])):
            raise ScheduleError("with so many steps, two have the same noise: use fewer")
        self._calls = [*self._kind.calls(sigmas, self.is_flow), 0.0]
        self.sigmas = torch.tensor(self._calls, dtype=torch.float32)
        self._step_index = None
        self._begin_index = 0

    def _noise(self, like: Tensor) -> Tensor:
        return upload(randn_tensor(like.shape, self._generators, dtype=like.dtype), like.device)


class PairedFlowScheduler(Paired, FlowMatchEulerDiscreteScheduler):  # type: ignore[misc]
    is_flow = True

    def set_timesteps(
        self,
        num_inference_steps: int | None = None,
        device: Any = None,
        sigmas: Sequence[float] | None = None,
        mu: float | None = None,
        timesteps: Sequence[float] | None = None,
    ) -> None:
        super().set_timesteps(num_inference_steps, None, sigmas, mu, timesteps)
        steps = len(self.timesteps)
        shift = self._shift_at(mu)
        if self._schedule and (timesteps is not None or not _is_even(sigmas)):
            raise ScheduleError(
                f"it spaces its steps itself: name a sampler without {self._schedule}"
            )
        levels = self._scheduled(steps, shift) if self._schedule else self.sigmas[:-1].tolist()
        if self._kind.divides_by_alpha and steps > 1 and levels[0] > 1 - 1e-6:
            levels[0] = max(schedules.shifted(_NEARLY_ALL_NOISE, shift), (1 + levels[1]) / 2)
        self._use(levels)
        if timesteps is None:
            self.timesteps: Tensor = self.sigmas[:-1] * self.config.num_train_timesteps
        self.timesteps = self.timesteps.to(device)

    def _shift_at(self, mu: float | None) -> float:
        if mu is None or not self.config.use_dynamic_shifting:
            return float(self.shift)
        return math.exp(mu) if self.config.time_shift_type == "exponential" else mu

    def _scheduled(self, steps: int, shift: float) -> list[float]:
        levels = _DYNAMIC_SHIFT_LEVELS if self.config.use_dynamic_shifting else _FIXED_SHIFT_LEVELS
        sigmas = schedules.for_flow(self._schedule, steps, shift, levels)
        if self.config.shift_terminal:
            sigmas = self.stretch_shift_to_terminal(sigmas)
        return [float(each) for each in sigmas]

    def _picture(self, sample: Tensor, output: Tensor, sigma: float) -> Tensor:
        return sample - sigma * output


class PairedDiffusionScheduler(Paired, EulerDiscreteScheduler):  # type: ignore[misc]
    is_flow = False

    @property
    def init_noise_sigma(self) -> float:
        return math.hypot(1, self._calls[0])

    def set_timesteps(self, num_inference_steps: int, device: Any = None) -> None:
        shares = self.alphas_cumprod.double().numpy()
        trained = np.sqrt((1 - shares) / shares)
        super().set_timesteps(num_inference_steps)
        sigmas: Any = self.sigmas[:-1]
        if self._schedule:
            sigmas = schedules.for_diffusion(self._schedule, num_inference_steps, trained)
        self._use(sigmas.tolist())
        times = np.interp(np.log(self._calls[:-1]), np.log(trained), np.arange(len(trained)))
        # Or a whole timestep would come back a little less, and pass to a refiner.
        self.timesteps = torch.tensor(times.round(3), dtype=torch.float32).to(device)

    def _picture(self, sample: Tensor, output: Tensor, sigma: float) -> Tensor:
        match self.config.prediction_type:
            case "epsilon":
                return sample - sigma * output
            case "v_prediction":
                return sample / (1 + sigma**2) - sigma / math.hypot(1, sigma) * output
            case "sample":
                return output
        raise ValueError(f"no sampler knows the prediction_type {self.config.prediction_type}")


def _is_even(sigmas: Sequence[float] | None) -> bool:
    """Whether a pipeline's sigmas say no more than how many steps there are."""
    return sigmas is None or bool(np.allclose(np.diff(np.asarray(sigmas), 2), 0, atol=1e-5))
