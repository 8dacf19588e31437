"""Finds the text encoders and the VAE that fit a denoiser, among the files of a tree."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

from warmkiln.errors import FailedPreconditionError, WarmkilnError
from warmkiln_hosting.error_text import without_folders
from warmkiln_service.config import model_tree
from warmkiln_service.config.model_tree import ModelTree
from warmkiln_service.models.formats import single_file, tensor_files
from warmkiln_service.models.formats.single_file import SingleFile
from warmkiln_service.models.sources.named_files import walk
from warmkiln_service.pipeline.architectures.base import Config, Recognised
from warmkiln_service.pipeline.architectures.text_encoders import (
    TEXT_ENCODERS,
    language_config,
    width_of,
)
from warmkiln_service.pipeline.architectures.vaes import LATENT_SPACES, VAES, LatentSpace
from warmkiln_service.pipeline.architectures.wan import CLIP_VISION
from warmkiln_service.pipeline.families.published import NeededEncoder
from warmkiln_service.pipeline.loading.files.file_names import descriptions, plain, saying
from warmkiln_service.pipeline.loading.files.recognition import recognise

MAX_CANDIDATES = 1000  # of each kind
USUAL_IMAGE_ENCODER = "clip_vision_h"
_ENDINGS = (*tensor_files.ENDINGS, ".gguf")
_LISTED = 5


class MissingPartError(FailedPreconditionError):
    pass


@dataclass(frozen=True)
class PartFile:
    """A file that holds a text encoder or a VAE."""

    file: SingleFile
    recognised: Recognised

    @property
    def path(self) -> Path:
        return self.file.path


def text_encoder_in(path: Path) -> PartFile:
    file = SingleFile(path)
    section = file.section(single_file.TEXT_ENCODER)
    return PartFile(file, recognise(TEXT_ENCODERS, section, "text encoder"))


def vae_in(path: Path) -> PartFile:
    file = SingleFile(path)
    return PartFile(file, recognise(VAES, file.section(single_file.VAE), "VAE"))


def image_encoder_in(path: Path) -> PartFile:
    file = SingleFile(path)
    section = file.section(single_file.TEXT_ENCODER)
    return PartFile(file, recognise((CLIP_VISION,), section, "image encoder"))


def encoder_misfit(needed: NeededEncoder, denoiser: Config, encoder: Recognised) -> str:
    """Why it cannot read prompts for that denoiser, or nothing."""
    if encoder.architecture not in needed.architectures:
        return f"is a {encoder.architecture.name}"
    if needed.width and (width := width_of(encoder.config)) != needed.width(denoiser):
        return f"is {width} wide"
    layers = language_config(encoder.config).get("num_hidden_layers", 0)
    return f"has only {layers} layers" if layers < needed.layers else ""


def describe(needed: NeededEncoder, denoiser: Config) -> str:
    width = f" that is {needed.width(denoiser)} wide" if needed.width else ""
    return f"a {needed.architectures[0].name}{width}"


def has_shape_of(space: LatentSpace, vae: Recognised) -> bool:
    if vae.architecture is not space.architecture:
        return False
    return bool(vae.config.get("z_dim", vae.config.get("latent_channels")) == space.channels)


def latent_space_of(vae: PartFile) -> LatentSpace | None:
    """None if nothing in the file says which of those with its shapes it makes."""
    spaces = [each for each in LATENT_SPACES if has_shape_of(each, vae.recognised)]
    if len(spaces) > 1:
        described = descriptions(vae.path, vae.file.metadata)
        spaces = [each for each in spaces if saying(each.words, described)]
    return spaces[0] if len(spaces) == 1 else None


@dataclass(frozen=True)
class PartFiles:
    """Those of one kind, and why each other file of their folders cannot be used."""

    usable: Sequence[PartFile] = ()
    unusable: Sequence[tuple[Path, str]] = ()


class Pairing:
    """It reads each header once."""

    def __init__(self, tree: ModelTree | None) -> None:
        self._tree = tree

    @cached_property
    def text_encoders(self) -> PartFiles:
        return self._candidates(model_tree.TEXT_ENCODERS, text_encoder_in)

    @cached_property
    def vaes(self) -> PartFiles:
        return self._candidates(model_tree.VAES, vae_in)

    @cached_property
    def image_encoders(self) -> PartFiles:
        return self._candidates(model_tree.IMAGE_ENCODERS, image_encoder_in)

    def text_encoder(self, part: str, needed: NeededEncoder, denoiser: Config) -> PartFile:
        misfit = partial(encoder_misfit, needed, denoiser)
        found = self.text_encoders
        if fitting := [each for each in found.usable if not misfit(each.recognised)]:
            return self._only(fitting, part)
        wanted = f"{describe(needed, denoiser)}, such as {needed.usual_file}"
        raise self._missing(part, wanted, model_tree.TEXT_ENCODERS[0], found)

    def image_encoder(self, width: int) -> PartFile:
        found = self.image_encoders
        if fitting := [e for e in found.usable if e.recognised.config["hidden_size"] == width]:
            return self._only(fitting, "image_encoder")
        wanted = f"a {CLIP_VISION.name} that is {width} wide, such as {USUAL_IMAGE_ENCODER}"
        raise self._missing("image_encoder", wanted, model_tree.IMAGE_ENCODERS[0], found)

    def vae(self, space: LatentSpace) -> PartFile:
        shaped = [each for each in self.vaes.usable if has_shape_of(space, each.recognised)]
        if fitting := [each for each in shaped if latent_space_of(each) is space]:
            return self._only(fitting, "vae")
        if unnamed := [each for each in shaped if not latent_space_of(each)]:
            raise FailedPreconditionError(
                f"it needs the VAE of {space.name}. Other models' have the same shapes, and "
                f"nothing says whose is {self._names(unnamed)}: set the model's `vae` to the "
                f"right file, or name that {space.usual_file}"
            )
        wanted = f"that of {space.name}, such as {space.usual_file}"
        raise self._missing("vae", wanted, model_tree.VAES[0], self.vaes)

    def name_of(self, path: Path) -> str:
        """For callers, who are not told the server's folders."""
        is_inside = self._tree and path.is_relative_to(self._tree.root)
        return str(path.relative_to(self._tree.root)) if self._tree and is_inside else path.name

    def _only(self, fitting: Sequence[PartFile], part: str) -> PartFile:
        """Of files whose names differ only in their precision, the largest."""
        first, *others = sorted(fitting, key=lambda each: -each.path.stat().st_size)
        models = {plain(each.path.stem).replace(" ", "") for each in fitting}
        is_tied = others and others[0].path.stat().st_size == first.path.stat().st_size
        if len(models) > 1 or is_tied:
            raise FailedPreconditionError(
                f"several files fit as its {part} ({self._names(fitting)}), and they may draw "
                f"differently: set the model's `{part}` to one"
            )
        return first

    def _missing(self, part: str, wanted: str, folder: str, found: PartFiles) -> MissingPartError:
        place = f"{folder}/" if self._tree else f"{folder}/ of model_dir"
        problems = [without_folders(problem) for _, problem in found.unusable[:_LISTED]]
        passed_over = f". Passed over there: {'; '.join(problems)}" if problems else ""
        return MissingPartError(
            f"it has no {part}, which is {wanted}: put that in {place}, "
            f"or set the model's `{part}`{passed_over}"
        )

    def _names(self, candidates: Sequence[PartFile]) -> str:
        names = ", ".join(self.name_of(each.path) for each in candidates[:_LISTED])
        return names + (", and more" if len(candidates) > _LISTED else "")

    def _candidates(self, folders: tuple[str, ...], read: Callable[[Path], PartFile]) -> PartFiles:
        paths = list(itertools.islice(self._files(folders), MAX_CANDIDATES + 1))
        if len(paths) > MAX_CANDIDATES:
            raise FailedPreconditionError(
                f"{folders[0]}/ has over {MAX_CANDIDATES} files: remove some of them"
            )
        usable = list[PartFile]()
        unusable = list[tuple[Path, str]]()
        for path in paths:
            try:
                candidate = read(path)
                if candidate.recognised.config:
                    usable.append(candidate)
            except (WarmkilnError, OSError) as error:
                unusable.append((path, str(error)))
        return PartFiles(usable, unusable)

    def _files(self, names: tuple[str, ...]) -> Iterator[Path]:
        """A file that has several names counts once."""
        seen = set[Path]()
        for folder in self._tree.folders(names) if self._tree else ():
            for path in (folder / inner for inner in walk(folder)):
                if path.suffix.lower() in _ENDINGS and path.resolve() not in seen:
                    seen.add(path.resolve())
                    yield path
