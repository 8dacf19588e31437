"""From a model's settings to the loaded model: where each part is, and whether they fit."""

import inspect
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
import yaml
from diffusers import AutoencoderKL, AutoencoderTiny

from warmkiln.errors import FailedPreconditionError, quoted
from warmkiln.manifests import key_digest
from warmkiln_service.backends.onnxruntime import OnnxRuntimeBackend
from warmkiln_service.backends.onnxruntime.providers import OnnxRuntimeOptions
from warmkiln_service.config.memory import BudgetSettings, Storage
from warmkiln_service.config.models import TEXT_ENCODERS, ModelSettings
from warmkiln_service.memory.limits import MemoryLimits, free_memory, limits_for
from warmkiln_service.models import folder, sources
from warmkiln_service.models.casting import narrowed
from warmkiln_service.models.hub import HUB_ID, Hub
from warmkiln_service.models.parts import Part, load_part
from warmkiln_service.models.single_file import SingleFile
from warmkiln_service.models.sources import Source
from warmkiln_service.models.weight_store import WeightStore
from warmkiln_service.pipeline import placing, schedulers
from warmkiln_service.pipeline.block_probe import why_not_stepwise
from warmkiln_service.pipeline.components.autoencoders import LATENT_SCALING, is_tiny
from warmkiln_service.pipeline.exported_parts import is_exported, load_exported
from warmkiln_service.pipeline.families import family_of
from warmkiln_service.pipeline.families.base import PRIOR, Family
from warmkiln_service.pipeline.families.exported import ONNX_SD, ONNX_SDXL
from warmkiln_service.pipeline.families.generic import classes_in, required, run_whole
from warmkiln_service.pipeline.families.stable_diffusion import SAFETY_PARTS
from warmkiln_service.pipeline.fit import check_defaults, check_parts, check_vae
from warmkiln_service.pipeline.model import Model
from warmkiln_service.pipeline.precisions import PrecisionRule
from warmkiln_service.recipe import Precision

_DEMO_GUIDANCE = 3.0  # the scale that suits the bundled model


@dataclass(frozen=True)
class Layout:
    """A model before it is loaded."""

    family: Family
    parts: Mapping[str, tuple[Any, Source]]  # the class of each, and its folder
    options: Mapping[str, Any]
    scheduler_settings: Mapping[str, object]
    graphs: Mapping[str, tuple[Any, Path]] = field(default_factory=dict)  # modules that are ONNX
    replaced_vae: Source | None = None

    def check_variant(self, variant: str) -> None:
        """A part may lack the variant. If all do, it is a slip that would serve other weights."""
        places = (s.fetched(issubclass(kind, torch.nn.Module)) for kind, s in self.parts.values())
        files = filter(None, (folder.find_weights(place, variant) for place in places))
        if variant and not any(f".{variant}" in file.suffixes for file in files):
            raise FailedPreconditionError(
                f"it has no weights of the variant {quoted(variant)}: "
                "check the name, or leave `variant` unset"
            )


