"""Finds a component's kinds of block, and how they are called, from dry runs of its pipeline.

The runs differ in size, batch and prompt. A side of a tensor that differs between them is free.
"""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from warmkiln.errors import FailedPreconditionError
from warmkiln_hosting.error_text import gist
from warmkiln_service.backends.base import ShapeRange, Tensors
from warmkiln_service.backends.blocks import MAX_FREE_SIDE, BlockSpec, BlockSpecs, named
from warmkiln_service.backends.blocks.forms import (
    Form,
    flatten,
    is_known,
    is_record,
    outline,
    unflatten,
)
from warmkiln_service.config.recipe import Precision
from warmkiln_service.models.architecture import layers_digest
from warmkiln_service.models.module_copies import filled
from warmkiln_service.models.parts import Part
from warmkiln_service.models.precision import named_tensors
from warmkiln_service.pipeline.call import Call
from warmkiln_service.pipeline.components import Component
from warmkiln_service.pipeline.job import RequestShape
from warmkiln_service.pipeline.model import Model
from warmkiln_service.pipeline.shape import Shape
from warmkiln_service.pipeline.tracing.dry_modules import (
    SkippingArithmetic,
    dry_module,
    on_meta,
    zeros_like,
)
from warmkiln_service.pipeline.tracing.shape_trace import dry_run
from warmkiln_service.pipeline.videos.lengths import Lengths

MAX_PLANS = 12
_TUNED_VIDEO_PIXELS = 4_000_000  # some thousands of tokens, beyond which kernels rank the same
_SHORT_PROMPT, _LONG_PROMPT = "a cat", "a cat and a dog, " * 16


class NoBlockPlansError(FailedPreconditionError):
    pass


def find_blocks(
    model: Model, component: Component, precision: Precision, add_on: Part | None = None
) -> BlockSpecs:
    """`add_on` is the ControlNet, if the component is one."""
    try:
        recorder = _CallLog(add_on or model.held[component.part], component, precision)
        for usual, prompt in _probes(model):
            recorder.run += 1
            recorder.task = usual.task
            request_shape = replace(usual, controlnets=(add_on,) if add_on else ())
            dry_run(request_shape, component, recorder.compute, prompt)
    except Exception as error:  # a model's code may fail in any way without its weights
        cause = f"{type(error).__name__}: {gist(error)}"
        raise NoBlockPlansError(f"its blocks cannot be traced ({cause})") from error
    # A call that comes only once has an argument that follows the size.
    seen = {key: each for key, each in recorder.seen.items() if len(each.samples) > 1}
    if not 0 < len(seen) <= MAX_PLANS:
        problem = f"{len(seen)} plans, and {MAX_PLANS} is the limit"
        raise NoBlockPlansError(f"its blocks need {problem if seen else 'a plan for each size'}")
    unread = recorder.uncalled if component.stage == "text" else {}
    # Another task may call a denoiser's other blocks, such as those for reference images.
    for (architecture, *_), each in seen.items():
        alike = (path for path, its in recorder.uncalled.items() if its == architecture)
        each.paths |= dict.fromkeys(path for path in alike if path not in unread)
    planned = dict[str, BlockSpec]()
    for (architecture, form, _), each in seen.items():
        spec = _spec(architecture, form, each)
        planned.setdefault(spec.name, spec)
    return BlockSpecs(tuple(planned.values()), frozenset(recorder.writing), frozenset(unread))


def why_not_stepwise(model: Model) -> str:
    """Why a generic pipeline cannot run on proxy modules, or nothing."""
    if not model.held[model.family.denoiser.part].weights:
        return "its checkpoint is quantised"
    request_shape, prompt = next(_probes(model))
    try:
        module = dry_module(model.held[model.family.denoiser.part], "fp32")
        dry_run(request_shape, model.family.denoiser, partial(_compute, module, "fp32"), prompt)
    except Exception as error:  # noqa: BLE001 - it is the answer
        return f"{type(error).__name__}: {gist(error)}"
    return ""


