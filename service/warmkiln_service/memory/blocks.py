"""A module cut into blocks, each of which is placed and moved as one."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

from torch import Tensor, nn

from warmkiln_service.config.recipe import Precision
from warmkiln_service.models.precision import is_of_a_packed_layer, named_tensors
from warmkiln_service.models.weights import Weights

# These read a child's weight without calling the child.
_PRELOADED = ("MultiheadAttention", "VectorQuantizer")


@dataclass(frozen=True, eq=False)
class Block:
    """Sizes are in bytes, by tensor."""

    paths: tuple[str, ...]  # of its modules: several if they have tied weights
    staying: Mapping[str, int]  # small, or used outside any one layer, so they never stream
    movable: Mapping[str, int] = field(default_factory=dict)
    window: int = 0  # what the movable ones take while they run
    as_stored: int = 0  # and while they wait, which is less if their file is narrower
    is_anchored: bool = False  # its module's children are other blocks, so it cannot be sent away
    # By each layer's path: the name there of each movable tensor, and its name in the weights.
    layers: Mapping[str, Mapping[str, str]] = field(default_factory=dict)

    @cached_property
    def staying_size(self) -> int:
        return sum(self.staying.values())

    @cached_property
    def size(self) -> int:
        return self.staying_size + sum(self.movable.values())


@dataclass(frozen=True)
class Cuts:
    most_bytes: int  # 0 cuts it into single layers
    unsplit: Collection[str] = ()  # names of classes
    preloaded: Collection[str] = ()
    buffers_move: bool = False
    apart: Collection[str] = ()  # paths that no block may hold unless it starts there


def blocks_of(weights: Weights, precision: Precision, cuts: Cuts) -> tuple[Block, ...]:
    return tuple(_tie(list(_Cutter(weights, precision, cuts).cut("", weights.meta_module))))


def without(block: Block, names: Collection[str]) -> Block:
    """Less these tensors, which are whole layers."""
    staying, movable = (
        {name: size for name, size in each.items() if name not in names}
        for each in (block.staying, block.movable)
    )
    layers = {
        path: own for path, own in block.layers.items() if set(own.values()) <= movable.keys()
    }
    return replace(
        block, staying=staying, movable=movable, window=sum(movable.values()), layers=layers
    )


def inside(path: str, name: str) -> str:
    return f"{path}.{name}" if path and name else path or name


class _Cutter:
    def __init__(self, weights: Weights, precision: Precision, cuts: Cuts) -> None:
        self._weights = weights
        self._precision = precision
        self._cuts = cuts
        self._size_of = partial(weights.size_of, precision=precision)
        self._names = {id(each): name for name, each in named_tensors(weights.meta_module).items()}
        self._preloaded = {*cuts.preloaded, *_PRELOADED}

    def cut(self, path: str, module: nn.Module) -> Iterator[Block]:
        names = set(self._tensors(module).values())
        if not names:
            return
        if path and self._is_whole(path, module, names):
            yield self._block(path, names, dict(self._layers(path, module)))
            return
        if own := self._tensors(module, recurse=False).values():
            yield Block((path,), {name: self._size_of(name) for name in own}, is_anchored=True)
        for name, child in module.named_children():
            yield from self.cut(inside(path, name), child)

    def _is_whole(self, path: str, module: nn.Module, names: Collection[str]) -> bool:
        if not _is_called(module):
            return False
        if self._is_layer(module) or type(module).__name__ in self._cuts.unsplit:
            return True
        is_cut = any(each.startswith(f"{path}.") for each in self._cuts.apart)
        return not is_cut and sum(map(self._size_of, names)) <= self._cuts.most_bytes

    def _is_layer(self, module: nn.Module) -> bool:
        is_leaf = not any(map(self._tensors, module.children()))
        return _is_called(module) and (is_leaf or type(module).__name__ in self._preloaded)

    def _layers(self, path: str, module: nn.Module) -> Iterator[tuple[str, dict[str, str]]]:
        if not self._is_layer(module):
            for name, child in module.named_children():
                yield from self._layers(inside(path, name), child)
            return
        named: list[tuple[str, Tensor]] = list(module.named_parameters())
        named += module.named_buffers() if self._cuts.buffers_move else ()
        weights = ((n, t) for n, t in named if t.is_floating_point() or is_of_a_packed_layer(n))
        large = {name: self._names[id(each)] for name, each in weights if each.ndim > 1}
        if large:
            yield path, large

    def _block(self, path: str, names: set[str], layers: Mapping[str, Mapping[str, str]]) -> Block:
        weights = self._weights
        movable = {name for layer in layers.values() for name in layer.values()}
        as_stored = {n: weights.compact_size_of(n, self._precision) for n in sorted(movable)}
        widened = {name: self._size_of(name) for name in as_stored}
        return Block(
            (path,),
            {name: self._size_of(name) for name in sorted(names - movable)},
            widened,
            sum(widened.values()),
            sum(as_stored.values()),
            layers=layers,
        )

    def _tensors(self, module: nn.Module, recurse: bool = True) -> dict[int, str]:
        held = *module.parameters(recurse), *module.buffers(recurse)
        return {id(each): self._names[id(each)] for each in held}


def _is_called(module: nn.Module) -> bool:
    """A list of modules is not."""
    return type(module).forward is not nn.Module.forward


def _tie(blocks: list[Block]) -> list[Block]:
    joined: dict[Block, None] = {}
    holders: dict[str, Block] = {}
    for block in blocks:
        names = *block.staying, *block.movable
        for other in dict.fromkeys(holders[name] for name in names if name in holders):
            del joined[other]
            block = _joined(other, block)
        joined[block] = None
        holders |= dict.fromkeys([*block.staying, *block.movable], block)
    return list(joined)


def _joined(first: Block, second: Block) -> Block:
    staying = {**first.staying, **second.staying}
    paths = first.paths + second.paths
    movable = {**first.movable, **second.movable}
    is_anchored = first.is_anchored or second.is_anchored
    if is_anchored or not staying.keys().isdisjoint(movable):
        return Block(paths, movable | staying, is_anchored=is_anchored)
    same = first.movable.keys() == second.movable.keys()
    return Block(
        paths,
        staying,
        movable,
        first.window + (0 if same else second.window),
        first.as_stored + (0 if same else second.as_stored),
        layers={**first.layers, **second.layers},
    )
