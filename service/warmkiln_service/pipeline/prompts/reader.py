"""Prompts of any length. CLIP reads 75 tokens at a time, so a longer one is encoded in pieces."""

import functools
import inspect
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from transformers import PreTrainedTokenizerBase, ProcessorMixin

from warmkiln_service.backends.base import Tensors
from warmkiln_service.models.add_ons.textual_inversion import Embedding
from warmkiln_service.pipeline.components import Component
from warmkiln_service.pipeline.components.encoders import IS_VECTOR, VECTORS
from warmkiln_service.pipeline.prompts.pieces import Piece, Prompt, emphasised, in_pieces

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
    takes_vectors: bool = False  # of embeddings, as further inputs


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
        self._end = tokenizer.eos_token_id
        self._filler = tokenizer.pad_token_id
        self.room = self.length - len(self._start) - 1

    def pieces(self, prompt: Prompt) -> list[Piece]:
        def tokenize(text: str) -> list[int]:
            return list(self.tokenizer(text, add_special_tokens=False, verbose=False).input_ids)

        return in_pieces(prompt, tokenize, self.reader.component.name, self.room)

    def count(self, pieces: Sequence[Piece]) -> int:
        """With the room that is left in all but the last."""
        return (len(pieces) - 1) * self.room + max(len(pieces[-1]), len(pieces) > 1)

    def encode(self, encode: Encode, piece: Piece, clip_skip: int) -> Tensors:
        result = encode(self.reader.component, self._inputs(piece, clip_skip))
        if all(each.weight == 1 for each in piece):
            return result
        weights = torch.ones(self.length)
        weights.narrow(0, len(self._start), len(piece))[:] = torch.tensor([t.weight for t in piece])
        return {**result, "output": emphasised(result["output"], weights)}

    def _inputs(self, piece: Piece, clip_skip: int) -> Tensors:
        tokens = [*self._start, *(each.id for each in piece), self._end]
        spare = self.room - len(piece)
        rows: dict[str, object] = {"input_ids": [tokens + [self._filler] * spare]}
        if self.reader.masked or getattr(self.config, "use_attention_mask", False):
            rows["attention_mask"] = [[1] * len(tokens) + [0] * spare]
        if self.reader.layer is not None:
            rows["layer"] = [self.config.num_hidden_layers - self.reader.layer - clip_skip]
        inputs = {name: torch.tensor(row, dtype=torch.float32) for name, row in rows.items()}
        if self.reader.takes_vectors:
            inputs[VECTORS] = torch.zeros(1, self.length, self.config.hidden_size)
            inputs[IS_VECTOR] = torch.zeros(1, self.length, 1)
        for at, token in enumerate(piece, len(self._start)):
            if token.vector is not None:
                inputs[VECTORS][0, at] = token.vector
                inputs[IS_VECTOR][0, at] = 1
        return inputs


class PromptReader:
    def __init__(
        self, readers: Sequence[PromptEncoder], parts: Mapping[str, Any], fixed: int
    ) -> None:
        """`fixed` is the prompt's padded length, for a denoiser that takes only one, or else 0."""
        self._bound = [_Bound(each, parts) for each in readers if each.component.part in parts]
        self.is_fixed = bool(fixed)
        self.for_embeddings = {each.component.name for each in readers if each.takes_vectors}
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

    def _tokenize(self, prompt: str | Prompt) -> list[list[Piece]]:
        """As each of the model's tokenizers reads it."""
        parsed = Prompt.literal(prompt) if isinstance(prompt, str) else prompt
        return [each.pieces(parsed) for each in self._bound]

    def count(self, prompt: str | Prompt) -> int:
        return max(map(_Bound.count, self._bound, self.tokenize(prompt)), default=0)

    def padded_length(self, *prompts: str | Prompt) -> int:
        if self.is_fixed:
            return self.piece_length
        return self.piece_length * max(len(each) for p in prompts for each in self.tokenize(p))

    def fits(self, embedding: Embedding) -> bool:
        """A refiner lacks the first encoder."""
        own = {each.reader.component.name: each.config.hidden_size for each in self._bound}
        widths = {name: each.shape[1] for name, each in embedding.vectors.items()}
        return widths.keys() == self.for_embeddings and own.items() <= widths.items()

    def capacity(self, padded_length: int) -> int:
        return padded_length // self.piece_length * self._bound[0].room

    def cuts(self, prompt: str | Prompt) -> Iterator[str]:
        """What a family with a fixed length leaves out."""
        for each, pieces in zip(self._bound, self.tokenize(prompt), strict=True):
            if self.is_fixed and pieces[1:]:
                name = each.reader.component.name
                count = each.count(pieces)
                yield f"its {name} reads only the first {each.room} of its {count} tokens"

    def encode(
        self, encode: Encode, prompt: str | Prompt, padded_length: int, clip_skip: int
    ) -> Encoded:
        """For up to 75 tokens, what diffusers computes. The first piece gives the pooled vector."""
        results = {}
        count = padded_length // self.piece_length
        for each, pieces in zip(self._bound, self.tokenize(prompt), strict=True):
            encoded = [each.encode(encode, p, clip_skip) for p in [*pieces, *[()] * count][:count]]
            joined = torch.cat([piece["output"] for piece in encoded], 1)
            results[each.reader.component.name] = {**encoded[0], "output": joined}
        return results
