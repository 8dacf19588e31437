"""Several requests' denoiser calls as one, and its results back to each."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from warmkiln_service.backends.base import MEMO, Runner, Tensors
from warmkiln_service.pipeline.call import Call
from warmkiln_service.pipeline.components.hints import hints_among
from warmkiln_service.pipeline.step_caches.step_cache import THRESHOLD

_ROWLESS = "img_ids", "txt_ids", "position_ids"  # they follow from the shape


class BatchEngine(NamedTuple):
    key: str
    run: Runner


class NamedRunner(NamedTuple):
    name: str  # the same only if the results are
    run: Runner
    batch_key: Hashable = None  # the same only if the calls can share a batch
    batch_engines: Mapping[int, BatchEngine] | None = None  # loaded ones, by batch size
    is_one_graph: bool = False  # so no block of it can be skipped


class DenoiserStep(NamedTuple):
    call: Call
    runner: NamedRunner
    inputs: Tensors

    @property
    def images(self) -> int:
        return self.call.shape.batch_size


def denoiser_step(call: Call, runner: NamedRunner, inputs: Tensors) -> DenoiserStep:
    """Where the shape does not say all about the inputs, only like ones share a batch."""
    varies = not call.component.is_plain or THRESHOLD in inputs or hints_among(inputs)
    if varies and not call.component.is_opaque:
        forms = (
            each.shape[1:] if _has_rows(n, each) else _rowless(each) for n, each in inputs.items()
        )
        runner = runner._replace(batch_key=(runner.batch_key, *inputs, *forms))
    return DenoiserStep(call, runner, inputs)


def _has_rows(name: str, given: object) -> bool:
    return isinstance(given, Tensor) and name not in _ROWLESS


def _rowless(given: object) -> Hashable:
    """An object, such as a request's cache of keys, is like no other."""
    if isinstance(given, Tensor):
        return given.shape[-2:]
    return repr(given) if isinstance(given, list | dict | str) else id(given)


@dataclass
class StepInvariantInputs:
    """What stays the same from step to step, for as long as a batch has the same members."""

    size: int = 0
    sources: Sequence[Tensor] = ()
    tensors: dict[str, Tensor] = field(default_factory=dict)


def run_together(
    steps: Sequence[DenoiserStep], size: int, run: Runner, kept: StepInvariantInputs
) -> list[Tensors]:
    call = steps[0].call
    halves = 2 if call.shape.guided else 1
    invariant_inputs = call.component.invariant_inputs
    sources = [each.inputs[name] for each in steps for name in invariant_inputs]
    if (size, list(map(id, sources))) != (kept.size, list(map(id, kept.sources))):
        kept.size = size
        kept.sources = sources
        kept.tensors = {name: _joined(steps, name, size, halves) for name in invariant_inputs}
    changing = (n for n in steps[0].inputs if n not in invariant_inputs and not n.startswith(MEMO))
    inputs = {name: _joined(steps, name, size, halves) for name in changing}
    outputs = dict(run(inputs | kept.tensors))
    kept.tensors |= {name: outputs.pop(name) for name in list(outputs) if name.startswith(MEMO)}
    shares = [each.images for each in steps]
    shares.append(size - sum(shares))
    pieces = {
        name: each.unflatten(0, (halves, size)).split(shares, 1) for name, each in outputs.items()
    }
    return [{n: each[at].flatten(0, 1) for n, each in pieces.items()} for at in range(len(steps))]


def _joined(steps: Sequence[DenoiserStep], name: str, size: int, halves: int) -> Tensor:
    """Under guidance, all the negative rows come first: an engine relies on that."""
    if not _has_rows(name, steps[0].inputs[name]):
        return steps[0].inputs[name]
    pieces = [each.inputs[name].unflatten(0, (halves, each.images)) for each in steps]
    padding = [pieces[0][:, :1]] * (size - sum(each.images for each in steps))
    return torch.cat([*pieces, *padding], 1).flatten(0, 1)
