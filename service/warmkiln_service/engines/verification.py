"""No engine is used or published until it has matched eager PyTorch on the real weights."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from warmkiln.errors import BuildFailedError
from warmkiln_service.backends.base import Runner, Signature, Tensors
from warmkiln_service.engines.keys import Need
from warmkiln_service.recipe import Precision
from warmkiln_service.rewrites.int8 import RoundedToInt8

TOLERANCE = 1e-3
_TF32_DROPPED_BITS = 13

EagerModule = Callable[[Precision], AbstractContextManager[nn.Module]]


def verify(need: Need, eager: EagerModule, engine: Runner, is_quantized: bool) -> float:
    """The engine's relative error. Runs modules, so call it on the executor."""
    return max(_verify(need, eager, engine, is_quantized, each) for each in _examples(need))


def _examples(need: Need) -> Iterator[Tensors]:
    bounds = [need.span.least, need.span.most] if need.span else []
    return (example_inputs(need, signature) for signature in (need.call.signature, *bounds))


def _verify(
    need: Need, eager: EagerModule, engine: Runner, is_quantized: bool, inputs: Tensors
) -> float:
    def in_eager(precision: Precision, rounding: AbstractContextManager[Any]) -> Tensors:
        with eager(precision) as module, rounding:
            return need.call.component.run_eager(module, precision, inputs)

    expected = in_eager("fp32", true_fp32(need.model.device))
    if not all(each.isfinite().all() for each in expected.values()):
        raise BuildFailedError(f"{need} gives NaN or infinity in eager: check the model's weights")
    actual = engine(inputs)
    if any(
        name not in actual or actual[name].shape != each.shape for name, each in expected.items()
    ):
        raise BuildFailedError(f"the engine for {need} gives a result of the wrong shape")
    error, allowed = _error(actual, expected), TOLERANCE
    # A narrower engine may have twice the error that eager PyTorch has with the same rounding.
    if error > allowed and (rounding := _rounding_of(need, is_quantized)):
        allowed = 2 * _error(in_eager(need.recipe.precision, rounding), expected)
    if not error <= allowed:  # NaN fails too
        raise BuildFailedError(
            f"the engine for {need} differs from eager PyTorch by {error:.1e}, "
            f"and {allowed:.1e} is allowed, so it is not used"
        )
    return error


def _rounding_of(need: Need, is_quantized: bool) -> AbstractContextManager[Any] | None:
    if is_quantized and need.recipe.quantization:
        return RoundedToInt8(need.recipe.quantization)
    if need.recipe.precision != "fp32":
        return nullcontext()
    return RoundedToTf32() if need.model.device.type == "cuda" else None


class RoundedToTf32(TorchFunctionMode):
    """cuDNN may round a convolution's operands in an engine's layout and not in eager's."""

    def __torch_function__(
        self, function: Any, types: object, given: Any = (), keywords: Any = None
    ) -> Any:
        if function is F.conv2d:
            half, kept = 1 << _TF32_DROPPED_BITS - 1, -1 << _TF32_DROPPED_BITS
            rounded = ((each.view(torch.int32) + half) & kept for each in given[:2])
            given = *(each.view(torch.float32) for each in rounded), *given[2:]
        return function(*given, **keywords or {})


def warm(need: Need, engine: Runner) -> None:
    """Make an engine's slow first call. Call it on the executor."""
    for inputs in _examples(need):
        engine(inputs)


@contextmanager
def true_fp32(device: torch.device) -> Iterator[None]:
    """PyTorch rounds a CUDA convolution's operands to TF32. Only the executor convolves."""
    if device.type != "cuda":
        yield
        return
    convolutions = torch.backends.cudnn.conv  # type: ignore[attr-defined]
    usual, convolutions.fp32_precision = convolutions.fp32_precision, "ieee"
    try:
        yield
    finally:
        convolutions.fp32_precision = usual


def example_inputs(need: Need, signature: Signature | None = None) -> Tensors:
    generator, config = torch.Generator().manual_seed(0), need.module.config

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
        if name == "timestep_ratio" or (name == "timestep" and "img_ids" in need.call.signature):
            return torch.rand(size, generator=generator)
        if name in ("timestep", "time_ids"):
            return torch.rand(size, generator=generator) * 999
        return torch.randn(size, generator=generator)

    inputs = {
        name: example(name, size) for name, size in (signature or need.call.signature).items()
    }
    for name in need.call.component.repeated if need.call.shape.guided else ():
        inputs[name] = torch.cat([inputs[name].chunk(2)[0]] * 2)
    return {name: tensor.to(need.model.device) for name, tensor in inputs.items()}


def _error(actual: Tensors, expected: Tensors) -> float:
    """That of the worst output."""
    errors = [
        (actual[name] - each).norm() / each.norm().clamp(min=1e-30)
        for name, each in expected.items()
    ]
    return float(torch.stack(errors).max())
