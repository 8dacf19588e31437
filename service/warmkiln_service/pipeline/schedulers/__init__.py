"""Schedulers by their API names. They hold state, so each request gets a new one."""

import copy
import functools
import inspect
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any

import diffusers
import torch

from warmkiln_service.models.formats import accounting
from warmkiln_service.pipeline.schedulers.names import DEFAULT, NAMES, canonical, parts_of
from warmkiln_service.pipeline.schedulers.paired import (
    Paired,
    PairedDiffusionScheduler,
    PairedFlowScheduler,
)
from warmkiln_service.pipeline.schedulers.seeded_sde import SeededSdeScheduler
from warmkiln_service.pipeline.schedulers.solvers import SOLVERS
from warmkiln_service.pipeline.schedulers.third_order import ThirdOrderSdeScheduler

__all__ = ["DEFAULT", "NAMES", "canonical"]

SIMPLE = "simple"  # the one spacing that is a schedule of ours, and not a setting of diffusers'

# A checkpoint's own scheduler settings carry over, so those that a name implies are spelled out.
_PLAIN = {"use_karras_sigmas": False, "use_exponential_sigmas": False, "use_beta_sigmas": False}
_DPMPP = {"algorithm_type": "dpmsolver++", "solver_order": 2, "solver_type": "midpoint"}
_DPMPP_SDE = _DPMPP | {"algorithm_type": "sde-dpmsolver++"}
# For diffusion models. A pair that these lack gets a solver of ours.
_SAMPLERS: Mapping[str, tuple[Any, Mapping[str, object]]] = {
    "euler": (diffusers.EulerDiscreteScheduler, _PLAIN),
    "euler_a": (diffusers.EulerAncestralDiscreteScheduler, {}),
    "heun": (diffusers.HeunDiscreteScheduler, _PLAIN),
    # DDIM's own default clips to [-1, 1], which suits pixels and ruins latents.
    "ddim": (diffusers.DDIMScheduler, {"clip_sample": False}),
    "dpmpp_2m": (diffusers.DPMSolverMultistepScheduler, _DPMPP | _PLAIN),
    "dpmpp_2m_sde": (diffusers.DPMSolverMultistepScheduler, _DPMPP_SDE | _PLAIN),
    "dpmpp_3m_sde": (ThirdOrderSdeScheduler, _DPMPP_SDE | _PLAIN | {"solver_order": 3}),
    "dpmpp_sde": (SeededSdeScheduler, _PLAIN),
    "unipc": (diffusers.UniPCMultistepScheduler, _PLAIN),
    "lcm": (diffusers.LCMScheduler, {}),
}
_SCHEDULERS = MappingProxyType(
    {
        name + (spacing and f"_{spacing}"): (
            kind,
            {**settings, **({f"use_{spacing}_sigmas": True} if spacing else {})},
        )
        for name, (kind, settings) in _SAMPLERS.items()
        for spacing in ("", "karras", "exponential", "beta")
        if not spacing or _PLAIN.keys() <= settings.keys()
    }
)
# For a model that was trained with EDM's preconditioning, whose sigmas are always Karras's.
_EDM_COUNTERPARTS: Mapping[Any, Any] = MappingProxyType(
    {
        diffusers.EulerDiscreteScheduler: diffusers.EDMEulerScheduler,
        diffusers.DPMSolverMultistepScheduler: diffusers.EDMDPMSolverMultistepScheduler,
    }
)
# How the model was trained, with the value of each that asks for nothing. A scheduler that lacks
# one of these cannot sample a model that has another value.
_TRAINING: Mapping[str, object] = MappingProxyType(
    {
        "prediction_type": "epsilon",
        "predict_epsilon": True,
        "trained_betas": None,
        "rescale_betas_zero_snr": False,
        "thresholding": False,
        "timestep_type": "discrete",
        "use_flow_sigmas": False,
        "use_dynamic_shifting": False,
        "shift": 1,
        "snr_shift_scale": 1,
        "sigma_data": None,
    }
)
_BETAS = "beta_start", "beta_end", "beta_schedule", "num_train_timesteps"
# These tune one solver or one spacing, and mean nothing to a scheduler that lacks them.
_INERT = re.compile(
    r"^(_.*|tensor_format|beta_(start|end|schedule)|num_train_timesteps|steps_offset"
    r"|timestep_spacing|timestep_scaling|original_inference_steps|interpolation_type"
    r"|use_(karras|exponential|beta)_sigmas|use_lu_lambdas|sigma_(min|max|schedule)|rho"
    r"|final_sigmas_type|lambda_min_clipped|flow_shift|time_shift_type|(base|max)_shift"
    r"|(base|max)_image_seq_len|clip_sample(_range)?|sample_max_value|dynamic_thresholding_ratio"
    r"|set_alpha_to_one|skip_prk_steps|variance_type|noise_sampler_seed|algorithm_type"
    r"|solver_(order|type|p)|lower_order_final|euler_at_final|predict_x0|disable_corrector"
    r"|(predictor|corrector)_order|tau_func|s_noise|eta)$"
)


