"""From a model's settings to the loaded model: where each part is, and whether they fit."""

import inspect
import json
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
from warmkiln_service.config.model_tree import ModelTree
from warmkiln_service.config.models import TEXT_ENCODERS, TOKENIZERS, VIDEO_FILES, ModelSettings
from warmkiln_service.config.recipe import Precision
from warmkiln_service.config.settings import Settings
from warmkiln_service.memory.limits import MemoryLimits, free_memory, limits_for
from warmkiln_service.models.formats import folder
from warmkiln_service.models.formats.conversion import Conversion
from warmkiln_service.models.formats.single_file import SingleFile
from warmkiln_service.models.parts import Part, load_part
from warmkiln_service.models.quantized.casting import narrowed
from warmkiln_service.models.shared_weights import SharedWeights
from warmkiln_service.models.sources.hub import HUB_ID, Hub
from warmkiln_service.models.sources.source import ELSEWHERE, MODEL_CARD, Source, locate
from warmkiln_service.models.sources.weight_store import WeightStore
from warmkiln_service.pipeline import placing, schedulers
from warmkiln_service.pipeline.components.autoencoders import LATENT_SCALING, is_tiny
from warmkiln_service.pipeline.families import family_of
from warmkiln_service.pipeline.families.base import PRIOR, Family
from warmkiln_service.pipeline.families.exported import ONNX_SD, ONNX_SDXL
from warmkiln_service.pipeline.families.generic import classes_in, required, run_whole
from warmkiln_service.pipeline.families.stable_diffusion import SAFETY_PARTS
from warmkiln_service.pipeline.loading.exported_parts import is_exported, load_exported
from warmkiln_service.pipeline.loading.files.assembly import EDM_MARKERS, layout_of_files
from warmkiln_service.pipeline.loading.files.pairing import Pairing
from warmkiln_service.pipeline.loading.files.tokenizer_sources import TokenizerSources
from warmkiln_service.pipeline.loading.files.with_configs import (
    config_in,
    encoder_file,
    own_modules,
)
from warmkiln_service.pipeline.loading.fit import (
    as_video_vae,
    check_can_make_videos,
    check_defaults,
    check_parts,
    check_vae,
)
from warmkiln_service.pipeline.loading.layout import Layout, Origin
from warmkiln_service.pipeline.model import Model
from warmkiln_service.pipeline.precisions import PrecisionRule
from warmkiln_service.pipeline.tracing.block_probe import why_not_stepwise

_DEMO_GUIDANCE = 3.0  # the scale that suits the bundled model


