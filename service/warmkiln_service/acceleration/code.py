"""The Python code that a module's call can reach, and whether it is the libraries' own."""

import base64
import enum
import hashlib
import logging
import sys
import sysconfig
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cache
from importlib.metadata import files
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any, Literal

import diffusers
import torch
from torch import nn

Binding = tuple[Mapping[str, Any], str]  # a module's or a class's table, and a name in it
_Origin = Literal["torch", "diffusers", "library", "user"]
_PLAIN = type(None), bool, int, float, str, enum.Enum, torch.dtype, torch.device, slice
_NOT_OF_A_CALL = frozenset(dir(nn.Module)) - {"forward", "__call__"}


@dataclass
class Code:
    names: set[str] = field(default_factory=lambda: {"forward", "__call__"})  # that it mentions
    bindings: list[Binding] = field(default_factory=list)  # a patch would change one of these
    facts: set[str] = field(default_factory=set)  # its functions' names, and a user's constants
    is_unchanged: bool = True  # a new process would have the same
    reads_training: bool = False  # outside torch's own layers
    state: str = ""  # the name of a user's variable whose changes cannot be seen


def is_plain(value: object) -> bool:
    if isinstance(value, tuple | list):
        return all(map(is_plain, value))
    if isinstance(value, dict):
        return all(map(is_plain, value.items()))
    return isinstance(value, _PLAIN)


def code_of(classes: Iterable[type], functions: Iterable[FunctionType]) -> Code:
    """It follows names from `forward`, so it finds more than a call runs, but nothing computed."""
    walk = _Walk()
    for kind in classes:
        walk.code.is_unchanged &= _origin_of_class(kind) in ("torch", "diffusers")
        walk.add_class(kind)
    for each in functions:
        walk.add_function(each)
    walk.finish()
    return walk.code


class _Walk:
    def __init__(self) -> None:
        self.code = Code()
        self._classes: dict[type, set[str]] = {}  # with the names that have been followed in each
        self._functions: set[FunctionType] = set()
        self._bound: set[tuple[int, str]] = set()

    def add_class(self, kind: type) -> None:
        for each in kind.__mro__:
            if each not in (nn.Module, object) and _origin_of_class(each) != "library":
                self._classes.setdefault(each, set())

    def finish(self) -> None:
        while waiting := [
            (kind, name)
            for kind, followed in self._classes.items()
            for name in (self.code.names & vars(kind).keys()) - followed - _NOT_OF_A_CALL
        ]:
            for kind, name in waiting:
                self._classes[kind].add(name)
                self._follow(vars(kind), name, _origin_of_class(kind), is_closed=True)

    def add_function(self, function: FunctionType) -> None:
        if function in self._functions:
            return
        self._functions.add(function)
        origin = _origin_of(function.__code__.co_filename)
        self.code.is_unchanged &= origin != "user"
        cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        for name, cell in cells:  # a decorator's hold the function that it wraps
            self._meet(name, _contents_of(cell), origin)
        is_a_layers = origin == "torch" and function.__module__.startswith("torch.nn.modules.")
        if origin not in ("diffusers", "user") and not is_a_layers:
            return
        names = set(_names_in(function.__code__))
        self.code.names |= names
        self.code.reads_training |= "training" in names and not is_a_layers
        for name in names & function.__globals__.keys():
            self._follow(function.__globals__, name, origin)
            self._follow_attributes(function.__globals__[name], names, set())

    def _follow_attributes(self, module: object, names: set[str], seen: set[object]) -> None:
        """Such as `torch.nn.functional.silu`."""
        if not isinstance(module, ModuleType) or module in seen:
            return
        seen.add(module)
        table = vars(module)
        origin = _origin_of(table.get("__file__") or torch.__file__)
        for name in names & table.keys() if origin != "library" else ():
            self._follow(table, name, origin, is_closed=True)
            self._follow_attributes(table[name], names, seen)

    def _follow(
        self, table: Mapping[str, Any], name: str, origin: _Origin, is_closed: bool = False
    ) -> None:
        """A closed table imports no other library's functions, so one that is there is a patch."""
        if (id(value := table[name]), name) not in self._bound:
            self._bound.add((id(value), name))
            self.code.bindings.append((table, name))
        function = _function_in(value)
        if function and is_closed and _origin_of(function.__code__.co_filename) == "library":
            self.code.is_unchanged = False
        if is_closed and callable(value) and hasattr(value, "__name__"):
            self.code.facts.add(f"{name} is {value.__name__}")
        elif is_closed and callable(value) and type(value).__module__ == "functools":
            self.code.is_unchanged = False
        self._meet(name, value, origin)

    def _meet(self, name: str, value: object, origin: _Origin) -> None:
        if function := _function_in(value):
            self.add_function(function)
        elif isinstance(value, type):
            if _origin_of_class(value) in ("diffusers", "user"):
                self.add_class(value)
        elif origin != "user" or isinstance(value, ModuleType | logging.Logger):
            return
        elif is_plain(value) and not isinstance(value, list | dict):
            self.code.facts.add(f"{name} = {value!r}")
        elif isinstance(value, nn.Module) or not callable(value):
            self.code.state = name


def _function_in(value: Any) -> FunctionType | None:
    if isinstance(value, staticmethod | classmethod):
        value = value.__func__
    elif isinstance(value, property):
        value = value.fget
    return value if isinstance(value, FunctionType) else None


def _contents_of(cell: Any) -> object:
    try:
        return cell.cell_contents
    except ValueError:  # it has not been assigned
        return None


def _names_in(code: CodeType) -> Iterator[str]:
    """With its strings, which `getattr` may be given."""
    yield from code.co_names
    for each in code.co_consts:
        if isinstance(each, CodeType):
            yield from _names_in(each)
        elif (isinstance(each, str) and each.isidentifier() and each.startswith("_")) or (
            isinstance(each, str) and {"getattr", "hasattr"} & set(code.co_names)
        ):
            yield each


def _origin_of_class(kind: type) -> _Origin:
    home = sys.modules.get(kind.__module__)
    if kind.__module__.partition(".")[0] in sys.stdlib_module_names:
        return "library"
    is_at_home = getattr(home, kind.__name__, None) is kind
    return _origin_of(getattr(home, "__file__", "") or "") if is_at_home else "user"


@cache
def _origin_of(file: str) -> _Origin:
    path = Path(file)
    if path.is_relative_to(Path(torch.__file__).parent):
        return "torch"
    if path.is_relative_to(Path(diffusers.__file__).parent):
        return "diffusers" if _is_as_installed(path) else "user"
    is_generated = file.startswith("<frozen ") or file == "<string>"
    is_pythons = path.is_relative_to(sysconfig.get_path("stdlib"))
    is_installed = {"site-packages", "dist-packages"} & set(path.parts)
    return "library" if is_generated or is_pythons or is_installed else "user"


def _is_as_installed(path: Path) -> bool:
    """A fork, or an edited file, has the same version as the release."""
    name = path.relative_to(Path(diffusers.__file__).parents[1]).as_posix()
    digest = base64.urlsafe_b64encode(hashlib.sha256(path.read_bytes()).digest())
    return _installed_digests().get(name) == digest.rstrip(b"=").decode()


@cache
def _installed_digests() -> Mapping[str, str]:
    return {str(each): each.hash.value for each in files("diffusers") or () if each.hash}
