"""A component's tensors. Each is made from its file when asked for, and shared while it is held."""

from collections.abc import Callable, Hashable, Mapping
from pathlib import Path
from weakref import WeakValueDictionary

import torch
from safetensors.torch import save_file
from torch import Tensor, nn

from warmkiln_service.models.mapped import Stored, offload

Names = tuple[str, ...]
CPU = torch.device("cpu")


class Weights:
    def __init__(
        self,
        outline: nn.Module,
        sources: Mapping[str, Stored] | None = None,
        device: torch.device = CPU,
        narrow: frozenset[str] = frozenset(),
    ) -> None:
        """`sources` are for an outline with no tensors. `narrow` ones are widened only to run."""
        self.outline = outline
        self.sources = sources or {n: Stored.of(t) for n, t in named_tensors(outline).items()}
        self.device = device
        self.narrow = narrow
        self._held: WeakValueDictionary[Hashable, Tensor] = WeakValueDictionary()

    def owner(self, name: str) -> "Weights":
        """The same object wherever the tensor is the same."""
        return self

    def size_of(self, name: str) -> int:
        """In fp32, as it is computed with."""
        source = self.sources[name]
        return source.shape.numel() * 4 if source.dtype.is_floating_point else source.size

    def stored(self, name: str, device: torch.device | None = None) -> Tensor:
        """In fp32, on the device."""
        place = device or self.device
        return self.owner(name)._shared((name, place), lambda: self.read(name, place))

    def read(self, name: str, device: torch.device, non_blocking: bool = False) -> Tensor:
        """The same, for the caller alone. It starts from the nearest copy that is held."""
        nearest = (name, device), ("as stored", name, device), ("as stored", name, CPU)
        found = next((t for t in map(self._held.get, nearest) if t is not None), None)
        tensor = self.sources[name].read() if found is None else found
        tensor = tensor.to(device, non_blocking=non_blocking)
        return tensor.float() if tensor.is_floating_point() else tensor

    def as_stored(self, name: str, device: torch.device, pinned: bool = False) -> Tensor:
        """At its file's width."""

        def copy() -> Tensor:
            tensor = self.sources[name].read()
            return tensor.pin_memory() if pinned else tensor.to(device)

        return self._shared(("as stored", name, device), copy)

    def laid_out(self, names: Names, layout: str, transform: Callable[..., Tensor]) -> Tensor:
        """Engines of every shape share one copy of each layout."""
        made = self.owner_of(names)._shared
        return made((names, layout), lambda: transform(*map(self.stored, names)))

    def owner_of(self, names: Names) -> "Weights":
        return self if any(self.owner(each) is self for each in names) else self.owner(names[0])

    def save(self, file: Path) -> None:
        save_file({name: self.read(name, CPU).clone() for name in self.sources}, file)

    def widen_on_disk(self, folder: Path) -> None:
        """For a runtime that holds on to the tensors that it has copied: these can leave memory."""
        narrower = [name for name, each in self.sources.items() if each.size < self.size_of(name)]
        if narrower:
            widened = offload(((name, self.read(name, CPU)) for name in narrower), folder)
            self.sources = {**self.sources, **widened}

    def let_go(self) -> None:
        """Whatever is mapped leaves memory until it is next used."""
        for file in {each.file for each in self.sources.values() if each.file}:
            file.drop()

    def _shared(self, key: Hashable, make: Callable[[], Tensor]) -> Tensor:
        found = self._held.get(key)
        return self._held.setdefault(key, make()) if found is None else found


class ChangedWeights(Weights):
    """Some tensors are worked out from the base's. The rest, and their layouts, are its own."""

    def __init__(self, base: Weights, changes: Mapping[str, Callable[[Tensor], Tensor]]) -> None:
        super().__init__(base.outline, base.sources, base.device, base.narrow)
        self.size = sum(map(base.size_of, changes))
        self._base = base
        self._changes = changes

    def owner(self, name: str) -> Weights:
        return self if name in self._changes else self._base

    def read(self, name: str, device: torch.device, non_blocking: bool = False) -> Tensor:
        if (found := self._held.get((name, device))) is not None:
            return found
        original = self._base.read(name, device, non_blocking)
        if name not in self._changes:
            return original
        with torch.autocast(device.type, enabled=False):  # a layer may ask in the middle of a call
            return self._changes[name](original)

    def as_stored(self, name: str, device: torch.device, pinned: bool = False) -> Tensor:
        return self._base.as_stored(name, device, pinned)


def named_tensors(module: nn.Module) -> dict[str, Tensor]:
    return dict(module.named_parameters()) | dict(module.named_buffers())
