"""Loads what a request can add to a model: VAEs, ControlNets, IP-Adapters and upscalers."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from diffusers import AutoencoderKL, AutoencoderTiny, ControlNetModel, ControlNetUnionModel
from transformers import CLIPVisionModelWithProjection

from warmkiln.errors import FailedPreconditionError, NotFoundError, quoted
from warmkiln_service.config.memory import OffloadSettings
from warmkiln_service.memory.placed_modules import PlacedModules
from warmkiln_service.models.add_ons import ip_adapter
from warmkiln_service.models.add_ons.ip_adapter import IpAdapter
from warmkiln_service.models.architecture import without_weights
from warmkiln_service.models.formats import folder, single_file, tensor_files
from warmkiln_service.models.formats.conversion import Conversion
from warmkiln_service.models.formats.gguf_files import is_gguf
from warmkiln_service.models.formats.single_file import SingleFile
from warmkiln_service.models.parts import Part, digest_config
from warmkiln_service.models.sources.source import Source
from warmkiln_service.pipeline.architectures.vaes import VAES
from warmkiln_service.pipeline.families import CONTROLNETS
from warmkiln_service.pipeline.images.image_prompts import LoadedAdapter
from warmkiln_service.pipeline.loading.files.recognition import recognise
from warmkiln_service.pipeline.loading.files.with_configs import config_in
from warmkiln_service.pipeline.loading.layout import Origin
from warmkiln_service.pipeline.loading.loader import Loader
from warmkiln_service.pipeline.loading.upscalers import load_upscaler
from warmkiln_service.pipeline.precisions import PrecisionRule
from warmkiln_service.pipeline.upscaler import Upscaler

Found = tuple[Any, Origin]  # a part's class, and where it is
_VAE_KINDS = (*(each.kind for each in VAES), AutoencoderTiny)
_CONTROLNET_KINDS = tuple(each.kind for each in CONTROLNETS)
_TINY_DECODER = "decoder.layers.0.weight"


@dataclass(frozen=True)
class AddOnLoader:
    loader: Loader
    image_encoders: Sequence[str] = ()  # sources to try, before those beside an adapter
    # For upscalers, which belong to no model.
    offloading: OffloadSettings = field(default_factory=OffloadSettings)
    precisions: PrecisionRule = field(default_factory=PrecisionRule)
    _encoders: dict[Path, Part] = field(default_factory=dict)  # adapters share them

    def part(self, source: str, kind: Any) -> Part:
        """A VAE or a ControlNet."""
        given = self.loader.locate(source)
        kind, found = self.find(source, kind)
        is_bare = given.path.is_file() and not given.path.with_suffix("").is_dir()
        is_guessed = is_bare and kind is AutoencoderKL  # the others have one scale, or none
        return replace(self._load(kind, found), has_guessed_config=is_guessed)

    def find(self, source: str, kind: Any) -> Found:
        found = self.loader.locate(source)
        may_be_tiny = kind is AutoencoderKL and found.path.is_file() and not is_gguf(found.path)
        return (self._tiny_vae(found) if may_be_tiny else None) or _recognised(found, kind)

    def upscaler(self, name: str, source: str) -> Upscaler:
        loader = self.loader
        file = self.upscaler_file(source)
        copy, digest = loader.weight_store.pin(file.path, copy=file.mutable)
        part = load_upscaler(copy, digest, file.path, loader.device, loader.offload_folder)
        placed_modules = PlacedModules(name, {}, self.offloading, loader.memory_limits())
        return Upscaler(name, part, loader.device, placed_modules, self.precisions)

    def upscaler_file(self, source: str) -> Source:
        found = self.loader.locate(source)
        if not found.path.is_file():
            raise FailedPreconditionError(
                f"{found.place} is a folder: give the upscaler's own file"
            )
        return found

    def ip_adapter(self, source: str) -> LoadedAdapter:
        adapter, (kind, encoder) = self.find_ip_adapter(source)
        if encoder.path not in self._encoders:
            self._encoders[encoder.path] = self._load(kind, encoder)
        return LoadedAdapter(self._load(*adapter), self._encoders[encoder.path])

    def find_ip_adapter(self, source: str) -> tuple[Found, tuple[Any, Source]]:
        """It, and the first image encoder of the width that it reads."""
        file = self.loader.locate(source)
        if not file.path.is_file():
            raise FailedPreconditionError(f"{file.place} is a folder: give the adapter's own file")
        config = ip_adapter.config_of(_sizes_in(file), file.path)
        width = config["image_width"]
        key = "hidden_size" if "resampler" in config else "projection_dim"
        for encoder in self._encoders_for(file):
            if config_in(encoder).get(key) == width:
                adapter = self._with_config(file, config)
                return (IpAdapter, adapter), (CLIPVisionModelWithProjection, encoder)
        raise FailedPreconditionError(
            f"{file.path} needs a CLIP image encoder whose {key} is {width}: "
            "add its folder or hub id to image_encoders"
        )

    def _encoders_for(self, file: Source) -> Iterator[Source]:
        """In its makers' repository, some adapters of `sdxl_models` use the encoder of `models`."""
        yield from map(self.loader.locate, self.image_encoders)
        home = file.path.parent
        for place in (home / "image_encoder", home.parent / "models" / "image_encoder"):
            if not file.repository or place.is_relative_to(file.repository.snapshot):
                with suppress(NotFoundError):
                    if (
                        (beside := replace(file, path=place)).fetched(False) / "config.json"
                    ).exists():
                        yield beside

    def _tiny_vae(self, found: Source) -> Found | None:
        sizes = _sizes_in(found)
        if _TINY_DECODER in sizes:
            beside = found.path.with_suffix("") / "config.json"
            usual = {"latent_channels": sizes[_TINY_DECODER][1]}
            config = folder.read_json(beside) if beside.exists() else usual
            return AutoencoderTiny, self._with_config(found, config)
        if "3.conv.0.weight" in sizes:
            raise FailedPreconditionError(
                f"{found.path} is one half of a tiny VAE: use the whole of it in diffusers' "
                "layout, such as madebyollin/taesd"
            )
        return None

    def _with_config(self, file: Source, config: Mapping[str, Any]) -> Source:
        store = self.loader.weight_store
        place = store.conversions(store.pin(file.path, copy=file.mutable)[1]) / digest_config(
            config
        )
        place.mkdir(parents=True, exist_ok=True)
        (place / "config.json").write_text(json.dumps(config))
        return Source(place, False, weights=file)

    def _load(self, kind: Any, origin: Origin) -> Part:
        return self.loader.part(self.loader.source_of(origin), kind, lambda config: "fp32")


