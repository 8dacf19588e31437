"""A UNet's cross-attentions also attend to image prompts, whose keys and values are inputs.

So a plan holds nothing of an adapter, and a scale, which multiplies the values, is no part of it.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor, nn

from warmkiln_service.backends.base import Tensors
from warmkiln_service.models.add_ons.ip_adapter import attended

MAX_IMAGE_PROMPTS = 8
KEYS, VALUES = "image_keys", "image_values"  # [rows, prompts, tokens, all layers' channels]


def cross_attentions(unet: nn.Module) -> list[Any]:
    """In the order of an adapter's file: down, up, and then the middle."""
    return [each for path, each in unet.named_modules() if path.endswith(".attn2")]


@contextmanager
def attending(unet: nn.Module, inputs: Tensors) -> Iterator[None]:
    with ExitStack() as hooks:
        start = 0
        for layer in cross_attentions(unet) if KEYS in inputs else ():
            term = _ImageTerm(inputs, start, layer.inner_dim, layer.heads)
            hooks.enter_context(layer.to_q.register_forward_hook(term.keep))
            hooks.enter_context(layer.to_out[0].register_forward_pre_hook(term.add))
            start += layer.inner_dim
        yield


class _ImageTerm:
    def __init__(self, inputs: Tensors, start: int, width: int, heads: int) -> None:
        self._inputs = inputs
        self._place = (start, width)
        self._head = width // heads
        self._queries: list[Tensor] = []

    def keep(self, layer: nn.Module, given: object, queries: Tensor) -> None:
        self._queries.append(queries)

    def add(self, layer: nn.Module, given: tuple[Tensor]) -> Tensor:
        (total,) = given
        queries = self._queries.pop()
        keys, values = (self._inputs[name].narrow(3, *self._place) for name in (KEYS, VALUES))
        for at in range(keys.shape[1]):
            total = total + attended(queries, keys[:, at], values[:, at], self._head)
        return total
