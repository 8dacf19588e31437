"""Whether a scheduler can do the steps that a request asks for."""

import math
from typing import get_args

from warmkiln.errors import InvalidArgumentError, quoted, suggestion
from warmkiln.v1 import inference_pb2 as pb
from warmkiln_service.config.models import MAX_FLOW_SHIFT, MIN_FLOW_SHIFT, Spacing
from warmkiln_service.models.formats.accounting import listed
from warmkiln_service.pipeline import schedulers
from warmkiln_service.pipeline.families.base import Defaults
from warmkiln_service.pipeline.job import Pass
from warmkiln_service.pipeline.model import Model
from warmkiln_service.pipeline.schedulers import Sampling
from warmkiln_service.pipeline.schedulers.names import advice, summary
from warmkiln_service.rpc.requests.checks import check_range


def read_sampling(request: pb.GenerateRequest, model: Model, usual: Defaults) -> Sampling:
    scheduler = schedulers.canonical(request.scheduler or usual.scheduler)
    if scheduler not in schedulers.NAMES:
        raise InvalidArgumentError(
            f"unknown scheduler {quoted(scheduler)}; {advice(scheduler, model.schedulers)}",
            field="scheduler",
        )
    spacing = request.timestep_spacing or usual.timestep_spacing
    if spacing not in ("", *get_args(Spacing)):
        raise InvalidArgumentError(
            f"unknown timestep_spacing {quoted(spacing)}; {suggestion(spacing, get_args(Spacing))}",
            field="timestep_spacing",
        )
    shift = request.flow_shift if request.HasField("flow_shift") else usual.flow_shift
    if shift is not None:
        check_range("flow_shift", shift, MIN_FLOW_SHIFT, MAX_FLOW_SHIFT)
    is_shifted = schedulers.shift_setting(model.parts["scheduler"])
    return Sampling(scheduler, spacing, shift if is_shifted else None)


def check_sampling(model: Model, sampling: Sampling, steps: int) -> None:
    name = sampling.scheduler
    if name not in model.schedulers:
        raise InvalidArgumentError(
            f"{_why_not(model, name)}: use one of {summary(model.schedulers)}", field="scheduler"
        )
    if sampling.spacing == schedulers.SIMPLE and not model.can_space_simply(name):
        has_others = "euler_simple" in model.schedulers
        raise InvalidArgumentError(
            f"timestep_spacing is simple, which the scheduler {name} of {model.name} cannot "
            f"follow: {'name another, such as euler' if has_others else 'leave it unset'}",
            field="timestep_spacing",
        )
    if model.family.is_generic or model.timesteps(sampling, steps):
        return
    # A scheduler has a fewest or a most steps, and does not say which.
    others = sorted(range(1, steps + 10), key=lambda count: abs(count - steps))
    if nearest := next((count for count in others if model.timesteps(sampling, count)), None):
        raise InvalidArgumentError(
            f"steps is {steps}, which the scheduler {name} cannot do; the nearest is {nearest}",
            field="steps",
        )
    raise InvalidArgumentError(
        f"the scheduler {name} cannot use the noise schedule of {model.name}: leave it unset",
        field="scheduler",
    )


def _why_not(model: Model, name: str) -> str:
    if name not in model.family.schedulers:
        return f"the scheduler {name} does not work with {model.name}, a {model.family.name} model"
    dropped = schedulers.not_honoured(name, model.parts["scheduler"])
    lacks = f"the setting {listed(dropped)}" if dropped else "the noise schedule"
    return f"the scheduler {name} cannot use {lacks} of {model.name}"


def check_strength(strength: float, steps: int) -> None:
    if not 0 <= strength <= 1 or int(steps * strength) < 1:
        least = math.ceil(1000 / steps) / 1000
        raise InvalidArgumentError(
            f"strength is {strength}, and with {steps} steps it must be from {least:g} to 1, "
            "so that at least one runs",
            field="strength",
        )


def check_hand_over(
    base: Model, refiner: Model, sampling: Sampling, last: Pass, start: float
) -> None:
    """Each model must get a step. diffusers divides them by timestep, and not by count."""
    if not 0 < start < 1:
        raise InvalidArgumentError(f"start is {start}, and must be between 0 and 1", field="start")
    check_sampling(refiner, sampling, last.steps)
    for model, is_base in ((base, True), (refiner, False)):
        timesteps, order = model.timesteps(sampling, last.steps) or ((), 1)
        whole = model.parts["scheduler"].config.num_train_timesteps
        skipped = (last.steps - int(last.steps * last.strength)) * order if is_base else 0
        if not any(
            (each >= round(whole - start * whole)) == is_base for each in timesteps[skipped:]
        ):
            raise InvalidArgumentError(
                f"start is {start}, which leaves {model.name} none of the {last.steps} steps: "
                f"{'raise it or the strength' if is_base else 'lower it, or use more steps'}",
                field="start",
            )
