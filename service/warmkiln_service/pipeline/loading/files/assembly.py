"""The layout of a model that is given as files alone, from its family's table."""

import inspect
import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from warmkiln.errors import FailedPreconditionError
from warmkiln_service.config.models import ModelSettings
from warmkiln_service.models.formats import single_file
from warmkiln_service.models.formats.processors import in_place_of
from warmkiln_service.models.formats.single_file import SingleFile, origins
from warmkiln_service.models.sources.source import Source
from warmkiln_service.pipeline import schedulers
from warmkiln_service.pipeline.architectures.base import Config, Recognised
from warmkiln_service.pipeline.architectures.text_encoders import TEXT_ENCODERS
from warmkiln_service.pipeline.architectures.vaes import VAES
from warmkiln_service.pipeline.families import PUBLISHED_MODELS
from warmkiln_service.pipeline.families.base import SECOND_EXPERT
from warmkiln_service.pipeline.families.published import Flavor, NeededEncoder, PublishedModel
from warmkiln_service.pipeline.loading.files import pairing
from warmkiln_service.pipeline.loading.files.experts import expert_files
from warmkiln_service.pipeline.loading.files.file_names import descriptions, saying
from warmkiln_service.pipeline.loading.files.flavors import flavor_of
from warmkiln_service.pipeline.loading.files.pairing import MissingPartError, Pairing, PartFile
from warmkiln_service.pipeline.loading.files.recognition import DENOISERS, among, recognise
from warmkiln_service.pipeline.loading.files.tokenizer_sources import (
    TokenizerSources,
    with_pictures,
)
from warmkiln_service.pipeline.loading.layout import Layout, Origin
from warmkiln_service.pipeline.recognition import Recognition

EDM_MARKERS = "edm_mean", "edm_std"


def layout_of_files(
    file: SingleFile,
    settings: ModelSettings,
    encoder_files: Mapping[str, Path],
    tree: Pairing,
    tokenizers: TokenizerSources,
) -> Layout:
    """It reads only headers, and asks nothing of the network."""
    denoiser = recognise(DENOISERS, file.section(single_file.DENOISER), "diffusion model")
    model = next(
        each
        for each in PUBLISHED_MODELS
        if each.architecture is denoiser.architecture and each.applies(denoiser.config)
    )
    flavor, flavor_from = flavor_of(model, file, settings)
    assembly = _Assembly(file, settings, model, flavor, denoiser, tree, tokenizers)
    assembly.add_denoiser()
    others = dict(encoder_files)
    if flavor.family.denoisers[1:]:
        assembly.add_other_expert(others.pop(SECOND_EXPERT, None))
    if width := denoiser.config.get("image_dim"):
        assembly.add_image_encoder(others.pop("image_encoder", None), width)
    assembly.add_the_rest(others)
    has_lora = saying(model.distilled_words, descriptions(file.path, file.metadata))
    is_distilled = flavor.distilled or bool(has_lora and not settings.flavor)
    vae = {**model.latents.scaling, **flavor.vae}
    return Layout(
        flavor.family,
        assembly.parts,
        flavor.options,
        file.scheduler_settings(),
        replaced_vae=lambda: vae,
        recognition=Recognition(model.name, flavor.name, flavor_from, assembly.files, is_distilled),
    )


