"""What each file of `model_dir` is, and what it would be served with, from headers alone."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from warmkiln.errors import WarmkilnError
from warmkiln_hosting.error_text import without_folders
from warmkiln_service.config.model_tree import ModelTree
from warmkiln_service.config.models import ModelSettings, in_full
from warmkiln_service.config.settings import Settings
from warmkiln_service.pipeline.architectures.text_encoders import width_of
from warmkiln_service.pipeline.loading.files.pairing import Pairing, PartFile, latent_space_of
from warmkiln_service.pipeline.loading.loader import Loader
from warmkiln_service.serving.catalog.checkpoints import Checkpoints


@dataclass(frozen=True)
class FileRow:
    file: str
    recognised: str = ""  # empty if it is passed over
    problem: str = ""
    model: str = ""  # the name that requests use, if it is a model
    family: str = ""
    flavor: str = ""
    paired: dict[str, str] = field(default_factory=dict)  # a model's other files, by part
    used_by: list[str] = field(default_factory=list)  # the models of an encoder or a VAE


def survey(settings: Settings, loader: Loader) -> list[FileRow]:
    if not settings.model_dir:
        return []
    checkpoints = Checkpoints(settings.model_dir)
    root = settings.model_dir.absolute()
    models = []
    for name in checkpoints.names():
        own = in_full(settings.models.get(name) or checkpoints.find(name)[1])
        path = Path(own.source).absolute()
        file = str(path.relative_to(root) if path.is_relative_to(root) else path)
        models.append(_model_row(file, name, own, loader))
    return [*models, *_other_rows(loader.pairing(ModelTree.at(root)), models)]


def _model_row(file: str, name: str, settings: ModelSettings, loader: Loader) -> FileRow:
    try:
        layout = loader.layout(settings)
    except (WarmkilnError, OSError) as error:
        return FileRow(file, problem=without_folders(str(error)), model=name)
    family = layout.family.name
    found = layout.recognition
    if not found:
        return FileRow(file, f"{family}, by its configs", "", name, family)
    return FileRow(
        file=file,
        recognised=str(found),
        problem="",
        model=name,
        family=family,
        flavor=found.flavor,
        paired=dict(found.files),
    )


def _other_rows(pairing: Pairing, models: list[FileRow]) -> Iterator[FileRow]:
    for candidates, describe in ((pairing.text_encoders, _encoder), (pairing.vaes, _vae)):
        for each in candidates.usable:
            file = pairing.name_of(each.path)
            users = [model.model for model in models if file in model.paired.values()]
            yield FileRow(file, describe(each), "" if users else "no model takes it", used_by=users)
        for path, problem in candidates.unusable:
            yield FileRow(pairing.name_of(path), problem=without_folders(problem))


def _encoder(encoder: PartFile) -> str:
    return f"{encoder.recognised.architecture.name}, {width_of(encoder.recognised.config)} wide"


def _vae(vae: PartFile) -> str:
    space = latent_space_of(vae)
    unnamed = f"a {vae.recognised.architecture.name}, and nothing says whose"
    return f"the VAE of {space.name}" if space else unnamed
