"""A row of the tables by which a module is recognised from its tensors."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

from diffusers.loaders.single_file_model import SINGLE_FILE_LOADABLE_CLASSES

from warmkiln.errors import FailedPreconditionError, WarmkilnError
from warmkiln_hosting.error_text import gist
from warmkiln_service.models.formats.conversion import Conversion, matched
from warmkiln_service.models.formats.sections import Section

Config = Mapping[str, Any]
Rename = Callable[[Section], Section]


@dataclass(frozen=True, eq=False)
class Architecture:
    name: str  # for messages
    kind: Any
    matches: Callable[[Section], bool]  # is given the file's own names
    # Its published config, with the widths and depths that the renamed tensors have.
    measure: Callable[[Section], Config]
    rename: Rename = lambda section: section  # to the names of `kind`
    inert: str = ""  # the starts of the names of tensors that have no effect, once renamed
    markers: Mapping[str, Config] | None = None  # a tensor's name, and the settings that it means


class ControlNetArchitecture(Architecture):
    """A family's file declares those of its ControlNets."""


@dataclass(frozen=True)
class Recognised:
    """A section of a file, and the architecture that it has."""

    architecture: Architecture
    section: Section

    @cached_property
    def renamed(self) -> Section:
        with self._explained():
            return self.architecture.rename(self.section)

    @cached_property
    def config(self) -> Config:
        with self._explained():
            return self.architecture.measure(self.renamed)

    def conversion(self, config: Config, kind: Any = None, is_given: bool = False) -> Conversion:
        """`is_given` says that `config` is the operator's."""
        architecture = self.architecture
        with self._explained(is_given):
            return matched(self.renamed, kind or architecture.kind, config, architecture.inert)

    @contextmanager
    def _explained(self, is_given: bool = False) -> Iterator[None]:
        try:
            yield
        except (WarmkilnError, OSError):
            raise
        except Exception as error:  # each converter and constructor fails in its own way
            name = self.architecture.name
            path = self.section.path
            cause = gist(error)
            if isinstance(error, KeyError):
                cause = f"it lacks a tensor or has an unknown one, named with {cause}"
            if is_given:
                problem = f"does not hold the {name} that its config describes"
            else:
                problem = f"is not the {name} that it resembles"
            raise FailedPreconditionError(
                f"{path} {problem} ({cause}): use a file of the published model, "
                "or set `config` to the configs of this one"
            ) from error


def marked_by(*patterns: str) -> Callable[[Section], bool]:
    """A section matches if it has a tensor for each."""
    return lambda section: all(map(section.has, patterns))


def by_diffusers(kind: Any, section: Section, config: Config | None = None) -> Section:
    convert = SINGLE_FILE_LOADABLE_CLASSES[kind.__name__]["checkpoint_mapping_fn"]
    return section.converted(lambda tensors: convert(checkpoint=tensors, config=config))


def from_makers_names(kind: Any, mark: str) -> Rename:
    """With diffusers' converter. A file that lacks that tensor has diffusers' names already."""
    convert = partial(by_diffusers, kind)
    return lambda section: convert(section) if section.has(mark) else section