@dataclass(frozen=True)
class Loader:
    weight_store: WeightStore
    device: torch.device
    hub: Hub = field(default_factory=Hub)
    onnx_options: OnnxRuntimeOptions = field(default_factory=OnnxRuntimeOptions)
    limits: MemoryLimits | None = None  # by default, what the device has
    offload_dir: Path | None = None
    model_dir: Path | None = None
    tokenizer_dir: Path | None = None
    shared: SharedWeights = field(default_factory=SharedWeights)
    _pairings: dict[ModelTree | None, Pairing] = field(default_factory=dict)

    @staticmethod
    def of(settings: Settings, weight_store: WeightStore, device: torch.device) -> "Loader":
        for_onnx = settings.backend_options.get(OnnxRuntimeBackend.name, {})
        return Loader(
            weight_store,
            device,
            Hub(settings.read_hub_token(), settings.offline),
            onnx_options=OnnxRuntimeOptions.model_validate(for_onnx),
            offload_dir=settings.offload_dir,
            model_dir=settings.model_dir,
            tokenizer_dir=settings.tokenizer_dir,
        )

    def locate(self, source: str, revision: str = "", variant: str = "") -> Source:
        return locate(source, self.weight_store.folder, self.hub, revision, variant)

    def model(
        self,
        name: str,
        settings: ModelSettings,
        vae: Part | None = None,
        precisions: PrecisionRule | None = None,
    ) -> Model:
        """With no `precisions`, it runs in fp32."""
        layout = self.layout(settings)
        rule = precisions or PrecisionRule()
        family = layout.family
        layout.check_variant(settings.variant)
        if family.filming:
            check_can_make_videos()
        parts = {
            part: self.part(source, kind, partial(rule.of, family, family.main_component(part)))
            for part, (kind, source) in self.sources(layout).items()
        }
        open_graph = OnnxRuntimeBackend(self.device, self.onnx_options).open_graph
        for part, (kind, path) in layout.graphs.items():
            parts[part] = load_exported(
                path, part, kind, family is ONNX_SD, self.weight_store, open_graph
            )
        scaling = {}
        if vae and family.filming:
            parts["vae"] = as_video_vae(name, family, vae)
        elif vae:
            check_vae(name, family, parts, vae)
            parts["vae"] = vae
            scaling = _scaling_for(vae, family, layout.replaced_vae())
        distilled = settings.distilled
        if distilled is None and layout.recognition and layout.recognition.distilled:
            distilled = True
        if distilled is False and layout.options.get("is_distilled"):  # its pipeline reads that
            layout = replace(layout, options={**layout.options, "is_distilled": False})
        changes = dict(layout.scheduler_settings)
        own = parts["scheduler"].value
        # It was trained to start from pure noise, whatever config its file has borrowed. LCM
        # spaces its steps in a way of its own.
        is_spaced = (
            "timestep_spacing" in own.config and "original_inference_steps" not in own.config
        )
        if distilled and is_spaced and own.config.timestep_spacing != "trailing":
            changes["timestep_spacing"] = "trailing"
        if changes:
            parts["scheduler"] = _changed(parts["scheduler"], changes)
        check_parts(family, parts)
        for part, storage in (stored := placing.storage_of(family, parts, settings)).items():
            parts[part] = self._narrowed(part, parts[part], storage)
        limits = self.memory_limits()

        def made(of: Family, rule: PrecisionRule) -> Model:
            held = placing.with_packed_layers(family, parts, rule, stored)
            for part in held.keys() & {*TEXT_ENCODERS, "vae"}:
                held[part] = self.shared.of(held[part])
            placed_modules = placing.place_modules(name, of, held, rule, settings, limits)
            return Model(
                name=name,
                family=of,
                held=held,
                device=self.device,
                options=layout.options,
                placed_modules=placed_modules,
                precisions=rule,
                distilled=distilled,
                latent_scaling=scaling,
            )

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
        model.recognition = layout.recognition
        return model

    def memory_limits(self) -> MemoryLimits:
        device = self.device
        return self.limits or limits_for(BudgetSettings(), str(device), free_memory(device))

    def layout(self, settings: ModelSettings) -> Layout:
        """Downloads and converts no weights, but for a single file that is on the hub."""
        found = self.locate(settings.source, settings.revision, settings.variant)
        file = SingleFile(found.path) if found.path.is_file() else None
        if file and not (settings.config or file.config_beside):
            tree = ModelTree.around(file.path.absolute()) if not found.repository else None
            pairing = self.pairing(tree or ModelTree.at(self.model_dir))
            encoders = self._encoder_files(settings)
            layout = layout_of_files(file, settings, encoders, pairing, self._tokenizers)
        elif settings.flavor:
            raise FailedPreconditionError(
                "its configs say which model it is: leave `flavor` unset, or leave out its configs"
            )
        else:
            configs = self.locate(settings.config or str(file.config_beside)) if file else found
            layout = self._with_configs(settings, configs, file)
        for name in TOKENIZERS:
            is_read = name in layout.parts or (name == "tokenizer" and "processor" in layout.parts)
            if getattr(settings, name) and not is_read:
                raise FailedPreconditionError(f"it has no {name}: leave that setting out")
        if not settings.prediction_type:
            return layout
        changes = {**layout.scheduler_settings, "prediction_type": settings.prediction_type}
        return replace(layout, scheduler_settings=changes)

    def sources(self, layout: Layout) -> dict[str, tuple[Any, Source]]:
        """Converts what needs it. Tokenizers are found first, as that is quick and may fail."""
        found = {part: each() for part, (_, each) in layout.parts.items() if callable(each)}
        return {
            part: (kind, found.get(part) or self.source_of(origin))
            for part, (kind, origin) in layout.parts.items()
        }

    def source_of(self, origin: Origin) -> Source:
        if isinstance(origin, Conversion):
            return origin.source(self.weight_store)
        return origin if isinstance(origin, Source) else origin()

    def pairing(self, tree: ModelTree | None) -> Pairing:
        tree = tree and ModelTree(tree.root.absolute())
        return self._pairings.setdefault(tree, Pairing(tree))

    @property
    def _tokenizers(self) -> TokenizerSources:
        return TokenizerSources(self.locate, self.tokenizer_dir)

    def _with_configs(
        self, settings: ModelSettings, found: Source, file: SingleFile | None
    ) -> Layout:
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
        kinds |= _indexed_parts(index, family, found.place)
        if family.usual_scheduler and not _named(index, "scheduler"):
            texts = {"scheduler_config.json": json.dumps(family.usual_scheduler)}
            usual = Source(found.path / "no scheduler", False, texts=texts)
            found = replace(found, elsewhere={**found.elsewhere, "scheduler": usual})
            index["scheduler"] = [family.usual_scheduler["_class_name"]]
        for part in ("scheduler", PRIOR + "scheduler") if family.prior else ("scheduler",):
            kinds[part] = _scheduler_kind(found, index, part)
        absent = {
            part for group in family.optional if not _named(index, group[0]) for part in group
        }
        if settings.safety_checker is False or (file and not _has_weights(found, SAFETY_PARTS[0])):
            absent.update(SAFETY_PARTS)
        if settings.vae:
            absent.add("vae")
        parts: dict[str, tuple[Any, Origin]] = {
            part: (kind, found.part(part)) for part, kind in kinds.items() if part not in absent
        }
        for part in (name for name in parts if name in (*TOKENIZERS, "processor")):
            if given := getattr(settings, "tokenizer" if part == "processor" else part):
                parts[part] = kinds[part], self._tokenizers.given(given, part)
        apart = self._encoder_files(settings)
        conversions = {}
        for part, path in apart.items():
            if part not in parts:
                raise FailedPreconditionError(f"it has no {part}: leave that setting out")
            if part in VIDEO_FILES:
                raise FailedPreconditionError(
                    f"`{part}` is only for a single file with no configs: leave it unset"
                )
            conversions[part] = encoder_file(path, family, kinds[part], config_in(found.part(part)))
        if file:
            is_edm = schedulers.takes(kinds["scheduler"], "sigma_data")
            replaced = absent | apart.keys()
            markers = EDM_MARKERS if is_edm else ()
            conversions |= own_modules(file, family, kinds, found, replaced, markers)
            _check_none_is_missing(file, found, parts.keys() - conversions.keys())
        parts |= {part: (each.kind, each) for part, each in conversions.items()}
        changes = file.scheduler_settings() if file else {}
        options = {key: index[key] for key in family.checkpoint_options if key in index}
        graphs = {
            part: (parts.pop(part)[0], found.path)
            for part, kind in kinds.items()
            if family.runtime and part in parts and issubclass(kind, torch.nn.Module)
        }
        replaced_vae = partial(_config_if_any, found.part("vae") if _named(index, "vae") else None)
        return Layout(
            family=family,
            parts=parts,
            options=options,
            scheduler_settings=changes,
            graphs=graphs,
            replaced_vae=replaced_vae,
        )

    def _encoder_files(self, settings: ModelSettings) -> dict[str, Path]:
        names = *TEXT_ENCODERS, *VIDEO_FILES
        given = {name: source for name in names if (source := getattr(settings, name))}
        files = {name: self.locate(source).path for name, source in given.items()}
        for name, file in files.items():
            if not file.is_file():
                raise FailedPreconditionError(f"its {name} must be one .safetensors or .gguf file")
        return files

    def part(self, source: Source, kind: Any, precision: Callable[[Any], Precision]) -> Part:
        return load_part(
            source, kind, self.weight_store, self.device, self.offload_folder, precision
        )

    def _narrowed(self, name: str, part: Part, storage: Storage) -> Part:
        if not part.weights:
            raise FailedPreconditionError(f"its {name} is ONNX or quantised: leave out its storage")
        digest = key_digest({"base": part.hash, "storage": storage})
        return Part(part.value, digest, narrowed(part.weights, storage, self.offload_folder))

    @property
    def offload_folder(self) -> Path:
        return self.offload_dir or self.weight_store.folder

    def _with_parts_elsewhere(self, found: Source, index: Mapping[str, Any]) -> Source:
        """A modular index may say that a part is in another repository."""
        elsewhere = dict(found.elsewhere)
        for part, (name, inner, revision) in index.get(ELSEWHERE, {}).items():
            is_own = found.repository and found.repository.name == name
            if not (is_own or (found.path / part).is_dir()) and HUB_ID.fullmatch(name):
                elsewhere[part] = self.locate(name, revision, found.variant).part(inner)
        return replace(found, elsewhere=elsewhere)

    def _with_prior(
        self, found: Source, index: Mapping[str, Any], settings: ModelSettings
    ) -> tuple[Source, dict[str, Any]]:
        source = settings.prior or _prior_on_the_card(found.path / MODEL_CARD)
        if not source:
            raise FailedPreconditionError(
                f"{found.path} is a decoder, and its {MODEL_CARD} names no prior: "
                "set the model's `prior` to a folder or a hub id"
            )
        prior = self.locate(source, variant=settings.variant)
        entries = {name: entry for name, entry in prior.index().items() if name.isidentifier()}
        elsewhere = {PRIOR + name: prior.part(name) for name in entries}
        both = {**index, **{PRIOR + name: entry for name, entry in entries.items()}}
        return replace(found, elsewhere=elsewhere), both