@dataclass(frozen=True)
class Sampling:
    """The fields of a request that decide its scheduler."""

    scheduler: str = DEFAULT
    spacing: str = ""
    flow_shift: float | None = None

    def schedule(self, checkpoints_own: Any) -> str:
        """The name's own comes before the spacing. It is empty for the checkpoint's."""
        named = parts_of(self.scheduler)[1]
        if named == "normal" and not is_flow(checkpoints_own):
            named = ""
        return named or (SIMPLE if self.spacing == SIMPLE else "")


def new_scheduler(
    sampling: Sampling, checkpoints_own: Any, generators: Sequence[torch.Generator] = ()
) -> Any:
    """It raises ValueError if the checkpoint's own sampler cannot follow the schedule."""
    made = _made(sampling, checkpoints_own, generators)
    if hasattr(made, "stretch_shift_to_terminal"):
        # One step has only its first sigma, and diffusers would divide by zero to stretch that.
        stretch = made.stretch_shift_to_terminal
        made.stretch_shift_to_terminal = lambda each: stretch(each) if len(each) > 1 else each
    return made


def _made(sampling: Sampling, checkpoints_own: Any, generators: Sequence[torch.Generator]) -> Any:
    if sampling == Sampling():
        # A tensor's own deep copy is slow: for a scheduler's few, it comes to a millisecond.
        tensors = filter(torch.is_tensor, vars(checkpoints_own).values())
        return copy.deepcopy(checkpoints_own, {id(each): each.clone() for each in tensors})
    config = checkpoints_own.config
    sampler = parts_of(sampling.scheduler)[0]
    if (schedule := sampling.schedule(checkpoints_own)) and sampler == DEFAULT:
        sampler = _sampler_like(checkpoints_own)
    if is_flow_unipc(checkpoints_own) and (schedule or sampler not in (DEFAULT, "unipc")):
        checkpoints_own = diffusers.FlowMatchEulerDiscreteScheduler(
            config.num_train_timesteps, config.flow_shift
        )
        config = checkpoints_own.config
    kind, settings = _kind_and_settings(sampler, schedule, checkpoints_own)
    # Where the file leaves one out, diffusers would take the new class's default for it.
    given = {key: config[key] for key in (*_BETAS, *_TRAINING) if key in config} | dict(settings)
    if sampling.spacing not in ("", SIMPLE):
        given["timestep_spacing"] = sampling.spacing
    if sampling.flow_shift and (shift := shift_setting(checkpoints_own)):
        given |= {shift: sampling.flow_shift, "use_dynamic_shifting": False, "shift_terminal": None}
    made = kind.from_config(config, **{key: given[key] for key in given.keys() & _taken_by(kind)})
    if isinstance(made, Paired):
        made.pair(SOLVERS[sampler], schedule, generators)
    return made


def not_honoured(name: str, checkpoints_own: Any) -> list[str]:
    """The settings of the checkpoint that this scheduler would drop."""
    taken = _taken_by(kind := _kind_of(name, checkpoints_own))
    if kind is PairedDiffusionScheduler:
        taken -= {"timestep_type"}
    asking = (k for k, value in checkpoints_own.config.items() if value != _TRAINING.get(k, None))
    return accounting.unaccounted(asking, taken, _INERT)