def _compute(module: nn.Module, precision: Precision, call: Call, inputs: Tensors) -> Tensors:
    with SkippingArithmetic():
        return call.component.run_eager(
            module, precision, tree_map_only(Tensor, Tensor.cpu, inputs)
        )


def _probes(model: Model) -> Iterator[tuple[RequestShape, str]]:
    """The small ones come first, for checks. The last has the size that plans are tuned for."""
    traits = model.traits
    if traits.video:
        yield from _video_probes(model, traits.video.lengths)
        return
    unit = 2 * traits.size_multiple
    tokens = model.prompts.piece_length
    small = Shape(2 * unit, 3 * unit, 1, False, tokens)
    larger = Shape(5 * unit, 4 * unit, 2, traits.runs_negative, tokens)
    usual = Shape(traits.defaults.width, traits.defaults.height, 2, False, tokens)
    runs = [(small, _SHORT_PROMPT), (larger, _LONG_PROMPT)]
    if model.family.is_generic and traits.runs_negative:  # guidance may bring other arguments
        runs += [(replace(shape, guided=not shape.guided), prompt) for shape, prompt in runs]
        usual = replace(usual, guided=traits.defaults.guidance_scale > traits.guided_above)
    for shape, prompt in (*runs, (usual, _LONG_PROMPT)):
        yield RequestShape.usual(model, shape), prompt