@dataclass(frozen=True)
class Loader:
    weight_store: WeightStore
    device: torch.device
    hub: Hub = field(default_factory=Hub)
    onnx_options: OnnxRuntimeOptions = field(default_factory=OnnxRuntimeOptions)
    limits: MemoryLimits | None = None  # by default, what the device has
    offload_dir: Path | None = None

    def locate(self, source: str, revision: str = "", variant: str = "") -> Source:
        return sources.locate(source, self.weight_store.folder, self.hub, revision, variant)

    def model(
        self,
        name: str,
        settings: ModelSettings,
        vae: Part | None = None,
        precisions: PrecisionRule | None = None,
    ) -> Model:
        """With no `precisions`, it runs in fp32."""
        layout, rule = self.layout(settings), precisions or PrecisionRule()
        family = layout.family
        layout.check_variant(settings.variant)
        parts = {
            part: self.part(source, kind, partial(rule.of, family, family.main_component(part)))
            for part, (kind, source) in layout.parts.items()
        }
        open_graph = OnnxRuntimeBackend(self.device, self.onnx_options).open_graph
        for part, (kind, path) in layout.graphs.items():
            parts[part] = load_exported(
                path, part, kind, family is ONNX_SD, self.weight_store, open_graph
            )
        scaling = {}
        if vae:
            check_vae(name, family, parts, vae)
            parts["vae"], scaling = vae, _scaling_for(vae, layout.replaced_vae)
        changes, own = dict(layout.scheduler_settings), parts["scheduler"].value
        # It was trained to start from pure noise, whatever config its file has borrowed. LCM
        # spaces its steps in a way of its own.
        is_spaced = (
            "timestep_spacing" in own.config and "original_inference_steps" not in own.config
        )
        if settings.distilled and is_spaced and own.config.timestep_spacing != "trailing":
            changes["timestep_spacing"] = "trailing"
        if changes:
            parts["scheduler"] = _changed(parts["scheduler"], changes)
        check_parts(family, parts)
        for part, storage in (stored := placing.storage_of(family, parts, settings)).items():
            parts[part] = self._narrowed(part, parts[part], storage)
        limits = self.limits or limits_for(
            BudgetSettings(), str(self.device), free_memory(self.device)
        )

        def made(of: Family, rule: PrecisionRule) -> Model:
            held = placing.with_packed_layers(family, parts, rule, stored)
            placed_modules = placing.place_modules(name, of, held, rule, settings, limits)
            stated = rule, settings.distilled, scaling
            return Model(name, of, held, self.device, layout.options, placed_modules, *stated)

        model = made(family, rule)
        if rule.measures and model.placed_modules.is_tight:  # then bf16 is for memory, not speed
            model = made(family, rule.unmeasured)
        if family.is_generic and not family.eager_reason and (cause := why_not_stepwise(model)):
            model = made(run_whole(family, f" ({cause})"), model.precisions)
        if settings.source == "demo":
            model.defaults = replace(model.defaults, guidance_scale=_DEMO_GUIDANCE)
        model.defaults = replace(model.defaults, **settings.defaults.model_dump(exclude_none=True))
        model.defaults = replace(
            model.defaults, scheduler=schedulers.canonical(model.defaults.scheduler)
        )
        check_defaults(model)
        return model

    def layout(self, settings: ModelSettings, converts: bool = True) -> Layout:
        """Downloads no weights. Unless it `converts` a single file, parts have only configs."""
        found = self.locate(settings.source, settings.revision, settings.variant)
        file = None
        if found.path.is_file():
            file = SingleFile(found.path, self.weight_store)
            found = file.config(self.locate, settings.config)
        index = dict(found.index())
        if is_exported(found.path):
            family = ONNX_SDXL if _named(index, "text_encoder_2") else ONNX_SD
        else:
            family = family_of(index, found.place)
        found = self._with_parts_elsewhere(found, index)
        if family.prior and PRIOR + "prior" not in index:
            found, index = self._with_prior(found, index, settings)
        kinds = family.parts
        if _named(index, "vae") == AutoencoderTiny.__name__ and kinds.get("vae") is AutoencoderKL:
            kinds["vae"] = AutoencoderTiny
        if family.chat:
            kinds = _named_parts(index, family, found.place) | kinds
        for part in ("scheduler", PRIOR + "scheduler") if family.prior else ("scheduler",):
            kinds[part] = _scheduler_kind(found, index, part)
        absent = {
            part for group in family.optional if not _named(index, group[0]) for part in group
        }
        if settings.safety_checker is False or (file and not _has_weights(found, SAFETY_PARTS[0])):
            absent.update(SAFETY_PARTS)
        if settings.vae:
            absent.add("vae")
        held, apart = (
            file if converts else None,
            self._encoder_files(settings, kinds.keys() - absent),
        )
        parts = {
            part: (kind, _where(found.part(part), kind, held if part not in SAFETY_PARTS else None))
            for part, kind in kinds.items()
            if part not in absent and part not in apart
        }
        for part, weights in apart.items():
            parts[part] = kinds[part], replace(found.part(part), weights=weights)
        if held:
            unwanted = absent & {"vae", "text_encoder_3"} & kinds.keys() | apart.keys()
            left_out = (kinds[part] for part in unwanted)
            held.check_all_is_used(left_out, schedulers.takes(kinds["scheduler"], "sigma_data"))
        changes = file.scheduler_settings() if file else {}
        if settings.prediction_type:
            changes["prediction_type"] = settings.prediction_type
        options = {key: index[key] for key in family.checkpoint_options if key in index}
        graphs = {
            part: (parts.pop(part)[0], found.path)
            for part, kind in kinds.items()
            if family.runtime and part in parts and issubclass(kind, torch.nn.Module)
        }
        return Layout(
            family,
            parts,
            options,
            changes,
            graphs,
            found.part("vae") if settings.vae and _named(index, "vae") else None,
        )

    def _encoder_files(self, settings: ModelSettings, parts: Collection[str]) -> dict[str, Source]:
        files = {n: self.locate(source) for n in TEXT_ENCODERS if (source := getattr(settings, n))}
        for name, file in files.items():
            if name not in parts:
                raise FailedPreconditionError(f"it has no {name}: leave that setting out")
            if not file.path.is_file():
                raise FailedPreconditionError(f"its {name} must be one .safetensors or .gguf file")
        return files

    def part(self, source: Source, kind: Any, precision: Callable[[Any], Precision]) -> Part:
        return load_part(source, kind, self.weight_store, self.device, self._offload_dir, precision)

    def _narrowed(self, name: str, part: Part, storage: Storage) -> Part:
        if not part.weights:
            raise FailedPreconditionError(f"its {name} is ONNX or quantised: leave out its storage")
        digest = key_digest({"base": part.hash, "storage": storage})
        return Part(part.value, digest, narrowed(part.weights, storage, self._offload_dir))

    @property
    def _offload_dir(self) -> Path:
        return self.offload_dir or self.weight_store.folder

    def _with_parts_elsewhere(self, found: Source, index: Mapping[str, Any]) -> Source:
        """A modular index may say that a part is in another repository."""
        elsewhere = dict(found.elsewhere)
        for part, (name, inner, revision) in index.get(sources.ELSEWHERE, {}).items():
            is_own = found.repository and found.repository.name == name
            if not (is_own or (found.path / part).is_dir()) and HUB_ID.fullmatch(name):
                elsewhere[part] = self.locate(name, revision, found.variant).part(inner)
        return replace(found, elsewhere=elsewhere)

    def _with_prior(
        self, found: Source, index: Mapping[str, Any], settings: ModelSettings
    ) -> tuple[Source, dict[str, Any]]:
        source = settings.prior or _prior_on_the_card(found.path / sources.MODEL_CARD)
        if not source:
            raise FailedPreconditionError(
                f"{found.path} is a decoder, and its {sources.MODEL_CARD} names no prior: "
                "set the model's `prior` to a folder or a hub id"
            )
        prior = self.locate(source, variant=settings.variant)
        entries = {name: entry for name, entry in prior.index().items() if name.isidentifier()}
        elsewhere = {PRIOR + name: prior.part(name) for name in entries}
        both = {**index, **{PRIOR + name: entry for name, entry in entries.items()}}
        return replace(found, elsewhere=elsewhere), both


