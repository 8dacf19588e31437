"""Each sampler's step, for a sample that is alpha * picture + sigma * noise.

A flow model's alpha is 1 - sigma, and a diffusion model's is 1. The weights are plain numbers on
the host, so no step waits for the device.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from itertools import pairwise
from types import MappingProxyType
from typing import Any

import diffusers
import numpy as np
import torch
from torch import Tensor

from warmkiln_service.pipeline.schedulers.third_order import ThirdOrderSdeScheduler

Noise = Callable[[Tensor], Tensor]  # fresh noise of that tensor's shape

_INTEGRATION_POINTS = 200  # as in ComfyUI


class Solver:
    """One pass's. It holds what a multistep method remembers."""

    calls_a_step = 1
    divides_by_alpha = False  # so it cannot start from a flow model's pure noise

    def __init__(self, sigmas: Sequence[float], is_flow: bool, noise: Noise) -> None:
        """`sigmas` has one for each call of the denoiser, and then 0."""
        self._sigmas = sigmas
        self._is_flow = is_flow
        self._noise = noise
        self._earlier: list[Tensor] = []  # the last calls' pictures, from the newest
        self.step_start: Tensor | None = None  # the sample, while a step of two calls is half done

    @staticmethod
    def calls(sigmas: Sequence[float], is_flow: bool) -> list[float]:
        """The sigma of each call of the denoiser, from that of each step."""
        return list(sigmas)

    def advance(self, at: int, sample: Tensor, picture: Tensor) -> Tensor:
        """The sample for the next call. `picture` is what the denoiser saw in this one."""
        result = self._next(at, sample, picture) if self._sigmas[at + 1] else picture
        self._earlier = [picture, *self._earlier[:1]]
        is_half_done = at % self.calls_a_step == 0 and self.calls_a_step > 1
        self.step_start = sample if is_half_done and self._sigmas[at + 1] else None
        return result

    def _next(self, at: int, sample: Tensor, picture: Tensor) -> Tensor:
        raise NotImplementedError

    def _alpha(self, sigma: float) -> float:
        return 1 - sigma if self._is_flow else 1

    def _ratio(self, at: int) -> float:
        """Of noise to picture."""
        return self._sigmas[at] / self._alpha(self._sigmas[at])

    def _euler(self, at: int, sample: Tensor, picture: Tensor) -> Tensor:
        return picture.lerp(sample, self._sigmas[at + 1] / self._sigmas[at])

    def _stochastic(self, at: int, to: int, sample: Tensor, picture: Tensor, kept: float) -> Tensor:
        """The part of a step that is not fresh noise. `kept` is the sample's share in it."""
        start = self._alpha(self._sigmas[at])
        end = self._alpha(self._sigmas[to])
        return (end / start * kept) * sample + (end * (1 - kept)) * picture

    def _fresh(self, at: int, to: int, kept: float) -> float:
        """How much noise such a step lacks."""
        variance = self._ratio(to) ** 2 - (self._ratio(at) * kept) ** 2
        return self._alpha(self._sigmas[to]) * math.sqrt(max(variance, 0))


class Euler(Solver):
    """DDIM's step is the same."""

    def _next(self, at: int, sample: Tensor, picture: Tensor) -> Tensor:
        return self._euler(at, sample, picture)


class EulerAncestral(Solver):
    """Steps too far, and adds noise to come back."""

    def _next(self, at: int, sample: Tensor, picture: Tensor) -> Tensor:
        start, end = self._sigmas[at : at + 2]
        low = end**2 / start
        scale = self._alpha(end) / self._alpha(low)
        fresh = math.sqrt(max(end**2 - (scale * low) ** 2, 0))
        return scale * picture.lerp(sample, low / start) + fresh * self._noise(sample)


class Consistency(Solver):
    """LCM's: it adds all of the next step's noise to the picture."""

    def _next(self, at: int, sample: Tensor, picture: Tensor) -> Tensor:
        end = self._sigmas[at + 1]
        return self._alpha(end) * picture + end * self._noise(sample)


class Heun(Solver):
    calls_a_step = 2

    @staticmethod
    def calls(sigmas: Sequence[float], is_flow: bool) -> list[float]:
        return [sigmas[0], *(each for each in sigmas[1:] for _ in range(2))]

    def _next(self, at: int, sample: Tensor, picture: Tensor) -> Tensor:
        if self.step_start is None:
            return self._euler(at, sample, picture)
        start, end = self._sigmas[at - 1 : at + 1]
        slopes = (self.step_start - self._earlier[0]) / start + (sample - picture) / end
        return self.step_start + (end - start) / 2 * slopes


class ResMultistep(Solver):
    """RES, arXiv 2308.02157. Its time is -log(sigma), as in ComfyUI.

    It is exact while the picture changes at a steady rate.
    """

    def _next(self, at: int, sample: Tensor, picture: Tensor) -> Tensor:
        if self._earlier:
            before, start, end = self._sigmas[at - 1 : at + 2]
            length = math.log(start / end)
            ahead = length / -math.expm1(-length) - 1  # the time to which it extrapolates
            picture = picture + ahead / math.log(before / start) * (picture - self._earlier[0])
        return self._euler(at, sample, picture)


