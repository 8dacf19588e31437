"""DPM++ 3M SDE as k-diffusion has it, which is what people know by that name."""

from typing import Any

import diffusers
from torch import Tensor


class ThirdOrderSdeScheduler(diffusers.DPMSolverMultistepScheduler):  # type: ignore[misc]
    """diffusers has -1/2 for +1/2 in the curvature's weight, which leaves it of the first order."""

    def multistep_dpm_solver_third_order_update(self, pictures: list[Tensor], **given: Any) -> Any:
        sigmas = self.sigmas[self.step_index - 2 : self.step_index + 2]
        alphas, noises = self._sigma_to_alpha_sigma_t(sigmas)
        oldest_step, last_step, step = (alphas / noises).log().diff()
        oldest, last, newest = pictures[-3:]
        change_of_slope = (newest - last) / last_step - (last - oldest) / oldest_step
        curvature = change_of_slope * step**2 / (last_step + oldest_step)
        usual = super().multistep_dpm_solver_third_order_update(pictures, **given)
        return usual + alphas[-1] * curvature