def _named_parts(index: Mapping[str, Any], family: Family, place: object) -> dict[str, Any]:
    kinds = classes_in(index, family.pipeline, place)
    for part in set(required(family.pipeline)) - {*kinds, *family.parts}:
        raise FailedPreconditionError(f"{place} names no {part}: download or copy the model again")
    return kinds


def _scaling_for(vae: Part, replaced: Source | None) -> dict[str, Any]:
    """That of the VAE that it replaces, unless it has the same."""
    file = replaced and replaced.fetched(with_weights=False) / "config.json"
    if not (file and file.exists()):
        if vae.has_guessed_config:
            raise FailedPreconditionError(
                "neither it nor its `vae` has a config.json for the VAE, which gives the scale of "
                "its latents: add the model's own as vae/config.json"
            )
        return {}
    stated, usual = folder.read_json(file), inspect.signature(AutoencoderKL).parameters
    if is_tiny(stated):
        return {}
    scaling = {key: stated.get(key, usual[key].default) for key in LATENT_SCALING}
    return (
        {} if all(vae.value.config.get(key) == each for key, each in scaling.items()) else scaling
    )


def _where(inside: Source, kind: Any, file: SingleFile | None) -> Source:
    """What a single file lacks, such as FLUX's text encoders, comes from beside its configs."""
    if file and issubclass(kind, torch.nn.Module) and file.has(kind):
        return file.converted(kind, inside)
    return inside


def _has_weights(found: Source, part: str) -> bool:
    return not found.repository and folder.find_weights(found.path / part, "") is not None


def _prior_on_the_card(card: Path) -> str:
    try:
        header = re.match(
            r"\s*---\n(.*?)\n---", folder.read_text(card) if card.exists() else "", re.S
        )
        metadata = yaml.safe_load(header[1]) if header else None
    except yaml.YAMLError:
        raise folder.damaged(card, "has a header that is not valid YAML") from None
    named = metadata.get("prior") if isinstance(metadata, dict) else None
    name = str((named[0] if isinstance(named, list) and named else named) or "")
    return name if HUB_ID.fullmatch(name) else ""


def _named(index: Mapping[str, Any], part: str) -> object:
    entry = index.get(part)
    return entry[-1] if isinstance(entry, list) and entry else None


def _scheduler_kind(found: Source, index: Mapping[str, Any], part: str) -> Any:
    name = _named(index, part)
    kind = schedulers.scheduler_class(name)
    if kind is None:
        raise FailedPreconditionError(
            f"{found.path / folder.INDEX_FILE} names the {part} {quoted(str(name))}, which "
            "diffusers does not have: name one that it has, such as EulerDiscreteScheduler"
        )
    return kind


def _changed(part: Part, changes: Mapping[str, object]) -> Part:
    kind = type(part.value)
    if changes.get("rescale_betas_zero_snr"):
        # Such a model must start from pure noise, and few schedulers can.
        kind = schedulers.scheduler_class("EulerDiscreteScheduler") or kind
        changes = {**changes, "timestep_spacing": "trailing"}
    digest = key_digest({"base": part.hash, **{name: str(each) for name, each in changes.items()}})
    config = {**part.value.config, **changes}  # so that one that it lacks stays, to be refused
    usual = [key for key in config.get("_use_default_values", ()) if key not in changes]
    return Part(kind.from_config(config | {"_use_default_values": usual}), digest)
