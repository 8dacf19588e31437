"""Where a replica would put its models, worked out from their configs and headers alone."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from diffusers import AutoencoderKL
from torch import nn

from warmkiln.errors import FailedPreconditionError, WarmkilnError
from warmkiln_service.backends import FASTEST, check_backend_name, open_backends
from warmkiln_service.backends.inductor import InductorBackend
from warmkiln_service.commands.plan_survey import FileRow, survey
from warmkiln_service.config.memory import DISK
from warmkiln_service.config.recipe import Precision
from warmkiln_service.config.settings import Settings
from warmkiln_service.engines.hardware import MODERN_GPU, choose_device, fast_precisions
from warmkiln_service.engines.planning.assignment import precision_rules
from warmkiln_service.engines.planning.engine_settings import engine_settings_for
from warmkiln_service.memory.limits import MemoryLimits, free_memory, limits_for
from warmkiln_service.memory.placed_modules import PlacedModule, PlacedModules
from warmkiln_service.models.formats import folder, modules
from warmkiln_service.models.formats.conversion import Conversion
from warmkiln_service.models.mapped import Stored
from warmkiln_service.models.parts import Part, config_in
from warmkiln_service.models.precision import named_tensors
from warmkiln_service.models.quantized.casting import as_if_narrowed
from warmkiln_service.models.sources.source import Source
from warmkiln_service.models.sources.weight_store import open_weight_store
from warmkiln_service.models.weights import CPU, Weights
from warmkiln_service.pipeline import placing
from warmkiln_service.pipeline.families.base import Family
from warmkiln_service.pipeline.loading.add_ons import AddOnLoader
from warmkiln_service.pipeline.loading.layout import Origin
from warmkiln_service.pipeline.loading.loader import Loader
from warmkiln_service.pipeline.precisions import PrecisionRule
from warmkiln_service.serving.catalog.checkpoints import default_model, with_checkpoints

_LIFETIMES = {
    "kept": "through a request",
    "cached": "until room is needed",
    "brief": "for its turn",
}


@dataclass(frozen=True)
class Row:
    model: str
    part: str
    precision: str
    file_bytes: int  # 0 if they are not here yet
    memory_bytes: int
    places: dict[str, int]  # while it runs. "ram" and "disk" stream.
    stays: str
    eager_reason: str


def forecast(settings: Settings) -> tuple[MemoryLimits, list[Row], list[FileRow], list[str]]:
    rows = list[Row]()
    warnings = list[str]()
    with open_weight_store(settings.data_dir) as weight_store:
        loader = Loader.of(settings, weight_store, CPU)
        surveyed = survey(settings, loader)
        default = default_model(settings)
        is_passed_over = any(each.model == default and each.problem for each in surveyed)
        settings = with_checkpoints(settings, [] if is_passed_over else [default])
        limits, rules = _machine(settings)
        for name in settings.models:
            try:
                family, placed_modules, files = _placed_modules(
                    name, settings, loader, rules[name], limits
                )
            except WarmkilnError as error:
                raise FailedPreconditionError(f"model {name}: {error}") from error
            streams = settings.of_model(name).backend in ("auto", FASTEST, InductorBackend.name)
            rows += (
                _row(
                    each,
                    files[each.label.part],
                    streams
                    and each.label.part in (one.part for one in family.denoisers)
                    and bool(family.denoiser.blocks),
                )
                for each in placed_modules.own.values()
            )
            warnings += (f"model {name}: {each}" for each in placed_modules.warnings())
    return limits, rows, surveyed, warnings


def _machine(settings: Settings) -> tuple[MemoryLimits, dict[str, PrecisionRule]]:
    """A GPU whose budget is a size need not be here. It is then taken to have bf16."""
    named = settings.device if ":" in settings.device else f"{settings.device}:0"
    stated = {named: settings.memory_budget, **settings.max_memory}
    sizes = {name: each for name, each in stated.items() if isinstance(each, int)}
    if named.startswith(("cuda:", "xpu:")) and named in sizes:
        engine_settings = engine_settings_for(settings, torch.device(named), MODERN_GPU)
        for backend in (
            settings.backend,
            *(each.backend for each in engine_settings.models.values()),
        ):
            check_backend_name(backend)
        rules = {name: engine_settings.precisions(name) for name in settings.models}
        return limits_for(settings, named, sizes | free_memory(CPU)), rules
    device = choose_device(settings.device)
    engine_settings = engine_settings_for(settings, device, fast_precisions(device))
    rules = precision_rules(engine_settings, open_backends(device, settings.backend_options))
    return limits_for(settings, str(device), free_memory(device)), rules


def _placed_modules(
    name: str, settings: Settings, loader: Loader, rule: PrecisionRule, limits: MemoryLimits
) -> tuple[Family, PlacedModules, dict[str, int]]:
    own = settings.of_model(name)
    layout = loader.layout(own)
    if layout.graphs:
        raise FailedPreconditionError("it is an ONNX pipeline, which stays whole in its runtime")
    sources = {part: each for part, each in layout.parts.items() if issubclass(each[0], nn.Module)}
    if own.vae:
        sources["vae"] = AddOnLoader(loader).find(
            settings.vaes.get(own.vae, own.vae), AutoencoderKL
        )
    parts = {}
    files = {}
    for part, (kind, source) in sources.items():
        precision_for = partial(rule.of, layout.family, layout.family.main_component(part))
        parts[part], files[part] = _empty_part(kind, source, precision_for)
    for part, storage in (stored := placing.storage_of(layout.family, parts, own)).items():
        weights = parts[part].weights
        parts[part] = replace(parts[part], weights=weights and as_if_narrowed(weights, storage))
    parts = placing.with_packed_layers(layout.family, parts, rule, stored)
    placed_modules = placing.place_modules(name, layout.family, parts, rule, own, limits)
    if rule.measures and placed_modules.is_tight:  # as a server would, it takes bf16 for memory
        return _placed_modules(name, settings, loader, rule.unmeasured, limits)
    return layout.family, placed_modules, files


def _empty_part(
    kind: Any, source: Origin, precision_for: Callable[[Any], Precision]
) -> tuple[Part, int]:
    if isinstance(source, Conversion):
        unread = {name: Stored.of(each) for name, each in named_tensors(source.meta_module).items()}
        weights = Weights(
            source.meta_module, {n: source.tensors.get(n, t) for n, t in unread.items()}
        )
        return Part(source.meta_module, "", weights), sum(t.size for t in source.saved.values())
    assert isinstance(source, Source), "only a tokenizer is looked for later"
    place = source.fetched(with_weights=False)
    is_here = folder.find_weights(place, source.variant)
    files = folder.weight_files(place, source.variant).values() if is_here else ()
    size = modules.size_on_disk(files)
    if modules.is_quantised(place):
        return Part(nn.Module(), "", None, size, precision_for(config_in(place))), size
    meta_module = modules.empty_module(kind, place)
    weights = Weights(meta_module, modules.mapped_sources(meta_module, files))
    return Part(meta_module, "", weights), size


def _row(placed: PlacedModule, file_bytes: int, has_block_plans: bool) -> Row:
    placement = placed.placement
    places = Counter({placement.device: placed.part.fixed_size}) + placement.footprint
    for block, place in placement.places.items():
        if place == DISK:
            places["ram" if block in placement.in_ram else DISK] += block.size - block.staying_size
    label = placed.label
    stays = _LIFETIMES[placement.lifetime]
    sizes = (file_bytes, placed.size, dict(+places))
    reason = placed.engine_unavailable_reason(has_block_plans)
    return Row(label.model, label.part, placed.precision, *sizes, stays, reason)