@dataclass
class _Assembly:
    file: SingleFile
    settings: ModelSettings
    model: PublishedModel
    flavor: Flavor
    denoiser: Recognised
    tree: Pairing
    tokenizers: TokenizerSources
    parts: dict[str, tuple[Any, Origin]] = field(default_factory=dict)
    files: dict[str, str] = field(default_factory=dict)
    _accounted_for: set[str] = field(default_factory=set)  # of the model's own file

    def add_denoiser(self) -> None:
        family = self.flavor.family
        scheduler = self.flavor.scheduler
        conversion = self.denoiser.conversion({**self.denoiser.config, **self.flavor.denoiser})
        self.parts[family.denoiser.part] = conversion.kind, conversion
        self._accounted_for |= conversion.accounted_for
        config = Source(
            self.file.path, False, texts={"scheduler_config.json": json.dumps(scheduler)}
        )
        self.parts["scheduler"] = schedulers.scheduler_class(scheduler["_class_name"]), config

    def add_other_expert(self, given: Path | None) -> None:
        first = self.flavor.family.denoiser.part
        high, low = expert_files(self.file.path, given)
        is_high = high == self.file.path
        file = SingleFile(low if is_high else high)
        other = recognise(DENOISERS, file.section(single_file.DENOISER), "diffusion model")
        self.parts[SECOND_EXPERT] = self.parts[first]
        self._add(SECOND_EXPERT if is_high else first, PartFile(file, other), other.config)

    def add_image_encoder(self, given: Path | None, width: int) -> None:
        encoder = pairing.image_encoder_in(given) if given else self.tree.image_encoder(width)
        config = encoder.recognised.config
        if config["hidden_size"] != width:
            raise FailedPreconditionError(
                f"its image_encoder must be {width} wide, and that in {encoder.path} is "
                f"{config['hidden_size']}: use {pairing.USUAL_IMAGE_ENCODER}"
            )
        self._add("image_encoder", encoder, config)
        # Its makers squeeze the whole frame into the square, and crop nothing.
        size = dict.fromkeys(("height", "width"), config["image_size"])
        texts = {"preprocessor_config.json": json.dumps({"size": size, "do_center_crop": False})}
        kind = self.flavor.family.parts["image_processor"]
        self.parts["image_processor"] = kind, Source(encoder.path, False, texts=texts)

    def add_the_rest(self, encoder_files: Mapping[str, Path]) -> None:
        """Every part that is missing is named at once."""
        for part in encoder_files.keys() - self.model.encoders.keys():
            raise FailedPreconditionError(f"it has no {part}: leave that setting out")
        steps: list[Callable[[], None]] = [
            partial(self._add_encoder, part, needed, encoder_files.get(part))
            for part, needed in self.model.encoders.items()
        ]
        missing = []
        for step in (*steps, self._add_vae):
            try:
                step()
            except MissingPartError as error:
                missing.append(str(error))
        # Merges keep a ControlNet that no tool runs.
        self._accounted_for |= origins(self.file.sections(single_file.CONTROLNET))
        markers = EDM_MARKERS if self.flavor.marker in EDM_MARKERS else (self.flavor.marker,)
        self.file.refuse_unused(self._accounted_for, markers)
        if missing:
            raise FailedPreconditionError(". And ".join(missing))

    def _add_vae(self) -> None:
        space = self.model.latents
        own = self.file.sections(single_file.VAE)
        if self.settings.vae:
            self._accounted_for |= origins(own)
            return
        vae = PartFile(self.file, recognise(VAES, own[0], "VAE")) if own else self.tree.vae(space)
        if not pairing.has_shape_of(space, vae.recognised):
            raise FailedPreconditionError(
                f"the VAE in {self.file.path} is not that of {space.name}: set the model's `vae`"
            )
        self._add("vae", vae, {**vae.recognised.config, **space.scaling, **self.flavor.vae})

    def _add_encoder(self, part: str, needed: NeededEncoder, given: Path | None) -> None:
        family = self.flavor.family
        config = self.denoiser.config
        taken = inspect.signature(family.pipeline).parameters
        if "processor" in taken:  # it looks at the pictures that it edits
            needed = replace(needed, architectures=needed.architectures[:1])
        if given:
            self._accounted_for |= origins(each.section for each in self._own_encoders(needed))
            encoder = pairing.text_encoder_in(given)
        elif own := self._own_encoders(needed):
            encoder = PartFile(self.file, own[0])
        else:
            try:
                encoder = self.tree.text_encoder(part, needed, config)
            except MissingPartError:
                if not needed.is_optional:
                    raise
                return
        if misfit := pairing.encoder_misfit(needed, config, encoder.recognised):
            raise FailedPreconditionError(
                f"its {part} must be {pairing.describe(needed, config)}, and that in "
                f"{encoder.path} {misfit}: use {needed.usual_file}"
            )
        self._add(part, encoder, encoder.recognised.config)
        name = part.replace("text_encoder", "tokenizer")
        published = needed.tokenizer
        setting = getattr(self.settings, name)
        find = partial(self.tokenizers.find, published, name, setting, encoder.file)
        if name in taken:
            self.parts[name] = published.kind, find
        if "processor" in taken:
            kind = in_place_of(published.processor)
            self.parts["processor"] = kind, lambda: with_pictures(find(), published)

    def _own_encoders(self, needed: NeededEncoder) -> list[Recognised]:
        found = (
            among(TEXT_ENCODERS, each) for each in self.file.sections(single_file.TEXT_ENCODER)
        )
        return [each for each in found if each and each.architecture in needed.architectures]

    def _add(self, part: str, candidate: PartFile, config: Config) -> None:
        conversion = candidate.recognised.conversion(config, self.flavor.family.parts.get(part))
        if candidate.file is self.file:
            self._accounted_for |= conversion.accounted_for
        else:
            candidate.file.check_all_is_in(conversion)
            self.files[part] = self.tree.name_of(candidate.path)
        self.parts[part] = conversion.kind, conversion
