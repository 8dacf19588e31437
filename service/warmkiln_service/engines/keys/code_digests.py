"""Digests of the code that can affect a plan. Comments, docstrings and formatting are left out."""

import ast
import hashlib
import re
from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple, get_args

import warmkiln_service
from warmkiln.manifests import Key, key_digest
from warmkiln_service.config.recipe import Target
from warmkiln_service.rewrites import REWRITES
from warmkiln_service.rewrites.base import Rewrite

_PACKAGE = warmkiln_service.__name__
# What goes into any plan, and how weights are laid out for it. Imports are not followed from here.
_OF_EVERY_PLAN = (
    "pipeline/components",
    "pipeline/step_caches/deep_cache.py",
    "pipeline/shape.py",
    "config/recipe.py",
    "models/architecture.py",
    "models/quantized/fp8.py",
    "models/quantized/gguf_types.py",
    "models/quantized/int8.py",
    "models/quantized/packed_layers.py",
    "models/precision.py",
    "models/quantized/bits.py",
    "models/quantized/convrot.py",
    "models/quantized/formats.py",
    "models/quantized/rounded_layers.py",
    "engines/build/worker.py",
)
_OF_BLOCK_PLANS = (
    "backends/blocks",
    "pipeline/tracing/block_probe.py",
    "models/add_ons/lora/factors.py",
)
_OF_CALL_PLANS = ("backends/calls", "acceleration/layers.py")
# They import every backend and every rewrite, of which a plan uses some.
_BACKEND_LIST, _REWRITE_LIST = "backends/__init__.py", "rewrites/__init__.py"
_LITERAL_OR_COMMENT = re.compile(
    r"""("(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])')|//(?:\\\n|[^\n])*|/\*.*?\*/""", re.DOTALL
)


class _ParsedFile(NamedTuple):
    digest: str
    imports: tuple[tuple[str, str], ...] = ()  # each is a module, and a name in it or nothing


class PlanCode:
    """Each digest is of the files as they were when it was first asked for."""

    def __init__(self, root: Path = Path(warmkiln_service.__file__).parent) -> None:
        self._root = root
        self._digests: dict[object, str] = {}

    def of_backend(self, name: str) -> str:
        """With the code that every plan has. A name that has no code of its own gets them all."""
        if name not in self._digests:
            own = self._module(f"backends.{name.replace('-', '_')}") or _BACKEND_LIST
            files = self._files([own.removesuffix("/__init__.py")])
            used = self._imported(files, "backends/", "rewrites/")
            self._digests[name] = self._digest({*used, *self._files(_OF_EVERY_PLAN)})
        return self._digests[name]

    def of_rewrites(self, rewrites: Iterable[Rewrite]) -> str:
        """With the C++ kernels, if any of them imports the package that runs those."""
        if (files := tuple(map(_file_of, rewrites))) not in self._digests:
            used = self._imported(files, "rewrites/", "kernels/")
            if "kernels/__init__.py" in used:
                used.update(self._files(["kernels"]))
            self._digests[files] = self._digest(used)
        return self._digests[files]

    def of_blocks(self) -> str:
        return self._of(_OF_BLOCK_PLANS)

    def of_calls(self) -> str:
        """For the plans that a script builds."""
        return self._of(_OF_CALL_PLANS)

    def could_make(self, key: Key) -> bool:
        """Whether a plan's or an engine's key has this code's digests."""
        names = key.get("rewrites", "").split(",")
        method = key.get("quantization", "").partition(",")[0]
        named = [e for e in REWRITES if e.name in names and (not e.methods or method in e.methods)]
        by_target = ((e for e in named if target in e.targets) for target in get_args(Target))
        return (
            key.get("code") == self.of_backend(key.get("backend", ""))
            and key.get("rewrite_code", "") in map(self.of_rewrites, by_target)
            and key.get("block_code") in (None, self.of_blocks())
            and key.get("call_code") in (None, self.of_calls())
        )

    def _of(self, names: tuple[str, ...]) -> str:
        if names not in self._digests:
            used = self._imported(self._files(names), "backends/", "rewrites/")
            self._digests[names] = self._digest(used)
        return self._digests[names]

    def _imported(self, files: Iterable[str], *folders: str) -> set[str]:
        """These, and all that they import from the folders, directly or not."""
        found = set[str]()
        waiting = list(files)
        while waiting:
            if (file := waiting.pop()) in found or file == _BACKEND_LIST:
                continue
            found.add(file)
            left_out = set(map(_file_of, REWRITES)) if file == _REWRITE_LIST else ()
            for module, name in self._read(file).imports:
                other = self._module(f"{module}.{name}") or self._module(module)
                if other and other.startswith(folders) and other not in left_out:
                    waiting.append(other)
        return found

    def _module(self, name: str) -> str | None:
        stem = name.strip(".").replace(".", "/")
        files = f"{stem}.py", f"{stem}/__init__.py"
        return next((each for each in files if stem and (self._root / each).is_file()), None)

    def _files(self, names: Iterable[str]) -> Iterator[str]:
        for name in names:
            for path in (self._root / name, *(self._root / name).rglob("*")):
                if path.suffix in (".py", ".cpp", ".h"):
                    yield path.relative_to(self._root).as_posix()

    def _read(self, file: str) -> _ParsedFile:
        text = (self._root / file).read_text(encoding="utf-8")
        return _python(text) if file.endswith(".py") else _cpp(text)

    def _digest(self, files: Iterable[str]) -> str:
        return key_digest({each: self._read(each).digest for each in files})


def _file_of(rewrite: Rewrite) -> str:
    return rewrite.find.__module__.removeprefix(f"{_PACKAGE}.").replace(".", "/") + ".py"


@cache
def _python(text: str) -> _ParsedFile:
    items = _flattened(ast.parse(text))
    imports = list[tuple[str, str]]()
    for node in items:
        if type(node) is ast.ImportFrom:
            imports += ((node.module or "", each.name) for each in node.names)
        elif type(node) is ast.Import:
            imports += ((each.name, "") for each in node.names)
    ours = ((m.removeprefix(_PACKAGE), name) for m, name in imports if m.startswith(_PACKAGE))
    plain = [each if isinstance(each, tuple) else type(each).__name__ for each in items]
    return _ParsedFile(hashlib.sha256(ascii(plain).encode()).hexdigest(), tuple(ours))


def _flattened(tree: ast.AST) -> list[object]:
    """Its nodes, and a tuple for each field: its name, and its value or its number of nodes.

    Unlike `ast.dump`, it is the same on Pythons that add fields. Every process waits for it.
    """
    items: list[object] = []
    waiting: list[Any] = [tree]
    while waiting:
        node = waiting.pop()
        if not isinstance(node, ast.AST):  # a name in a list, or the key of `**`
            items.append((node,))
            continue
        items.append(node)
        for name in node._fields:
            value = getattr(node, name)
            if isinstance(value, ast.AST):
                items.append((name,))
                waiting.append(value)
            elif not isinstance(value, list):
                items += [(name, "is", value)] if value is not None else ()
            elif listed := [each for each in value if not _is_docstring(each)]:
                items.append((name, len(listed)))
                waiting += listed
    return items


def _is_docstring(node: object) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)


@cache
def _cpp(text: str) -> _ParsedFile:
    lines = _LITERAL_OR_COMMENT.sub(lambda found: found[1] or " ", text).splitlines()
    return _ParsedFile(
        hashlib.sha256("\n".join(filter(None, map(str.strip, lines))).encode()).hexdigest()
    )
