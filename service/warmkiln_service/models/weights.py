"""A component's tensors. Each is made from its file when asked for, and shared while it is held."""

import functools
from collections.abc import Callable, Hashable, Mapping
from functools import partial
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

import torch
from safetensors.torch import save_file
from torch import Tensor, nn

from warmkiln_service.config.recipe import Precision
from warmkiln_service.models.mapped import Stored, offload
from warmkiln_service.models.pinned import pinned_copy
from warmkiln_service.models.precision import named_tensors, working_dtypes
from warmkiln_service.models.quantized.packed_layers import Packing, packed_layers

Names = tuple[str, ...]
CPU = torch.device("cpu")


class Weights:
    def __init__(
        self,
        meta_module: nn.Module,
        sources: Mapping[str, Stored] | None = None,
        device: torch.device = CPU,
        unrounded: Mapping[str, Stored] | None = None,
    ) -> None:
        """`sources` are for a meta module. `unrounded` has, by path, what was rounded here."""
        self.meta_module = meta_module
        self.sources = sources or {n: Stored.of(t) for n, t in named_tensors(meta_module).items()}
        self.device = device
        self.unrounded = unrounded or {}
        self.dtypes = functools.cache(partial(working_dtypes, meta_module))
        self._held: WeakValueDictionary[Hashable, Tensor] = WeakValueDictionary()

    @functools.cached_property
    def packings(self) -> dict[str, Packing]:
        """By the path of each packed layer."""
        return {path: each.packing for path, each in packed_layers(self.meta_module).items()}

    def shape_of(self, name: str) -> torch.Size:
        """As if it were not packed."""
        path = name.removesuffix(".weight")
        held: Any = self.meta_module.get_submodule(path) if path in self.packings else None
        return held.shape if held else self.sources[name].shape

    def owner(self, name: str) -> "Weights":
        """The same object wherever the tensor is the same."""
        return self

    def identity(self, name: str, precision: Precision) -> Hashable:
        """Equal wherever `stored` gives the same tensor."""
        return self.owner(name), name, self.dtypes(precision)[name]

    def size_of(self, name: str, precision: Precision) -> int:
        return self.sources[name].shape.numel() * self.dtypes(precision)[name].itemsize

    def compact_size_of(self, name: str, precision: Precision) -> int:
        return min(self.sources[name].size, self.size_of(name, precision))

    def stored(self, name: str, precision: Precision, device: torch.device | None = None) -> Tensor:
        """As it is computed with, on the device."""
        place = device or self.device
        key = name, self.dtypes(precision)[name], place
        return self.owner(name)._shared(key, lambda: self.read(name, precision, place))

    def read(
        self, name: str, precision: Precision, device: torch.device, non_blocking: bool = False
    ) -> Tensor:
        """The same, for the caller alone. It starts from the nearest copy that is held."""
        dtype = self.dtypes(precision)[name]
        compact = self._compact_dtype(name, precision)
        nearest = (name, dtype, device), (name, compact, device), (name, compact, CPU)
        found = next((t for t in map(self._held.get, nearest) if t is not None), None)
        tensor = self.sources[name].read() if found is None else found
        return tensor.to(device, non_blocking=non_blocking).to(dtype)

    def compact(
        self, name: str, precision: Precision, device: torch.device, pinned: bool = False
    ) -> Tensor:
        """For one that waits to be used: at the lesser of its file's width and its working one."""
        dtype = self._compact_dtype(name, precision)

        def copy() -> Tensor:
            tensor = self.sources[name].read().to(dtype)
            return pinned_copy(tensor, self.device) if pinned else tensor.to(device)

        return self._shared((name, dtype, device), copy)

    def laid_out(
        self, names: Names, precision: Precision, layout: str, transform: Callable[..., Tensor]
    ) -> Tensor:
        """Engines of every shape share one copy of each layout."""

        def make() -> Tensor:
            return transform(*(self.stored(name, precision) for name in names))

        return self.owner_of(names)._shared((names, precision, layout), make)

    def owner_of(self, names: Names) -> "Weights":
        return self if any(self.owner(each) is self for each in names) else self.owner(names[0])

    def layout_identity(self, names: Names) -> Hashable:
        """Equal wherever `laid_out` starts from the same tensors."""
        return self.owner_of(names), names

    def save(self, file: Path) -> None:
        save_file({name: self.read(name, "fp32", CPU).clone() for name in self.sources}, file)

    def widen_on_disk(self, folder: Path) -> None:
        """For a runtime that holds on to the fp32 tensors that it has copied: these can leave."""
        sizes = self.sources.items()
        if narrower := [name for name, each in sizes if each.size < self.size_of(name, "fp32")]:
            widened = offload(((name, self.read(name, "fp32", CPU)) for name in narrower), folder)
            self.sources = {**self.sources, **widened}

    def let_go(self) -> None:
        """Whatever is mapped leaves memory until it is next used."""
        for file in {each.file for each in self.sources.values() if each.file}:
            file.drop()

    def _compact_dtype(self, name: str, precision: Precision) -> torch.dtype:
        in_file = self.sources[name].dtype
        working = self.dtypes(precision)[name]
        return working if working.itemsize < in_file.itemsize else in_file

    def _shared(self, key: Hashable, make: Callable[[], Tensor]) -> Tensor:
        found = self._held.get(key)
        return self._held.setdefault(key, make()) if found is None else found