def controlnet_outline(path: Path) -> Part:
    """With no weights, from its header or its config: enough to tell which models it fits."""
    kind, origin = _recognised(Source(path, mutable=True), ControlNetModel)
    if isinstance(origin, Conversion):
        return Part(origin.meta_module, "")
    return Part(without_weights(kind, config_in(origin)), "")


def _recognised(found: Source, kind: Any) -> tuple[Any, Source | Conversion]:
    return _in_a_file(found, kind) if found.path.is_file() else _in_a_folder(found, kind)


def _in_a_folder(found: Source, kind: Any) -> tuple[Any, Source]:
    found = _innermost(found, kind)
    config = config_in(found)
    named = config.get("_class_name")
    if "num_control_type" in config:  # its makers' config calls it a plain one
        named = ControlNetUnionModel.__name__
    known = _VAE_KINDS if kind is AutoencoderKL else _CONTROLNET_KINDS
    kinds = {each.__name__: each for each in known}
    if named is not None and named not in kinds:
        raise FailedPreconditionError(
            f"{found.path} is a {quoted(str(named))}: give one that is a {' or '.join(kinds)}"
        )
    return kinds.get(named, kind), found


def _in_a_file(found: Source, kind: Any) -> tuple[Any, Conversion]:
    file = SingleFile(found.path)
    is_vae = kind is AutoencoderKL
    if is_vae:
        known = recognise(VAES, file.section(single_file.VAE), "VAE")
    else:
        known = recognise(CONTROLNETS, file.section(single_file.CONTROLNET), "ControlNet")
    if configs := file.config_beside:
        config = config_in(_innermost(Source(configs, mutable=True), kind))
    else:
        config = dict(known.config)
    if not is_vae and file.yaml_says("global_average_pooling", "true"):
        config["global_pool_conditions"] = True
    conversion = known.conversion(config, is_given=bool(configs))
    file.check_all_is_in(conversion)
    return conversion.kind, conversion


def _sizes_in(file: Source) -> dict[str, Sequence[int]]:
    return {name: each.shape for name, each in tensor_files.mapped(file.path)[0].items()}


def _innermost(found: Source, kind: Any) -> Source:
    """A whole model's folder stands for its VAE."""
    is_whole = (found.path / folder.INDEX_FILE).exists()
    return found.part("vae" if kind is AutoencoderKL else "controlnet") if is_whole else found
