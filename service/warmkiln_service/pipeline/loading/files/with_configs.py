"""The modules of single files, for a model whose configs the operator has given."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from diffusers.loaders.single_file_model import SINGLE_FILE_LOADABLE_CLASSES

from warmkiln.errors import FailedPreconditionError, quoted
from warmkiln_service.models.architecture import without_weights
from warmkiln_service.models.formats import folder, single_file
from warmkiln_service.models.formats.conversion import Conversion
from warmkiln_service.models.formats.gguf_files import ARCHITECTURE
from warmkiln_service.models.formats.sections import Section
from warmkiln_service.models.formats.single_file import SingleFile, origins
from warmkiln_service.models.sources.source import Source
from warmkiln_service.pipeline.architectures import text_encoders
from warmkiln_service.pipeline.architectures.base import (
    Architecture,
    Config,
    Recognised,
    by_diffusers,
)
from warmkiln_service.pipeline.architectures.vaes import VAES
from warmkiln_service.pipeline.families import CONTROLNETS
from warmkiln_service.pipeline.families.base import Family
from warmkiln_service.pipeline.loading.files.recognition import (
    DENOISERS,
    among,
    refuse_another_kind,
)


def config_in(part: Source) -> dict[str, Any]:
    return folder.read_json(part.fetched(with_weights=False) / "config.json")


def own_modules(
    file: SingleFile,
    family: Family,
    kinds: Mapping[str, Any],
    configs: Source,
    replaced: Collection[str],
    markers: Collection[str],
) -> dict[str, Conversion]:
    """By part, for those of `kinds` that the file holds and that are not `replaced`."""
    denoiser = file.section(single_file.DENOISER)
    refuse_another_kind(DENOISERS, denoiser, "diffusion model")
    sections = {family.denoiser.part: denoiser, **_encoder_sections(file, kinds)}
    if "vae" in kinds and file.sections(single_file.VAE):
        sections["vae"] = file.section(single_file.VAE)
    unwanted = [each for part, each in sections.items() if part in replaced]
    accounted_for = origins([*unwanted, *file.sections(single_file.CONTROLNET)])
    conversions = {}
    read = set(markers)
    for part, section in sections.items():
        if part in replaced:
            continue
        config = config_in(configs.part(part))
        if part.startswith("text_encoder"):
            conversions[part] = encoder_conversion(section, family, kinds[part], config)
        else:
            architecture = architecture_of(kinds[part], config)
            for marker, settings in (architecture.markers or {}).items():
                if file.find(marker):
                    config |= settings
                    read.add(marker)
            conversions[part] = Recognised(architecture, section).conversion(config, is_given=True)
        accounted_for |= conversions[part].accounted_for
    file.refuse_unused(accounted_for, read)
    return conversions


def encoder_file(path: Path, family: Family, kind: Any, config: Config) -> Conversion:
    file = SingleFile(path)
    conversion = encoder_conversion(file.section(single_file.TEXT_ENCODER), family, kind, config)
    file.check_all_is_in(conversion)
    return conversion


def encoder_conversion(section: Section, family: Family, kind: Any, config: Config) -> Conversion:
    found = among(text_encoders.TEXT_ENCODERS, section)
    if found and family.chat:
        # The row's class has only the parts that are run, which may be all that the file has.
        own_type = found.architecture.kind.config_class.model_type
        for each in (config, text_encoders.language_config(config)):
            if each.get("model_type") == own_type:
                layers = {"num_hidden_layers": found.renamed.count("layers")}
                is_cut = found.architecture is text_encoders.MISTRAL
                return found.conversion({**each, **layers} if is_cut else each, is_given=True)
    if not (found and _are_related(found.architecture.kind, kind)):
        if stated := section.metadata.get(ARCHITECTURE):
            raise FailedPreconditionError(
                f"{section.path} is a GGUF of a {quoted(stated)}, and does not load as a "
                f"{kind.__name__}: use a file of the model's own encoder"
            )
        found = Recognised(_plain(kind), section)
    return found.conversion(config, kind, is_given=True)


def architecture_of(kind: Any, config: Config) -> Architecture:
    """For a class that has no row, diffusers' converter is all that is known."""
    rows = (each for each in (*DENOISERS, *VAES, *CONTROLNETS) if each.kind is kind)
    return next(rows, None) or replace(
        _plain(kind), rename=partial(_by_any_converter, kind, config)
    )


def _plain(kind: Any) -> Architecture:
    return Architecture(kind.__name__, kind, lambda _: True, lambda _: {}, inert=r"lm_head\.")


def _by_any_converter(kind: Any, config: Config, section: Section) -> Section:
    has_its_names = (
        without_weights(kind, dict(config)).state_dict().keys() <= section.tensors.keys()
    )
    if has_its_names or kind.__name__ not in SINGLE_FILE_LOADABLE_CLASSES:
        return section
    return by_diffusers(kind, section, config)


def _are_related(one: Any, other: Any) -> bool:
    return bool(one.config_class.model_type == other.config_class.model_type)


def _encoder_sections(file: SingleFile, kinds: Mapping[str, Any]) -> dict[str, Section]:
    """Each part takes the first that is left of its kind: a file has CLIP-L before CLIP-G."""
    left = file.sections(single_file.TEXT_ENCODER)
    sections = {}
    for part in sorted(name for name in kinds if name.startswith("text_encoder")):
        lineage = _lineage(kinds[part])
        for section in left:
            found = among(text_encoders.TEXT_ENCODERS, section)
            if (_lineage(found.architecture.kind) if found else "") == lineage:
                sections[part] = section
                left = [each for each in left if each is not section]
                break
    return sections


def _lineage(kind: Any) -> str:
    """Empty for any language model."""
    return next((each for each in ("CLIP", "T5") if kind.__name__.startswith(each)), "")
