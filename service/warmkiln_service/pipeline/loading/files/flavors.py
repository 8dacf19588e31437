"""Which published model a file is, where several have its tensors. It is never guessed."""

from collections.abc import Sequence

from warmkiln.errors import FailedPreconditionError, quoted
from warmkiln_service.config.models import ModelSettings
from warmkiln_service.models.formats.single_file import SingleFile
from warmkiln_service.pipeline.families.published import Flavor, PublishedModel
from warmkiln_service.pipeline.loading.files.file_names import descriptions, saying


def flavor_of(
    model: PublishedModel, file: SingleFile, settings: ModelSettings
) -> tuple[Flavor, str]:
    """With how that is known: "setting", "tensors", "metadata", "name" or "usual"."""
    by_name = {each.name: each for each in model.flavors}
    marked = next((each for each in model.flavors if each.marker and file.find(each.marker)), None)
    if settings.flavor:
        known = [marked.name, *marked.refines] if marked else list(by_name)
        if settings.flavor not in known:
            raise FailedPreconditionError(
                f"{file.path} is {model.name}, and not of the flavor {quoted(settings.flavor)}: "
                f"set `flavor` to {_one_of(known)}"
            )
        return marked or by_name[settings.flavor], "setting"
    if marked or len(by_name) == 1:
        return marked or model.flavors[0], "tensors"
    described = descriptions(file.path, file.metadata)
    said = {each: origin for each in model.flavors if (origin := saying(each.words, described))}
    general = {name for each in said for name in each.refines}
    said = {each: origin for each, origin in said.items() if each.name not in general}
    if len(said) == 1:
        return next(iter(said.items()))
    if not said and model.usual_flavor:
        return by_name[model.usual_flavor], "usual"
    if implied := _implied(list(said) or model.flavors, file, settings):
        return implied
    cause = f"its name or metadata says {' and '.join(each.name for each in said)}"
    raise FailedPreconditionError(
        f"{file.path} is {model.name}, but {cause if said else 'nothing in it says which one'}, "
        f"and they draw differently: set the model's `flavor` to {_one_of(list(by_name))}"
    )


def _implied(
    flavors: Sequence[Flavor], file: SingleFile, settings: ModelSettings
) -> tuple[Flavor, str] | None:
    """By `distilled`, or by the kind of prediction, if just one flavor has it."""
    in_file = file.scheduler_settings().get("prediction_type")
    prediction = settings.prediction_type or in_file
    fitting = [
        each
        for each in flavors
        if settings.distilled in (None, each.distilled)
        and prediction in (None, each.scheduler.get("prediction_type", "epsilon"))
    ]
    is_set = settings.prediction_type or settings.distilled is not None
    return (fitting[0], "setting" if is_set else "metadata") if len(fitting) == 1 else None


def _one_of(names: Sequence[str]) -> str:
    *others, last = map(quoted, names)
    return f"{', '.join(others)} or {last}" if others else last
