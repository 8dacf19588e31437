"""Schedulers by their API names. They hold state, so each request gets a new one."""

import copy
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

import diffusers
import torch

DEFAULT = "default"

# A checkpoint's own scheduler settings carry over, so those that a name implies are spelled out.
_PLAIN = {"use_karras_sigmas": False, "use_exponential_sigmas": False, "use_beta_sigmas": False}
_KARRAS = _PLAIN | {"use_karras_sigmas": True}
_DPMPP = {"algorithm_type": "dpmsolver++", "solver_order": 2, "solver_type": "midpoint"}
_DPMPP_SDE = _DPMPP | {"algorithm_type": "sde-dpmsolver++"}
_SCHEDULERS: Mapping[str, tuple[Any, Mapping[str, object]]] = MappingProxyType(
    {
        "euler": (diffusers.EulerDiscreteScheduler, _PLAIN),
        "euler_a": (diffusers.EulerAncestralDiscreteScheduler, {}),
        "heun": (diffusers.HeunDiscreteScheduler, _PLAIN),
        # DDIM's own default clips to [-1, 1], which suits pixels and ruins latents.
        "ddim": (diffusers.DDIMScheduler, {"clip_sample": False}),
        "dpmpp_2m": (diffusers.DPMSolverMultistepScheduler, _DPMPP | _PLAIN),
        "dpmpp_2m_karras": (diffusers.DPMSolverMultistepScheduler, _DPMPP | _KARRAS),
        "dpmpp_2m_sde": (diffusers.DPMSolverMultistepScheduler, _DPMPP_SDE | _PLAIN),
        "dpmpp_2m_sde_karras": (diffusers.DPMSolverMultistepScheduler, _DPMPP_SDE | _KARRAS),
        "unipc": (diffusers.UniPCMultistepScheduler, _PLAIN),
        "lcm": (diffusers.LCMScheduler, {}),
    }
)
NAMES = (DEFAULT, *_SCHEDULERS)


def new_scheduler(name: str, checkpoints_own: Any) -> Any:
    if name == DEFAULT:
        # A tensor's own deep copy is slow: for a scheduler's few, it comes to a millisecond.
        tensors = filter(torch.is_tensor, vars(checkpoints_own).values())
        return copy.deepcopy(checkpoints_own, {id(each): each.clone() for each in tensors})
    kind, settings = _SCHEDULERS[name]
    return kind.from_config(checkpoints_own.config, **settings)


def scheduler_class(name: object) -> Any | None:
    """The diffusers scheduler that a checkpoint names, if it is one."""
    kind = getattr(diffusers, str(name), None) if str(name).endswith("Scheduler") else None
    return kind if isinstance(kind, type) and issubclass(kind, diffusers.SchedulerMixin) else None
