"""No engine is used or published until it has matched eager PyTorch on the real weights."""

import torch
from torch import Tensor

from warmkiln.errors import BuildFailedError
from warmkiln_service.backends.base import Runner
from warmkiln_service.engines.keys import Need

TOLERANCE = 1e-3


def eager_runner(need: Need) -> Runner:
    return lambda inputs: need.call.component.run(need.module, inputs)


def verify(need: Need, engine: Runner) -> float:
    """The engine's relative error. Runs modules, so call it on the executor."""
    generator = torch.Generator().manual_seed(0)

    def example(name: str, size: tuple[int, ...]) -> Tensor:
        if name == "timestep":
            return torch.rand(size, generator=generator) * 999
        return torch.randn(size, generator=generator)

    signature, device = need.call.signature, need.model.device
    inputs = {name: example(name, size).to(device) for name, size in signature.items()}
    expected = eager_runner(need)(inputs)
    if not expected.isfinite().all():
        raise BuildFailedError(f"{need} gives NaN or infinity in eager: check the model's weights")
    actual = engine(inputs)
    if actual.shape != expected.shape:
        raise BuildFailedError(f"the engine for {need} gives a result of the wrong shape")
    error = float((actual - expected).norm() / expected.norm().clamp(min=1e-30))
    if not error <= TOLERANCE:  # NaN fails too
        raise BuildFailedError(
            f"the engine for {need} differs from eager PyTorch by {error:.1e}, "
            f"and {TOLERANCE:g} is allowed, so it is not used"
        )
    return error
