"""No engine is used or published until it has matched eager PyTorch on the real weights."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from warmkiln_service.backends.base import Runner, Signature, Tensors
from warmkiln_service.backends.blocks import BlockSpec, run_block
from warmkiln_service.config.recipe import Precision
from warmkiln_service.engines.keys.free_sizes import examples_for
from warmkiln_service.engines.keys.spec import EngineSpec
from warmkiln_service.engines.loading.rounding import RoundedToIntegers, RoundedToTf32
from warmkiln_service.engines.loading.tolerance import checked_error
from warmkiln_service.memory.block_engine import BlockEngine
from warmkiln_service.models.module_copies import filled
from warmkiln_service.models.weights import InnerWeights
from warmkiln_service.rewrites.fp8 import rounding_to_fp8

Rounding = Callable[[nn.Module], AbstractContextManager[Any]]
EagerModule = Callable[[Precision], AbstractContextManager[nn.Module]]


@dataclass(frozen=True)
class _Check:
    engine: Callable[[], Tensors]
    eager: Callable[[Precision, Rounding], Tensors]


def verify(spec: EngineSpec, eager: EagerModule, engine: Runner) -> float:
    """The engine's relative error. Runs modules, so call it on the device thread."""
    return max(_verify(spec, each) for each in _trials(spec, eager, engine))


def _trials(spec: EngineSpec, eager: EagerModule, engine: Runner) -> Iterator[_Check]:
    def in_eager(inputs: Tensors, precision: Precision, rounding: Rounding) -> Tensors:
        with eager(precision) as module, rounding(module):
            return spec.call.component.run_eager(module, precision, inputs)

    if isinstance(engine, BlockEngine):
        return _block_trials(spec, engine)
    return (_Check(partial(engine, each), partial(in_eager, each)) for each in _examples(spec))


def _examples(spec: EngineSpec) -> Iterator[Tensors]:
    bounds = [spec.shape_range.least, spec.shape_range.most] if spec.shape_range else []
    signatures = examples_for(spec.call) if spec.sizes else (spec.call.signature, *bounds)
    return (example_inputs(spec, each) for each in signatures)


def _block_trials(spec: EngineSpec, engine: BlockEngine) -> Iterator[_Check]:
    """Each plan runs at two sizes, with the weights of the first block that it serves."""
    generator = torch.Generator().manual_seed(0)
    device = spec.model.device
    weights = spec.placed.weights
    assert spec.blocks and weights

    def like(example: Tensor) -> Tensor:
        made = torch.randn(example.shape, generator=generator) if example.is_meta else example
        return made.to(device, example.dtype)

    def on_engine(block: BlockSpec, inputs: Tensors) -> Tensors:
        try:
            return _in_fp32(engine.blocks[block.paths[0]].run(block, inputs))
        finally:
            engine.end_call()

    def in_eager(
        block: BlockSpec, inputs: Tensors, precision: Precision, rounding: Rounding
    ) -> Tensors:
        own = InnerWeights(weights, block.paths[0])
        module = filled(
            own.meta_module, {name: own.stored(name, precision) for name in own.sources}
        )
        given = _in_fp32(inputs) if precision == "fp32" else inputs
        with rounding(module):
            return _in_fp32(run_block(block.arguments, module, given))

    for block in spec.blocks.planned:
        for example in block.examples:
            inputs = {name: like(each) for name, each in example.items()}
            yield _Check(partial(on_engine, block, inputs), partial(in_eager, block, inputs))


def _in_fp32(tensors: Tensors) -> Tensors:
    return {n: each.float() if each.is_floating_point() else each for n, each in tensors.items()}


def _verify(spec: EngineSpec, trial: _Check) -> float:
    expected = trial.eager("fp32", lambda module: true_fp32(spec.model.device))
    rounding = _rounding_of(spec)
    rounded = partial(trial.eager, spec.recipe.precision, rounding) if rounding else None
    return checked_error(spec.unnamed, expected, trial.engine, rounded)


def _rounding_of(spec: EngineSpec) -> Rounding | None:
    if (method := spec.recipe.quantization) == "fp8":
        return rounding_to_fp8
    if method:
        return lambda module: RoundedToIntegers(method)
    if spec.recipe.precision != "fp32":
        return nullcontext
    return (lambda module: RoundedToTf32()) if spec.model.device.type == "cuda" else None


def block_calls(spec: EngineSpec, engine: Runner) -> list[Callable[[], Tensors]]:
    """Of each plan, at the larger of the sizes that it is checked at."""
    assert isinstance(engine, BlockEngine)
    return [each.engine for each in _block_trials(spec, engine)][1::2]


def warm(spec: EngineSpec, engine: Runner) -> None:
    """Make an engine's slow first call. Call it on the device thread."""
    if isinstance(engine, BlockEngine):
        for trial in _block_trials(spec, engine):
            trial.engine()
        return
    for inputs in _examples(spec):
        engine(inputs)


@contextmanager
def true_fp32(device: torch.device) -> Iterator[None]:
    """PyTorch rounds a CUDA convolution's operands to TF32. Only the device thread convolves."""
    if device.type != "cuda":
        yield
        return
    convolutions = torch.backends.cudnn.conv  # type: ignore[attr-defined]
    usual = convolutions.fp32_precision
    convolutions.fp32_precision = "ieee"
    try:
        yield
    finally:
        convolutions.fp32_precision = usual


def example_inputs(spec: EngineSpec, signature: Signature | None = None) -> Tensors:
    generator = torch.Generator().manual_seed(0)
    config = spec.module.config

    def example(name: str, size: tuple[int, ...]) -> Tensor:
        if name == "input_ids":
            ids = torch.randint(config.vocab_size, size, generator=generator).float()
            # CLIP pools at the end mark.
            return ids.index_fill(
                1, torch.tensor(size[1] // 3), config.eos_token_id % config.vocab_size
            )
        if name == "attention_mask":
            return (torch.arange(size[1]) < size[1] // 2).float().expand(size)
        if name == "layer":
            return torch.full(size, float(config.num_hidden_layers))
        if name in ("img_ids", "txt_ids", "guidance"):
            return torch.randint(8, size, generator=generator).float()
        if name == "timestep_ratio" or (name == "timestep" and "img_ids" in spec.call.signature):
            return torch.rand(size, generator=generator)
        if name in ("timestep", "time_ids"):
            return torch.rand(size, generator=generator) * 999
        return torch.randn(size, generator=generator)

    inputs = {
        name: example(name, size) for name, size in (signature or spec.call.signature).items()
    }
    for name in spec.call.component.repeated if spec.call.shape.guided else ():
        inputs[name] = torch.cat([inputs[name].chunk(2)[0]] * 2)
    return {name: tensor.to(spec.model.device) for name, tensor in inputs.items()}
