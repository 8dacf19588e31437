"""Quantised files that cannot be used, and what is said of them."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from types import MappingProxyType

from warmkiln.errors import FailedPreconditionError, quoted

_FIX = "use this model's file in bf16, fp8, GGUF, NF4, or ComfyUI's int8 or NVFP4"
# By the endings of tensors' names. Nunchaku has GPTQ's too, so the order counts.
_FOREIGN: Mapping[str, tuple[str, ...]] = MappingProxyType(
    {
        "Nunchaku's SVDQuant": (".wscales", ".wcscales", ".wzeros", ".smooth_factor"),
        "GPTQ or AWQ": (".qweight", ".qzeros", ".g_idx"),
        "AWQ": (".pre_quant_scale", ".weight_zeros"),
        "quanto": (".weight._data", ".weight._scale"),
        "torchao": ("._weight_qdata", "._weight_scale"),
        "bitsandbytes' int8": (".SCB",),
        "compressed-tensors": (".weight_packed",),
        "HQQ": (".W_q",),
        "fp8 in square blocks": (".weight_scale_inv",),
    }
)


class UnusableError(Exception):
    """What is wrong with one layer or descriptor. It goes on from "which"."""


@contextmanager
def refusing(label: object, name: str) -> Iterator[None]:
    """Says which file, and what in it, an `UnusableError` is about."""
    try:
        yield
    except UnusableError as problem:
        message = f"{label} has {quoted(name, 160)}, which {problem}: {_FIX}"
        raise FailedPreconditionError(message) from None


def refuse_foreign(label: object, names: Iterable[str]) -> None:
    endings = tuple(ending for each in _FOREIGN.values() for ending in each)
    marked = [name for name in names if name.endswith(endings)]
    for kind, own in _FOREIGN.items():
        if name := next((each for each in marked if each.endswith(own)), None):
            raise FailedPreconditionError(
                f"{label} is quantised with {kind}, which warmkiln cannot read "
                f"(it has {quoted(name, 160)}): {_FIX}"
            )
