"""Schedulers by their API names. They hold state, so each request gets a new one."""

import copy
import functools
import inspect
import re
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

import diffusers
import torch

from warmkiln_service.models import accounting
from warmkiln_service.pipeline.sde_scheduler import SeededSdeScheduler

DEFAULT = "default"

# A checkpoint's own scheduler settings carry over, so those that a name implies are spelled out.
_PLAIN = {"use_karras_sigmas": False, "use_exponential_sigmas": False, "use_beta_sigmas": False}
_DPMPP = {"algorithm_type": "dpmsolver++", "solver_order": 2, "solver_type": "midpoint"}
_DPMPP_SDE = _DPMPP | {"algorithm_type": "sde-dpmsolver++"}
_SAMPLERS: Mapping[str, tuple[Any, Mapping[str, object]]] = {
    "euler": (diffusers.EulerDiscreteScheduler, _PLAIN),
    "euler_a": (diffusers.EulerAncestralDiscreteScheduler, {}),
    "heun": (diffusers.HeunDiscreteScheduler, _PLAIN),
    # DDIM's own default clips to [-1, 1], which suits pixels and ruins latents.
    "ddim": (diffusers.DDIMScheduler, {"clip_sample": False}),
    "dpmpp_2m": (diffusers.DPMSolverMultistepScheduler, _DPMPP | _PLAIN),
    "dpmpp_2m_sde": (diffusers.DPMSolverMultistepScheduler, _DPMPP_SDE | _PLAIN),
    "dpmpp_3m_sde": (
        diffusers.DPMSolverMultistepScheduler,
        _DPMPP_SDE | _PLAIN | {"solver_order": 3},
    ),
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
SAMPLERS, NAMES = (DEFAULT, *_SAMPLERS), (DEFAULT, *_SCHEDULERS)
# From AUTOMATIC1111's and ComfyUI's spellings to ours.
_RESPELLINGS = MappingProxyType(
    {
        r"\+\+": "pp",
        r"[\W_]+": "_",
        r"^_|_$|_gpu|_(normal|uniform)$": "",
        "_ancestral": "_a",
        "^uni_pc(_bh2)?": "unipc",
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


def canonical(name: str) -> str:
    """Our name for it, or else `name` itself."""
    ours = name[:64].lower()
    for theirs, replacement in _RESPELLINGS.items():
        ours = re.sub(theirs, replacement, ours)
    return ours if ours in NAMES else name


def sampler_of(name: str) -> str:
    """The name without its spacing."""
    return name if name in SAMPLERS else name.rpartition("_")[0]


def new_scheduler(name: str, checkpoints_own: Any, spacing: str = "") -> Any:
    if name == DEFAULT and not spacing:
        # A tensor's own deep copy is slow: for a scheduler's few, it comes to a millisecond.
        tensors = filter(torch.is_tensor, vars(checkpoints_own).values())
        return copy.deepcopy(checkpoints_own, {id(each): each.clone() for each in tensors})
    config = checkpoints_own.config
    kind, settings = _kind_and_settings(name, checkpoints_own)
    # Where the file leaves one out, diffusers would take the new class's default for it.
    trained = {key: config[key] for key in (*_BETAS, *_TRAINING) if key in config}
    given = {**trained, **settings, **({"timestep_spacing": spacing} if spacing else {})}
    return kind.from_config(config, **{key: given[key] for key in given.keys() & _taken_by(kind)})


def not_honoured(name: str, checkpoints_own: Any) -> list[str]:
    """The settings of the checkpoint that this scheduler would drop."""
    taken = _taken_by(_kind_and_settings(name, checkpoints_own)[0])
    asking = (k for k, value in checkpoints_own.config.items() if value != _TRAINING.get(k, None))
    return accounting.unaccounted(asking, taken, _INERT)


def _kind_and_settings(name: str, checkpoints_own: Any) -> tuple[Any, Mapping[str, object]]:
    kind, settings = _SCHEDULERS.get(name, (type(checkpoints_own), {}))
    is_edm = name != DEFAULT and takes(type(checkpoints_own), "sigma_data")
    # The counterparts lack these, and would drop them.
    is_edm &= not name.endswith(("_exponential", "_beta")) and settings.get("solver_order") != 3
    return _EDM_COUNTERPARTS.get(kind, kind) if is_edm else kind, settings


@functools.cache
def _taken_by(kind: Any) -> frozenset[str]:
    return frozenset(inspect.signature(kind).parameters)


def takes(kind: Any, setting: str) -> bool:
    return setting in _taken_by(kind)


def scheduler_class(name: object) -> Any | None:
    """The diffusers scheduler that a checkpoint names, if it is one."""
    kind = getattr(diffusers, str(name), None) if str(name).endswith("Scheduler") else None
    return kind if isinstance(kind, type) and issubclass(kind, diffusers.SchedulerMixin) else None
