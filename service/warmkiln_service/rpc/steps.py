"""Whether a scheduler can do the steps that a request asks for."""

import math
from typing import get_args

from warmkiln.errors import InvalidArgumentError, quoted, suggestion
from warmkiln_service.config.models import Spacing
from warmkiln_service.models.accounting import listed
from warmkiln_service.pipeline.job import Pass
from warmkiln_service.pipeline.model import Model
from warmkiln_service.pipeline.schedulers import not_honoured


def check_scheduler(model: Model, name: str, steps: int) -> None:
    if name not in model.family.schedulers:
        raise InvalidArgumentError(
            f"unknown scheduler {quoted(name)}; {suggestion(name, model.schedulers)}",
            field="scheduler",
        )
    if name not in model.schedulers:
        dropped = not_honoured(name, model.parts["scheduler"])
        lacks = f"the setting {listed(dropped)}" if dropped else "the noise schedule"
        raise InvalidArgumentError(
            f"the scheduler {name} cannot use {lacks} of {model.name}: "
            f"use one of {', '.join(model.schedulers)}",
            field="scheduler",
        )
    if model.family.is_generic or model.timesteps(name, steps):
        return
    # A scheduler has a fewest or a most steps, and does not say which.
    others = sorted(range(1, steps + 10), key=lambda count: abs(count - steps))
    if nearest := next((count for count in others if model.timesteps(name, count)), None):
        raise InvalidArgumentError(
            f"steps is {steps}, which the scheduler {name} cannot do; the nearest is {nearest}",
            field="steps",
        )
    raise InvalidArgumentError(
        f"the scheduler {name} cannot use the noise schedule of {model.name}: leave it unset",
        field="scheduler",
    )


def check_spacing(spacing: str) -> None:
    if spacing not in ("", *get_args(Spacing)):
        raise InvalidArgumentError(
            f"unknown timestep_spacing {quoted(spacing)}; {suggestion(spacing, get_args(Spacing))}",
            field="timestep_spacing",
        )


def check_strength(strength: float, steps: int) -> None:
    if not 0 <= strength <= 1 or int(steps * strength) < 1:
        least = math.ceil(1000 / steps) / 1000
        raise InvalidArgumentError(
            f"strength is {strength}, and with {steps} steps it must be from {least:g} to 1, "
            "so that at least one runs",
            field="strength",
        )


def check_hand_over(
    base: Model, refiner: Model, scheduler: str, spacing: str, last: Pass, start: float
) -> None:
    """Each model must get a step. diffusers divides them by timestep, and not by count."""
    if not 0 < start < 1:
        raise InvalidArgumentError(f"start is {start}, and must be between 0 and 1", field="start")
    check_scheduler(refiner, scheduler, last.steps)
    for model, is_base in ((base, True), (refiner, False)):
        timesteps, order = model.timesteps(scheduler, last.steps, spacing) or ((), 1)
        whole = model.parts["scheduler"].config.num_train_timesteps
        skipped = (last.steps - int(last.steps * last.strength)) * order * is_base
        if not any(
            (each >= round(whole - start * whole)) == is_base for each in timesteps[skipped:]
        ):
            raise InvalidArgumentError(
                f"start is {start}, which leaves {model.name} none of the {last.steps} steps: "
                f"{'raise it or the strength' if is_base else 'lower it, or use more steps'}",
                field="start",
            )
