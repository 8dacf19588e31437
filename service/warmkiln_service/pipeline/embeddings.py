"""The embeddings of recent prompts. A negative prompt, above all, is the same time after time."""

import threading
from collections.abc import Callable, Hashable

from cachetools import LRUCache

from warmkiln_service.backends.base import Tensors

_PIECE_BYTES = 512 << 10  # the widest CLIP's. T5's results count as several.


class EmbeddingCache:
    def __init__(self, pieces: int) -> None:
        def count(held: Tensors) -> int:
            return min(pieces, -(-sum(each.nbytes for each in held.values()) // _PIECE_BYTES))

        self._held: LRUCache[Hashable, Tensors] = LRUCache(pieces, count)
        self._lock = threading.Lock()

    def get(self, encoder: str, inputs: Tensors, compute: Callable[[], Tensors]) -> Tensors:
        """`encoder` names the weights, and what runs them."""
        key = encoder, *(tensor.cpu().numpy().tobytes() for tensor in inputs.values())
        with self._lock:
            found = self._held.get(key)
        if found is None:
            found = compute()
            with self._lock:
                self._held[key] = found
        return found
