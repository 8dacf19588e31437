"""What a named caller is told of things that all callers share. The rest do not exist for it."""

from dataclasses import replace
from typing import TypeVar

from warmkiln.v1.engine_pb2 import RequestKind
from warmkiln_service.engines.entries import EngineEntry, EngineUse
from warmkiln_service.pipeline.loading.add_on_kinds import CONTROLNET, IP_ADAPTER, UPSCALER, VAE
from warmkiln_service.serving.catalog.repository import ModelRepository
from warmkiln_service.serving.catalog.snapshot import ServingSnapshot
from warmkiln_service.serving.events import Event, Report

T = TypeVar("T", bound=EngineEntry | EngineUse)


def own_engine(view: ServingSnapshot, engine: T) -> T | None:
    """Models with the same weights share an engine, which has the name of the first."""
    if not view.repository.whole:
        return engine
    spec = view.successor_to(engine.spec)
    return replace(engine, spec=spec) if spec else None


def with_own_engines(view: ServingSnapshot, report: Report) -> Report:
    def filtered(event: Event) -> None:
        shown = own_engine(view, event) if isinstance(event, EngineEntry | EngineUse) else event
        if shown:
            report(shown)

    return filtered


def own_kinds(repository: ModelRepository, kinds: list[RequestKind]) -> list[RequestKind]:
    """It blocks."""
    if not repository.whole:
        return kinds
    models = repository.model_names()
    vaes, controlnets, ip_adapters, upscalers = map(
        repository.add_on_names, (VAE, CONTROLNET, IP_ADAPTER, UPSCALER)
    )

    def is_granted(kind: RequestKind) -> bool:
        return (
            {kind.model, kind.refiner} - {""} <= models
            and {kind.vae} - {""} <= vaes
            and {*kind.controlnets} <= controlnets
            and {*kind.ip_adapters} <= ip_adapters
            and {kind.upscaler, kind.hires_upscaler} - {""} <= upscalers
        )

    return list(filter(is_granted, kinds))