def stand_in(name: str, checkpoints_own: Any) -> str:
    """A name that can sample a model just when this one can, and that many others share."""
    is_paired = issubclass(_kind_of(name, checkpoints_own), Paired)
    return "res_multistep" if is_paired else parts_of(name)[0]


def calls_twice(name: str) -> bool:
    """Whether a step has two calls of the denoiser."""
    return name != DEFAULT and SOLVERS[parts_of(name)[0]].calls_a_step == 2


def is_flow(checkpoints_own: Any) -> bool:
    """Whether its sigmas go from 1 to 0, and its denoiser gives a velocity, as our solvers need."""
    is_euler = type(checkpoints_own) is diffusers.FlowMatchEulerDiscreteScheduler
    return is_euler and not checkpoints_own.config.invert_sigmas


def is_flow_unipc(checkpoints_own: Any) -> bool:
    """As Wan has. Any solver for a flow can take its place."""
    config = checkpoints_own.config
    is_unipc = type(checkpoints_own) is diffusers.UniPCMultistepScheduler
    return is_unipc and config.use_flow_sigmas and not config.use_dynamic_shifting


def shift_setting(checkpoints_own: Any) -> str:
    """What its config calls a flow's fixed shift. It is empty if it has none."""
    kind = type(checkpoints_own)
    config = checkpoints_own.config
    if kind.__name__.startswith("FlowMatch"):
        return "shift"
    # With a fixed shift, this one fails on the mu that such a model's pipeline passes.
    needs_mu = kind is diffusers.DPMSolverMultistepScheduler and config.use_dynamic_shifting
    return "flow_shift" if config.get("use_flow_sigmas") and not needs_mu else ""


def _kind_of(name: str, checkpoints_own: Any) -> Any:
    schedule = Sampling(name).schedule(checkpoints_own)
    return _kind_and_settings(parts_of(name)[0], schedule, checkpoints_own)[0]


def _kind_and_settings(
    sampler: str, schedule: str, checkpoints_own: Any
) -> tuple[Any, Mapping[str, object]]:
    if sampler == DEFAULT:
        return type(checkpoints_own), {}
    if is_flow(checkpoints_own):
        is_diffusers = (sampler, schedule) == ("euler", "")
        kind = type(checkpoints_own) if is_diffusers else PairedFlowScheduler
        return kind, _PLAIN | {"stochastic_sampling": False}
    name = f"{sampler}_{schedule}" if schedule else sampler
    kind, settings = _SCHEDULERS.get(name, (PairedDiffusionScheduler, _PLAIN))
    is_edm = takes(type(checkpoints_own), "sigma_data")
    # The counterparts lack these, and would drop them.
    is_edm &= schedule not in ("exponential", "beta")
    return _EDM_COUNTERPARTS.get(kind, kind) if is_edm else kind, settings


def _sampler_like(checkpoints_own: Any) -> str:
    config = checkpoints_own.config
    if is_flow(checkpoints_own):
        return "lcm" if config.stochastic_sampling else "euler"
    for sampler, (kind, settings) in _SAMPLERS.items():
        is_same = all(config.get(key) == settings[key] for key in settings.keys() - _PLAIN.keys())
        if type(checkpoints_own) is kind and is_same:
            return sampler
    raise ValueError(f"{type(checkpoints_own).__name__} follows no schedule but its own")


@functools.cache
def _taken_by(kind: Any) -> frozenset[str]:
    return frozenset(inspect.signature(kind).parameters)


def takes(kind: Any, setting: str) -> bool:
    return setting in _taken_by(kind)


def scheduler_class(name: object) -> Any | None:
    """The diffusers scheduler that a checkpoint names, if it is one."""
    kind = getattr(diffusers, str(name), None) if str(name).endswith("Scheduler") else None
    return kind if isinstance(kind, type) and issubclass(kind, diffusers.SchedulerMixin) else None
