"""Where a named schedule puts the steps. Each gives its sigmas from the noisiest, without the 0."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Sigmas = NDArray[np.float64]

_RHO = 7  # Karras et al., arXiv 2206.00364
_BETA = 0.6  # both parameters of the distribution, from arXiv 2407.12173


def shifted(sigmas: Any, shift: float) -> Any:
    return shift * sigmas / (1 + (shift - 1) * sigmas)


def for_flow(schedule: str, steps: int, shift: float, levels: int) -> Sigmas:
    """As ComfyUI has them. It takes the model to know `levels` evenly spaced times."""
    least = shifted(1 / levels, shift)
    match schedule:
        case "simple":
            times = 1 - _strides(steps, levels) / levels
        case "normal":
            times = np.linspace(1, least, steps)
        case "sgm_uniform":
            times = np.linspace(1, least, steps, endpoint=False)
        case "beta":
            exact = _quantiles(np.linspace(1, 0, steps, endpoint=False)) * (levels - 1)
            # With many steps, two would be rounded to one level.
            is_distinct = len(np.unique(exact.round())) == steps
            times = ((exact.round() if is_distinct else exact) + 1) / levels
        case _:
            return _between(schedule, steps, 1, least)
    return np.asarray(shifted(times, shift))


def for_diffusion(schedule: str, steps: int, trained: Sigmas) -> Sigmas:
    """`trained` has the sigma of each of the model's timesteps."""
    last = len(trained) - 1
    match schedule:
        case "simple":
            timesteps = last - _strides(steps, len(trained))
        case "sgm_uniform":
            timesteps = np.linspace(last, 0, steps, endpoint=False)
        case _:
            return _between(schedule, steps, trained[-1], trained[0])
    return np.asarray(np.exp(np.interp(timesteps, np.arange(len(trained)), np.log(trained))))


def _strides(steps: int, levels: int) -> Sigmas:
    return np.asarray(np.floor(np.arange(steps) * (levels / steps)))


def _between(schedule: str, steps: int, most: float, least: float) -> Sigmas:
    if schedule == "karras":
        return np.linspace(most ** (1 / _RHO), least ** (1 / _RHO), steps) ** _RHO
    if schedule == "exponential":
        return np.geomspace(most, least, steps)
    assert schedule == "beta", schedule
    return least + (most - least) * _quantiles(np.linspace(1, 0, steps))


def _quantiles(shares: Sigmas) -> Sigmas:
    from scipy.special import betaincinv  # slow to import, and seldom needed

    return np.asarray(betaincinv(_BETA, _BETA, shares))
