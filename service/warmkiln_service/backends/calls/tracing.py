"""Exports a watched call. One call shows one size, so export says which sides may vary."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.export import Dim

from warmkiln.manifests import key_digest
from warmkiln_service.backends.base import BuildSpec, ShapeRange, Signature, Tensors
from warmkiln_service.backends.blocks import MAX_FREE_SIDE, lora_inputs, named
from warmkiln_service.backends.blocks.forms import Form, contents, is_known
from warmkiln_service.backends.calls.contract import Contract, Sizes
from warmkiln_service.backends.calls.running import run_call
from warmkiln_service.backends.exporting import trace_of
from warmkiln_service.config.recipe import Recipe
from warmkiln_service.models.add_ons.lora.factors import RANK_MULTIPLE
from warmkiln_service.models.precision import named_tensors
from warmkiln_service.rewrites.graph import Trace, trace


@dataclass(frozen=True)
class WatchedCall:
    module: nn.Module  # on the meta device, at the types that its weights have
    form: Form
    sizes: Sizes
    dtypes: tuple[torch.dtype, ...]
    frees_sizes: bool
    takes_factors: bool


@dataclass(frozen=True)
class TracedCall:
    trace: Trace
    contract: Contract
    signature: Signature
    shape_range: ShapeRange | None
    dtypes: Mapping[str, torch.dtype]

    @property
    def digest(self) -> str:
        """Equal for two modules that run the same operators on the same weights' names."""
        graphs = (each.code for each in self.trace.program.graph_module.modules())
        contract = self.contract.model_dump_json()
        return key_digest({"code": "".join(graphs), "contract": contract})

    def build_spec(self, recipe: Recipe) -> BuildSpec:
        no_module: Any = None
        return BuildSpec(
            module=no_module,
            run=no_module,
            signature=self.signature,
            recipe=recipe,
            shape_range=self.shape_range,
            dtypes=self.dtypes,
            trace=self.trace,
        )


@dataclass
class _BoundRun:
    """Refuses a module whose call does more than a graph can hold."""

    form: Form
    results: Form = field(default_factory=tuple)

    def __call__(self, module: nn.Module, inputs: Tensors) -> Tensors:
        given = [*inputs.values(), *named_tensors(module).values()]
        versions = [each._version for each in given]
        state = _state_of(module)
        self.results, tensors = run_call(self.form, module, inputs)
        if versions != [each._version for each in given]:
            raise NotImplementedError("it writes into a tensor that it is given, or into a weight")
        if state != _state_of(module):
            raise NotImplementedError("it changes its own attributes when it is called")
        if not is_known(self.results):
            raise NotImplementedError("it gives more than tensors and numbers")
        # A plan's result must be neither an input nor another result.
        return named([each.clone(memory_format=torch.contiguous_format) for each in tensors])


def trace_call(call: WatchedCall) -> TracedCall:
    run = _BoundRun(call.form)
    sizes = {str(at): size for at, size in enumerate(call.sizes)}
    dtypes = dict(zip(sizes, call.dtypes, strict=True))
    least, most, guards = _free_sides(call) if call.frees_sizes else (call.sizes, call.sizes, "")
    lows, highs = (dict(zip(sizes, each, strict=True)) for each in (least, most))
    shape_range = ShapeRange(lows, highs, sizes)
    if call.takes_factors:
        shape_range = lora_inputs.with_factors(shape_range, call.module)
        dtypes |= {n: t.dtype for n, t in lora_inputs.example(call.module, RANK_MULTIPLE).items()}
    dtypes |= {name: each.dtype for name, each in named_tensors(call.module).items()}
    ranged = shape_range if shape_range.least != shape_range.most else None
    build_spec = BuildSpec(call.module, run, shape_range.traced, shape_range=ranged, dtypes=dtypes)
    exported = _checked(trace_of(build_spec))
    contract = Contract(results=run.results, least=least, most=most, guards=guards)
    return TracedCall(exported, contract, shape_range.traced, ranged, dtypes)


def _free_sides(call: WatchedCall) -> tuple[Sizes, Sizes, str]:
    """The least and the most of each side, and torch's guards. A side of 1 stays 1."""
    pairs = zip(call.sizes, call.dtypes, strict=True)
    inputs = named([torch.empty(size, dtype=dtype, device="meta") for size, dtype in pairs])
    sides = {
        name: {at: Dim.AUTO for at, side in enumerate(each.shape) if side > 1} or None
        for name, each in inputs.items()
    }
    exported = _checked(trace(call.module, _BoundRun(call.form), inputs, sides))
    nodes = exported.program.graph.find_nodes(op="placeholder")[-len(inputs) :]
    shapes = [node.meta["val"].shape for node in nodes]
    free = [side for shape in shapes for side in shape if _is_free(side)]
    if not free:
        return call.sizes, call.sizes, ""

    def bound(if_free: int) -> Sizes:
        tensors = zip(shapes, call.sizes, strict=True)
        return tuple(
            tuple(if_free if _is_free(side) else own for side, own in zip(*each, strict=True))
            for each in tensors
        )

    guards = free[0].node.shape_env.produce_guards_expression(free)
    return bound(2), bound(MAX_FREE_SIDE), guards or ""


def _is_free(side: Any) -> bool:
    return isinstance(side, torch.SymInt) and not side.node.expr.is_number


def _checked(exported: Trace) -> Trace:
    if exported.program.constants:
        raise NotImplementedError("it uses a tensor that is neither a weight nor an argument")
    return exported


def _state_of(module: nn.Module) -> Sequence[object]:
    def summary(value: object) -> object:
        form, tensors = contents(value)
        return form, list(map(id, tensors))

    usual = vars(nn.Module())
    return [
        (name, summary(each))
        for layer in module.modules()
        for name, each in vars(layer).items()
        if name not in usual
    ]
