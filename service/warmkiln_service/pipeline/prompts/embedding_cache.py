"""The embeddings of recent prompts. A negative prompt, above all, is the same time after time."""

import hashlib
import threading
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

from cachetools import LRUCache
from torch import Tensor
from torch.utils._pytree import tree_leaves

from warmkiln_service.backends.base import Tensors

T = TypeVar("T")
_PIECE_BYTES = 512 << 10  # the widest CLIP's. T5's results count as several.


def _digest(tensor: Tensor) -> Hashable:
    """Most prompts have no embeddings, and then their vectors are all zero."""
    values = tensor.cpu().contiguous().numpy()
    return values.shape, values.any() and hashlib.sha256(values.data).digest()


class EmbeddingCache:
    def __init__(self, pieces: int) -> None:
        def count(held: object) -> int:
            size = sum(each.nbytes for each in tree_leaves(held) if isinstance(each, Tensor))
            return min(pieces, -(-size // _PIECE_BYTES))

        self._held: LRUCache[Hashable, Any] = LRUCache(pieces, count)
        self._lock = threading.Lock()

    def get(self, encoder: str, inputs: Tensors, compute: Callable[[], Tensors]) -> Tensors:
        """`encoder` names the weights, and what runs them."""
        key = encoder, *map(_digest, inputs.values())
        return self.remembered(key, compute)

    def remembered(self, key: Hashable, compute: Callable[[], T]) -> T:
        with self._lock:
            found: T | None = self._held.get(key)
        if found is None:
            found = compute()
            with self._lock:
                self._held[key] = found
        return found
