"""Prompts of any length. CLIP reads 75 tokens at a time, so a longer one is encoded in pieces."""

import functools
import inspect
import math
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from transformers import PreTrainedTokenizerBase, ProcessorMixin

from warmkiln_service.backends.base import Tensors
from warmkiln_service.pipeline.components import Component

Encode = Callable[[Component, Tensors], Tensors]
Encoded = Mapping[str, Tensors]  # by the component's name
_REMEMBERED_PROMPTS = 64


@dataclass(frozen=True)
class PromptEncoder:
    """A tokenizer and its encoder."""

    tokenizer: str
    component: Component
    length: int = 0  # tokens read at once, if the tokenizer does not say
    layer: int | None = None  # the output, counted back from the last; None if it has no choice
    masked: bool = False


class SharedTokenizer:
    """A tokenizer changes its own settings as it is called, so threads take turns."""

    def __init__(self, tokenizer: Any, lock: "threading.Lock | None" = None) -> None:
        """It may be a processor, which holds a tokenizer."""
        self._tokenizer = tokenizer
        self._lock = lock or threading.Lock()

    def __call__(self, *arguments: object, **keywords: object) -> Any:
        return self._locked(self._tokenizer, *arguments, **keywords)

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._tokenizer, name)
        if isinstance(found, PreTrainedTokenizerBase):
            return SharedTokenizer(found, self._lock)
        return functools.partial(self._locked, found) if inspect.ismethod(found) else found

    def _locked(self, work: Callable[..., Any], /, *arguments: object, **keywords: object) -> Any:
        with self._lock:
            return work(*arguments, **keywords)


def shared_tokenizers(parts: Mapping[str, Any]) -> dict[str, SharedTokenizer]:
    kinds = PreTrainedTokenizerBase, ProcessorMixin
    return {name: SharedTokenizer(each) for name, each in parts.items() if isinstance(each, kinds)}


class _Bound:
    def __init__(self, reader: PromptEncoder, parts: Mapping[str, Any]) -> None:
        self.reader = reader
        self.tokenizer = tokenizer = parts[reader.tokenizer]
        self.config = parts[reader.component.part].config
        self.length: int = reader.length or min(
            tokenizer.model_max_length, self.config.max_position_embeddings
        )
        self._start = [] if reader.length else [tokenizer.bos_token_id]  # T5 has none
        self._end, self._filler = tokenizer.eos_token_id, tokenizer.pad_token_id
        self.room = self.length - len(self._start) - 1

    def piece(self, ids: Sequence[int], clip_skip: int) -> Tensors:
        tokens, spare = [*self._start, *ids, self._end], self.room - len(ids)
        rows: dict[str, object] = {"input_ids": [tokens + [self._filler] * spare]}
        if self.reader.masked or getattr(self.config, "use_attention_mask", False):
            rows["attention_mask"] = [[1] * len(tokens) + [0] * spare]
        if self.reader.layer is not None:
            rows["layer"] = [self.config.num_hidden_layers - self.reader.layer - clip_skip]
        return {name: torch.tensor(row, dtype=torch.float32) for name, row in rows.items()}


class PromptReader:
    def __init__(
        self, readers: Sequence[PromptEncoder], parts: Mapping[str, Any], fixed: int
    ) -> None:
        """`fixed` is the prompt's padded length, for a denoiser that takes only one, or else 0."""
        self._bound = [_Bound(each, parts) for each in readers if each.component.part in parts]
        self.is_fixed = bool(fixed)
        self.piece_length = fixed or self._bound[0].length
        self.tokenize = functools.lru_cache(_REMEMBERED_PROMPTS)(self._tokenize)
        self.most_skipped: int = min(
            (
                each.config.num_hidden_layers - each.reader.layer
                for each in self._bound
                if each.reader.layer is not None
            ),
            default=0,
        )

    def _tokenize(self, text: str) -> tuple[tuple[int, ...], ...]:
        """As each of the model's tokenizers reads it."""
        return tuple(
            tuple(each.tokenizer(text, add_special_tokens=False, verbose=False).input_ids)
            for each in self._bound
        )

    def count(self, text: str) -> int:
        return max(map(len, self.tokenize(text)), default=0)

    def padded_length(self, *texts: str) -> int:
        if self.is_fixed:
            return self.piece_length
        return self.piece_length * max(
            1, math.ceil(max(map(self.count, texts)) / self._bound[0].room)
        )

    def capacity(self, padded_length: int) -> int:
        return padded_length // self.piece_length * self._bound[0].room

    def cuts(self, text: str) -> Iterator[str]:
        """What a family with a fixed length leaves out."""
        for each, ids in zip(self._bound, self.tokenize(text), strict=True):
            if self.is_fixed and len(ids) > each.room:
                name = each.reader.component.name
                yield f"its {name} reads only the first {each.room} of its {len(ids)} tokens"

    def encode(self, encode: Encode, text: str, padded_length: int, clip_skip: int) -> Encoded:
        """For up to 75 tokens, what diffusers computes. The first piece gives the pooled vector."""
        results = {}
        for each, ids in zip(self._bound, self.tokenize(text), strict=True):
            starts = (piece * each.room for piece in range(padded_length // self.piece_length))
            inputs = (each.piece(ids[at : at + each.room], clip_skip) for at in starts)
            pieces = [encode(each.reader.component, given) for given in inputs]
            joined = torch.cat([piece["output"] for piece in pieces], 1)
            results[each.reader.component.name] = {**pieces[0], "output": joined}
        return results