def _named_parts(index: Mapping[str, Any], family: Family, place: object) -> dict[str, Any]:
    undeclared = {name: each for name, each in index.items() if name not in family.other_parts}
    kinds = classes_in(undeclared, family.pipeline, place)
    for part in set(required(family.pipeline)) - {*kinds, *family.parts, "scheduler"}:
        raise FailedPreconditionError(f"{place} names no {part}: download or copy the model again")
    return kinds


def _indexed_parts(index: Mapping[str, Any], family: Family, place: object) -> dict[str, Any]:
    named = {part: index.get(part) for part in family.indexed_parts}
    kinds = classes_in(named, family.pipeline, place)
    for part in named.keys() - kinds.keys():
        raise FailedPreconditionError(f"{place} names no {part}: download or copy the model again")
    return kinds


def _scaling_for(vae: Part, family: Family, stated: Mapping[str, Any] | None) -> dict[str, Any]:
    """That of the VAE that it replaces, whose config is `stated`, unless it has the same."""
    if stated is None:
        if vae.has_guessed_config:
            raise FailedPreconditionError(
                "neither it nor its `vae` has a config.json for the VAE, which gives the scale of "
                "its latents: add the model's own as vae/config.json"
            )
        return {}
    if is_tiny(stated):
        return {}
    usual = inspect.signature(family.decoder.kind).parameters
    scaling = {key: stated.get(key, usual[key].default) for key in LATENT_SCALING if key in usual}
    return (
        {} if all(vae.value.config.get(key) == each for key, each in scaling.items()) else scaling
    )


def _config_if_any(part: Source | None) -> dict[str, Any] | None:
    is_there = part and (part.fetched(with_weights=False) / "config.json").exists()
    return config_in(part) if part and is_there else None


def _check_none_is_missing(file: SingleFile, configs: Source, parts: Collection[str]) -> None:
    """What a single file lacks, such as FLUX's text encoders, comes from beside its configs."""
    for part in (name for name in (*TEXT_ENCODERS, "vae") if name in parts):
        if not configs.part(part).repository and not _has_weights(configs, part):
            raise FailedPreconditionError(
                f"neither {file.path} nor the folder of its configs has weights for its {part}: "
                f"set the model's `{part}` to that file"
            )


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
