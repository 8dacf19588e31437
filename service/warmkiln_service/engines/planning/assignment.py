"""Which backends each model gets."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

from warmkiln.errors import FailedPreconditionError
from warmkiln_service.backends import EAGER, FASTEST, choose_backend
from warmkiln_service.backends.base import Backend
from warmkiln_service.config.settings import Settings
from warmkiln_service.engines.planning.engine_settings import EngineSettings
from warmkiln_service.pipeline.precisions import PrecisionRule

log = logging.getLogger(__name__)


def usual_backend(settings: Settings, offered: Mapping[str, Backend[Any]]) -> str:
    """That of a model which names none."""
    usual = choose_backend(settings.backend, offered)
    if isinstance(usual, str):
        return EAGER
    return FASTEST if len(usual) > 1 else usual[0].name


def assign(
    engine_settings: EngineSettings, offered: Mapping[str, Backend[Any]]
) -> tuple[dict[str, list[Backend[Any]]], dict[str, str]]:
    """By model: its backends, and why it runs eager. One that can only be built for has both."""
    settings = engine_settings.settings
    names = dict.fromkeys(
        [settings.backend, *(each.backend for each in engine_settings.models.values())]
    )
    choices = {name: choose_backend(name, offered) for name in names}
    backends = {}
    reasons = {}
    for model, own in engine_settings.models.items():
        if isinstance(chosen := choices[own.backend], str):
            by_choice = own.backend == EAGER and settings.backend != EAGER
            reasons[model] = f"the backend of {model} is set to eager" if by_choice else chosen
            continue
        backends[model] = _able(chosen, engine_settings, model)
        if unavailable := chosen[0].availability().cannot_load:
            reasons[model] = unavailable
    if settings.quantize and reasons and not backends:
        reason = next(iter(reasons.values()))
        raise FailedPreconditionError(f"quantize needs engines, and {reason}: leave it out")
    return backends, reasons


def backends_in_use(by_model: Mapping[str, Sequence[Backend[Any]]]) -> dict[str, Backend[Any]]:
    """By name."""
    return {each.name: each for several in by_model.values() for each in several}


def precision_rules(
    engine_settings: EngineSettings, offered: Mapping[str, Backend[Any]]
) -> dict[str, PrecisionRule]:
    """By model."""
    backends, _ = assign(engine_settings, offered)
    return {
        name: engine_settings.precisions(name, backends.get(name, ()))
        for name in engine_settings.models
    }


def _able(
    chosen: list[Backend[Any]], engine_settings: EngineSettings, model: str
) -> list[Backend[Any]]:
    able = []
    refusals = []
    for each in chosen:
        try:
            engine_settings.check(model, each)
            able.append(each)
        except FailedPreconditionError as refusal:
            refusals.append(refusal)
    if not able:
        raise refusals[0]
    for each_refusal in refusals:
        log.warning("`fastest` leaves a backend out for %s: %s", model, each_refusal)
    return able
