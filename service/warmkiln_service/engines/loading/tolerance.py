"""How far an engine's result may be from eager PyTorch's."""

from collections.abc import Callable

import torch

from warmkiln.errors import BuildFailedError
from warmkiln_service.backends.base import Tensors

TOLERANCE = 1e-3


def checked_error(
    name: str,
    expected: Tensors,
    engine: Callable[[], Tensors],
    rounded: Callable[[], Tensors] | None,
) -> float:
    """The relative error, or raises. `rounded` is eager PyTorch with the engine's rounding."""
    if not all(each.isfinite().all() for each in expected.values()):
        raise BuildFailedError(f"{name} gives NaN or infinity in eager: check the model's weights")
    actual = engine()
    if any(key not in actual or actual[key].shape != each.shape for key, each in expected.items()):
        raise BuildFailedError(f"the engine for {name} gives a result of the wrong shape")
    error = _error(actual, expected)
    allowed = TOLERANCE
    # A narrower engine may have twice the error that eager PyTorch has with the same rounding.
    if error > allowed and rounded:
        allowed = 2 * _error(rounded(), expected)
    if not error <= allowed:  # NaN fails too
        raise BuildFailedError(
            f"the engine for {name} differs from eager PyTorch by {error:.1e}, "
            f"and {allowed:.1e} is allowed, so it is not used"
        )
    return error


def _error(actual: Tensors, expected: Tensors) -> float:
    """That of the worst output."""
    errors = [
        (actual[name] - each).norm() / each.norm().clamp(min=1e-30)
        for name, each in expected.items()
    ]
    return float(torch.stack(errors).max())
