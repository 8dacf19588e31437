"""Prompts of any length. CLIP reads 75 tokens at a time, so a longer one is encoded in pieces."""

import math
import threading
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from warmkiln_service.backends.base import Tensors
from warmkiln_service.pipeline.components import Component

Tokens = tuple[tuple[int, ...], ...]  # as each of the model's tokenizers reads the prompt
Encode = Callable[[Component, Tensors], Tensors]


class PromptReader:
    def __init__(self, text_encoders: Mapping[str, Component], parts: Mapping[str, Any]) -> None:
        self._encoders = [
            (component, parts[tokenizer], parts[component.part].config)
            for tokenizer, component in text_encoders.items()
        ]
        self._lock = threading.Lock()  # a tokenizer changes its own settings as it is called
        self.piece_length: int = min(
            min(tokenizer.model_max_length, config.max_position_embeddings)
            for _, tokenizer, config in self._encoders
        )
        self._room: int = self.piece_length - 2
        self._marks = [
            (tokenizer.bos_token_id, tokenizer.eos_token_id, tokenizer.pad_token_id)
            for _, tokenizer, _ in self._encoders
        ]

    def tokenize(self, text: str) -> Tokens:
        if not text:
            return ((),) * len(self._encoders)
        with self._lock:
            return tuple(
                tuple(tokenizer(text, add_special_tokens=False, verbose=False).input_ids)
                for _, tokenizer, _ in self._encoders
            )

    def padded_length(self, *prompts: Tokens) -> int:
        return self.piece_length * max(1, math.ceil(max(map(token_count, prompts)) / self._room))

    def capacity(self, padded_length: int) -> int:
        return padded_length // self.piece_length * self._room

    def embed(self, encode: Encode, prompt: Tokens, padded_length: int) -> dict[str, Tensor]:
        """A pipeline's arguments for a prompt. For up to 75 tokens, what diffusers computes."""
        results = []
        for (component, _, config), marks, ids in zip(
            self._encoders, self._marks, prompt, strict=True
        ):
            starts = range(0, self.capacity(padded_length), self._room)
            pieces = (self._piece(ids[at : at + self._room], marks, config) for at in starts)
            results.append([encode(component, piece) for piece in pieces])
        joined = [torch.cat([piece["output"] for piece in pieces], 1) for pieces in results]
        pooled = {"pooled_prompt_embeds": results[-1][0]["pooled"]} if len(results) > 1 else {}
        return {"prompt_embeds": torch.cat(joined, -1), **pooled}

    def _piece(self, ids: tuple[int, ...], marks: tuple[int, int, int], config: Any) -> Tensors:
        (start, end, filler), spare = marks, self._room - len(ids)
        rows = {"input_ids": [start, *ids, end, *[filler] * spare]}
        if getattr(config, "use_attention_mask", False):
            rows["attention_mask"] = [1] * (len(ids) + 2) + [0] * spare
        return {name: torch.tensor([row], dtype=torch.float32) for name, row in rows.items()}


def token_count(prompt: Tokens) -> int:
    return max(map(len, prompt))