class DpmSde(Solver):
    """DPM-Solver++'s stochastic midpoint method."""

    calls_a_step = 2
    divides_by_alpha = True
    _first_noise: Tensor

    @staticmethod
    def calls(sigmas: Sequence[float], is_flow: bool) -> list[float]:
        def middle(start: float, end: float) -> float:
            sigma = math.sqrt(start * end)
            return sigma / (sigma + math.sqrt((1 - start) * (1 - end))) if is_flow else sigma

        return [sigmas[0], *(each for a, b in pairwise(sigmas) for each in (middle(a, b), b))]

    def _next(self, at: int, sample: Tensor, picture: Tensor) -> Tensor:
        to = at + 1
        noise = self._noise(sample)
        if self.step_start is None:
            self._first_noise = noise
        else:  # the whole step again, on the same Brownian path as its first half
            at = at - 1
            sample = self.step_start
            start, middle, end = self._sigmas[at : at + 3]
            share = (start - middle) / (start - end)
            noise = math.sqrt(share) * self._first_noise + math.sqrt(1 - share) * noise
        kept = (self._ratio(to) / self._ratio(at)) ** 2
        return self._stochastic(at, to, sample, picture, kept) + self._fresh(at, to, kept) * noise


class ErSde(Solver):
    """ER-SDE-Solver-3, arXiv 2309.06169. Its time is the ratio of noise to picture."""

    divides_by_alpha = True
    _last_slope: Tensor

    def _next(self, at: int, sample: Tensor, picture: Tensor) -> Tensor:
        start = self._ratio(at)
        end = self._ratio(at + 1)
        kept = float(self._scale(end) / self._scale(start))
        result = self._stochastic(at, at + 1, sample, picture, kept)
        if self._earlier:
            alpha = self._alpha(self._sigmas[at + 1])
            length = start - end
            points = np.linspace(end, start, _INTEGRATION_POINTS, endpoint=False)
            areas = self._scale(end) / self._scale(points) * length / _INTEGRATION_POINTS
            slope = (picture - self._earlier[0]) / (start - self._ratio(at - 1))
            result = result + alpha * float(areas.sum() - length) * slope
            if self._earlier[1:]:
                bend = (slope - self._last_slope) / ((start - self._ratio(at - 2)) / 2)
                result = result + alpha * float(length**2 / 2 + areas @ (points - start)) * bend
            self._last_slope = slope
        return result + self._fresh(at, at + 1, kept) * self._noise(sample)

    @staticmethod
    def _scale(ratio: Any) -> Any:
        """The paper's noise scale function."""
        return ratio * (np.exp(ratio**0.3) + 10)


class _Borrowed(Solver):
    """A solver of diffusers, on sigmas that it would not choose itself."""

    divides_by_alpha = True
    _kind: Any = diffusers.DPMSolverMultistepScheduler
    _order = 2
    _is_stochastic = False

    def __init__(self, sigmas: Sequence[float], is_flow: bool, noise: Noise) -> None:
        super().__init__(sigmas, is_flow, noise)
        sde = {"algorithm_type": "sde-dpmsolver++"} if self._is_stochastic else {}
        self._scheduler = self._kind(
            prediction_type="sample", use_flow_sigmas=is_flow, solver_order=self._order, **sde
        )
        self._scheduler.set_timesteps(len(sigmas) - 1)
        self._scheduler.sigmas = torch.tensor(sigmas, dtype=torch.float64)
        self._scheduler.set_begin_index(0)

    def _next(self, at: int, sample: Tensor, picture: Tensor) -> Tensor:
        # It keeps a diffusion model's sample at a variance of 1.
        start, end = (1 if self._is_flow else math.hypot(1, s) for s in self._sigmas[at : at + 2])
        noise = {"variance_noise": self._noise(sample)} if self._is_stochastic else {}
        result = self._scheduler.step(picture, at, sample / start, **noise)
        return torch.as_tensor(result.prev_sample * end)


class UniPc(_Borrowed):
    _kind = diffusers.UniPCMultistepScheduler


class DpmMultistep(_Borrowed):
    pass


class DpmMultistepSde(_Borrowed):
    _is_stochastic = True


class DpmThirdOrderSde(DpmMultistepSde):
    _kind = ThirdOrderSdeScheduler
    _order = 3


SOLVERS: Mapping[str, type[Solver]] = MappingProxyType(
    {
        "euler": Euler,
        "euler_a": EulerAncestral,
        "heun": Heun,
        "ddim": Euler,
        "dpmpp_2m": DpmMultistep,
        "dpmpp_2m_sde": DpmMultistepSde,
        "dpmpp_3m_sde": DpmThirdOrderSde,
        "dpmpp_sde": DpmSde,
        "unipc": UniPc,
        "lcm": Consistency,
        "res_multistep": ResMultistep,
        "er_sde": ErSde,
    }
)