class InnerWeights(Weights):
    """Those of one submodule, by their names in it. The whole module's own them."""

    def __init__(self, outer: Weights, path: str) -> None:
        inner = outer.meta_module.get_submodule(path)
        self._outer = outer
        self._start = f"{path}."
        sources = {name: outer.sources[self._start + name] for name in named_tensors(inner)}
        super().__init__(inner, sources, outer.device)
        self.outer_names = {self._start + name for name in sources}
        self.dtypes = functools.cache(partial(_inner_dtypes, outer, self._start, tuple(sources)))

    def holding(self, tensors: Mapping[str, Tensor]) -> Weights:
        """The same module with these tensors, which nothing else shares."""
        sources = {name: Stored.of(each) for name, each in tensors.items()}
        held = Weights(self.meta_module, sources, self.device)
        held.dtypes = self.dtypes
        return held

    def identity(self, name: str, precision: Precision) -> Hashable:
        return self._outer.identity(self._start + name, precision)

    def stored(self, name: str, precision: Precision, device: torch.device | None = None) -> Tensor:
        return self._outer.stored(self._start + name, precision, device)

    def laid_out(
        self, names: Names, precision: Precision, layout: str, transform: Callable[..., Tensor]
    ) -> Tensor:
        return self._outer.laid_out(self._whole(names), precision, layout, transform)

    def layout_identity(self, names: Names) -> Hashable:
        return self._outer.layout_identity(self._whole(names))

    def _whole(self, names: Names) -> Names:
        return tuple(self._start + name for name in names)


def _inner_dtypes(
    outer: Weights, start: str, names: Names, precision: Precision
) -> dict[str, torch.dtype]:
    return {name: outer.dtypes(precision)[start + name] for name in names}


class ChangedWeights(Weights):
    """Some tensors are worked out from the base's. The rest, and their layouts, are its own."""

    def __init__(
        self,
        base: Weights,
        changes: Mapping[str, Callable[[Tensor], Tensor]],
        meta_module: nn.Module | None = None,
        replaced: Mapping[str, Stored] | None = None,
    ) -> None:
        """`replaced` are made without the base's."""
        sources = {**base.sources, **(replaced or {})}
        super().__init__(meta_module or base.meta_module, sources, base.device)
        self._replaced = replaced or {}
        self.dtypes = base.dtypes
        self._base = base
        self._changes = changes

    def added_size(self, precision: Precision) -> int:
        return sum(self.size_of(name, precision) for name in (*self._changes, *self._replaced))

    def owner(self, name: str) -> Weights:
        return self if name in self._changes or name in self._replaced else self._base

    def read(
        self, name: str, precision: Precision, device: torch.device, non_blocking: bool = False
    ) -> Tensor:
        if (found := self._held.get((name, self.dtypes(precision)[name], device))) is not None:
            return found
        if name in self._replaced:
            return super().read(name, precision, device, non_blocking)
        original = self._base.read(name, precision, device, non_blocking)
        return self._changes[name](original) if name in self._changes else original

    def compact(
        self, name: str, precision: Precision, device: torch.device, pinned: bool = False
    ) -> Tensor:
        return self._base.compact(name, precision, device, pinned)
