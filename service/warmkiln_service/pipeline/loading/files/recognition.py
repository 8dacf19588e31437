"""Which of the published architectures a section of a file has."""

from collections.abc import Iterable, Sequence

from warmkiln.errors import FailedPreconditionError, quoted
from warmkiln_service.models.formats.gguf_files import ARCHITECTURE
from warmkiln_service.models.formats.sections import Section
from warmkiln_service.pipeline.architectures.base import Architecture, Recognised
from warmkiln_service.pipeline.architectures.text_encoders import TEXT_ENCODERS
from warmkiln_service.pipeline.architectures.unserved import UNSERVED
from warmkiln_service.pipeline.architectures.vaes import VAES
from warmkiln_service.pipeline.families import CONTROLNETS, PUBLISHED_MODELS

DENOISERS = tuple(dict.fromkeys(each.architecture for each in PUBLISHED_MODELS))
_WHERE_IT_BELONGS = (
    (CONTROLNETS, "give it as --controlnet NAME=FILE, or put it in controlnet/"),
    (DENOISERS, "give it as a model, or put it in diffusion_models/"),
    (TEXT_ENCODERS, "set it as a model's `text_encoder`, or put it in text_encoders/"),
    (VAES, "set it as a model's `vae`, or put it in vae/"),
)


def among(architectures: Iterable[Architecture], section: Section) -> Recognised | None:
    return next(
        (Recognised(each, section) for each in architectures if each.matches(section)), None
    )


def recognise(architectures: Sequence[Architecture], section: Section, role: str) -> Recognised:
    """Or else the error says what the file is. `role` is what it was taken for, such as "VAE"."""
    for other in UNSERVED:
        if other.matches(section):
            raise FailedPreconditionError(
                f"{section.path} is {other.name}, which warmkiln does not serve from its file "
                f"alone: {other.fix}"
            )
    # A transformer's ControlNet has the tensors that mark that transformer.
    is_a_controlnet = architectures != CONTROLNETS and among(CONTROLNETS, section)
    if not is_a_controlnet and (found := among(architectures, section)):
        return found
    refuse_another_kind(architectures, section, role)
    stated = section.metadata.get(ARCHITECTURE)
    kind = f"a GGUF of a {quoted(stated)}, which is " if stated else ""
    raise FailedPreconditionError(
        f"{section.path} is {kind}no {role} that warmkiln knows by its tensors: "
        "if diffusers has the model, give its folder or hub id, as the source or as `config`"
    )


def refuse_another_kind(wanted: Sequence[Architecture], section: Section, role: str) -> None:
    """Such as a text encoder that is given as a model."""
    for others, fix in _WHERE_IT_BELONGS:
        if others != wanted and (found := among(others, section)):
            raise FailedPreconditionError(
                f"{section.path} is no {role}, but a {found.architecture.name}: {fix}"
            )