def _video_probes(model: Model, lengths: Lengths) -> Iterator[tuple[RequestShape, str]]:
    """A second task has plans of its own if it needs them.

    A given frame may give each token its own time, where all otherwise share one.
    """
    traits = model.traits
    unit = traits.size_multiple
    is_guided = traits.runs_negative
    short, longer = (lengths.nearest(lengths.least + n * lengths.step) for n in (1, 2))
    width, height = traits.defaults.width, traits.defaults.height
    shrink = min(1, math.sqrt(_TUNED_VIDEO_PIXELS / (width * height * longer)))
    tuned = (max(6, int(each * shrink) // unit) * unit for each in (width, height))
    runs = (
        (Shape(2 * unit, 3 * unit, 1, is_guided, 1, frames=short), _SHORT_PROMPT),
        (Shape(5 * unit, 4 * unit, 1, is_guided, 1, frames=longer), _LONG_PROMPT),
        (Shape(2 * unit, 3 * unit, 1, False, 1, frames=short), _SHORT_PROMPT),
        (Shape(5 * unit, 4 * unit, 1, False, 1, frames=longer), _LONG_PROMPT),
        (Shape(next(tuned), next(tuned), 1, is_guided, 1, frames=longer), _LONG_PROMPT),
    )
    for task in traits.tasks[:2]:
        for shape, prompt in dict.fromkeys(runs):
            yield RequestShape(model, shape, task), prompt


@dataclass
class _Seen:
    block: Any = None
    results: Form = ()
    paths: dict[str, None] = field(default_factory=dict)
    # By run, and then by their sizes.
    samples: dict[int, dict[Hashable, list[Tensor]]] = field(default_factory=dict)


class _CallLog:
    def __init__(self, part: Part, component: Component, precision: Precision) -> None:
        self.run = 0
        self.task = ""
        self.seen: defaultdict[tuple[str, Form, str], _Seen] = defaultdict(_Seen)
        self.writing: set[Form] = set()
        self._part = part
        self._module = dry_module(self._part, precision)
        self.compute = partial(_compute, self._module, precision)
        self._outcomes: dict[Hashable, tuple[Any, Any]] = {}
        self._on_meta_device: dict[str, nn.Module] = {}  # one block of each architecture
        self.uncalled: dict[str, str] = {}  # by path, their architectures
        for path in _outermost(self._module, component.blocks):
            own = self._part.value.get_submodule(path)
            dry = self._module.get_submodule(path)
            if (architecture := layers_digest(own)) not in self._on_meta_device:
                weights = {name: on_meta(each) for name, each in named_tensors(dry).items()}
                self._on_meta_device[architecture] = filled(own, weights)
            self.uncalled[path] = architecture
            dry.forward = partial(self._block, path, architecture)

    def _block(self, path: str, architecture: str, *arguments: object, **keywords: object) -> Any:
        self.uncalled.pop(path, None)
        given = arguments, dict(sorted(keywords.items()))
        form, tensors = flatten(given)
        sizes = tuple(each.shape for each in tensors)
        if (key := (architecture, form, sizes)) not in self._outcomes:
            self._outcomes[key] = self._outcome(self._on_meta_device[architecture], form, tensors)
        result, written = self._outcomes[key]
        if written:
            self.writing.add(outline(form))
            for record, after in zip(_records(given), _records(written), strict=True):
                vars(record).update(vars(after))
            return result
        seen = self.seen[architecture, form, self.task]
        seen.block = self._on_meta_device[architecture]
        seen.results = flatten(result)[0]
        seen.paths[path] = None
        kept = [on_meta(each) if each.is_floating_point() else each for each in tensors]
        seen.samples.setdefault(self.run, {}).setdefault(sizes, kept)
        return result

    def _outcome(self, block: nn.Module, form: Form, tensors: Sequence[Tensor]) -> tuple[Any, Any]:
        """Its result, and its arguments afterwards if it wrote to them. Both hold zeros."""
        if not is_known(form):
            raise TypeError(f"a {type(block).__name__} takes more than tensors and numbers")
        given = unflatten(form, inputs := list(map(on_meta, tensors)))
        results, outputs = flatten(block(*given[0], **given[1]))
        after, held = flatten(given)
        is_same = after == form and [t.shape for t in held] == [t.shape for t in inputs]
        writes = not is_same or any(each._version for each in inputs)
        written = unflatten(after, map(zeros_like, held)) if writes else None
        return unflatten(results, map(zeros_like, outputs)), written


def _outermost(module: nn.Module, kinds: Sequence[str]) -> list[str]:
    paths = [path for path, each in module.named_modules() if type(each).__name__ in kinds]
    return [path for path in paths if not any(path.startswith(f"{each}.") for each in paths)]


def _records(held: object) -> list[object]:
    return [each for each in tree_leaves(held) if is_record(each)]


def _spec(architecture: str, form: Form, seen: _Seen) -> BlockSpec:
    samples = [tensors for run in seen.samples.values() for tensors in run.values()]
    is_free = [
        [len(set(sides)) > 1 for sides in zip(*(each.shape for each in alike), strict=True)]
        for alike in zip(*samples, strict=True)
    ]

    def sizes(tensors: Sequence[Tensor], if_free: int = 0) -> dict[str, tuple[int, ...]]:
        return {
            name: tuple(if_free * free or side for side, free in zip(t.shape, own, strict=True))
            for (name, t), own in zip(named(tensors).items(), is_free, strict=True)
        }

    def fitness(tensors: Sequence[Tensor]) -> tuple[bool, int]:
        """Export takes a side of 1 for a constant."""
        sides = (zip(t.shape, own, strict=True) for t, own in zip(tensors, is_free, strict=True))
        is_general = all(side > 1 for each in sides for side, free in each if free)
        return is_general, sum(each.numel() for each in tensors)

    traced = max(samples, key=fitness)
    shape_range = ShapeRange(sizes(traced, 1), sizes(traced, MAX_FREE_SIDE), sizes(traced))
    first, second, *_ = (named(max(run.values(), key=fitness)) for run in seen.samples.values())
    return BlockSpec(
        block=seen.block,
        architecture=architecture,
        paths=tuple(seen.paths),
        arguments=form,
        results=seen.results,
        shape_range=shape_range,
        examples=(first, second),
    )
