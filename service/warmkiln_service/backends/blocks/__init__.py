"""Block plans: one for each kind of a transformer's repeated blocks, with free token counts.

A component's plan is then a bundle of ordinary plans, whose files start with their names.
"""

import tempfile
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from cachetools import LRUCache
from torch import Tensor, nn

from warmkiln.manifests import key_digest
from warmkiln_service.backends.base import Backend, BuildSpec, ShapeRange, Tensors
from warmkiln_service.backends.blocks import lora_inputs
from warmkiln_service.backends.blocks.branches import operators_of
from warmkiln_service.backends.blocks.forms import (
    Form,
    flatten,
    from_json,
    unflatten,
    without_empty_tables,
)
from warmkiln_service.backends.choices import CHOICES_FILE, Choices
from warmkiln_service.backends.interface import Interface
from warmkiln_service.config.recipe import Recipe
from warmkiln_service.models.add_ons.lora.factors import RANK_MULTIPLE, adding
from warmkiln_service.models.precision import working_dtypes
from warmkiln_service.rewrites.tuning import Choice

MAX_FREE_SIDE = 1 << 17  # tokens, or rows
_REMEMBERED_SIZES = 4096


@dataclass(frozen=True)
class BlockSpec:
    """One kind of block, called in one way. Its inputs are named by their places."""

    block: nn.Module = field(compare=False)  # on the meta device, at its working types
    architecture: str  # a digest of its layers' sizes and settings
    paths: tuple[str, ...]  # of the blocks that it serves
    arguments: Form
    results: Form
    shape_range: ShapeRange
    # Two small calls, for checks. A tensor on the meta device stands for noise.
    examples: tuple[Tensors, ...] = field(compare=False)
    takes_factors: bool = False  # of LoRAs, as further inputs

    def with_factors(self) -> "BlockSpec":
        ranked = enumerate(self.examples, 1)
        examples = ({**e, **lora_inputs.example(self.block, n * RANK_MULTIPLE)} for n, e in ranked)
        return replace(self, examples=tuple(examples), takes_factors=True)

    @cached_property
    def inputs(self) -> str:
        """A digest of all that the plan assumes of a call."""
        return key_digest({"form": repr(self.arguments), "sizes": repr(self._plans_range.most)})

    @cached_property
    def _plans_range(self) -> ShapeRange:
        own = self.shape_range
        return lora_inputs.with_factors(own, self.block) if self.takes_factors else own

    @property
    def name(self) -> str:
        return f"{kind_of(self.architecture, self.arguments)}-{self.inputs[:8]}"

    def takes(self, tensors: Sequence[Tensor]) -> bool:
        """Call it on the device thread."""
        sizes = tuple(each.shape for each in tensors)
        if sizes not in self._taken:
            ranges = zip(
                sizes, self.shape_range.least.values(), self.shape_range.most.values(), strict=True
            )
            fits = all(
                low <= s <= high for each in ranges for s, low, high in zip(*each, strict=True)
            )
            self._taken[sizes] = fits and self._operators(sizes) == self._traced_operators
        return self._taken[sizes]

    @cached_property
    def _taken(self) -> LRUCache[Hashable, bool]:
        return LRUCache(_REMEMBERED_SIZES)

    @cached_property
    def _traced_operators(self) -> list[object]:
        return self._operators(list(self.shape_range.traced.values()))

    def _operators(self, sizes: Sequence[Sequence[int]]) -> list[object]:
        dtypes = [self.examples[0][name].dtype for name in self.shape_range.most]
        return operators_of(self.block, self.arguments, sizes, dtypes)

    def for_worker(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "path": self.paths[0],
            "arguments": self.arguments,
            "shape_range": asdict(self._plans_range),
            "dtypes": {n: str(t.dtype).removeprefix("torch.") for n, t in self.examples[0].items()},
        }


@dataclass(frozen=True)
class BlockSpecs:
    """All of one component's."""

    planned: tuple[BlockSpec, ...]
    # Outlines of the calls that write to their arguments, to fill a cache. They stay in eager.
    writing: frozenset[Form] = frozenset()
    unread: frozenset[str] = frozenset()  # the paths of blocks that never run, and are not loaded

    @cached_property
    def factored(self) -> "BlockSpecs":
        return replace(self, planned=tuple(each.with_factors() for each in self.planned))

    @cached_property
    def by_path(self) -> Mapping[str, Sequence[BlockSpec]]:
        paths = dict.fromkeys(path for each in self.planned for path in each.paths)
        return {path: [each for each in self.planned if path in each.paths] for path in paths}

    @cached_property
    def key_fields(self) -> dict[str, str]:
        return {
            "blocks": ",".join(sorted({type(each.block).__name__ for each in self.planned})),
            "architecture": key_digest({each.architecture: "" for each in self.planned}),
            "inputs": key_digest({each.inputs: "" for each in self.planned}),
            **({"unread_blocks": str(len(self.unread))} if self.unread else {}),
        }


@dataclass(frozen=True)
class BlockPlan:
    loaded: Any  # by its backend
    interface: Interface


def kind_of(architecture: str, arguments: Form) -> str:
    """How the names of a block's files start, so that a script can find them with no dry run."""
    form = without_empty_tables(arguments)
    return key_digest({"architecture": architecture, "form": repr(form)})[:16]


def named(tensors: Sequence[Tensor]) -> dict[str, Tensor]:
    return {str(at): each for at, each in enumerate(tensors)}


def run_block(form: Form, block: nn.Module, inputs: Tensors) -> Tensors:
    arguments, keywords = unflatten(form, inputs.values())
    with adding(block, lora_inputs.factors_in(inputs)):
        return named(flatten(block(*arguments, **keywords))[1])


def build_blocks(
    backend: Backend[Any],
    module: nn.Module,
    blocks: Sequence[Mapping[str, Any]],
    recipe: Recipe,
    folder: Path,
    scratch: Path,
) -> None:
    """In the build process. `blocks` are what `for_worker` gave."""
    dtypes = working_dtypes(module, recipe.precision)
    rewrites = Counter[str]()
    measured = dict[str, Choice]()
    for each in blocks:
        start = f"{each['path']}."
        shape_range = ShapeRange.from_json(each["shape_range"])
        own = {n.removeprefix(start): t for n, t in dtypes.items() if n.startswith(start)}
        build_spec = BuildSpec(
            module.get_submodule(each["path"]),
            partial(run_block, from_json(each["arguments"])),
            shape_range.traced,
            recipe,
            shape_range=shape_range,
            dtypes=own | {name: getattr(torch, kind) for name, kind in each["dtypes"].items()},
        )
        print(f"building a plan for {each['path']}", flush=True)
        (place := scratch / each["name"]).mkdir()
        backend.build(build_spec, place, scratch)
        choices = Choices.read(place)
        rewrites.update(choices.rewrites)
        measured |= choices.measured
        for file in (file for file in place.iterdir() if file.name != CHOICES_FILE):
            file.replace(folder / f"{each['name']}.{file.name}")
    Choices(rewrites=rewrites, measured=measured).write(folder)


def load_blocks(backend: Backend[Any], specs: BlockSpecs, folder: Path) -> dict[str, BlockPlan]:
    """By name."""
    plans = {}
    for name in (each.name for each in specs.planned):
        with tempfile.TemporaryDirectory(prefix="warmkiln-") as place:
            for file in folder.glob(f"{name}.*"):
                Path(place, file.name.partition(".")[2]).symlink_to(file.absolute())
            plans[name] = BlockPlan(backend.load(Path(place)), Interface.read(Path(place)))
    return plans
