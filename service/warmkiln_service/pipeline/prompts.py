"""Prompts of any length. CLIP reads 75 tokens at a time, so a longer one is encoded in pieces."""

import math
import threading
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

Tokens = tuple[int, ...]


class PromptReader:
    def __init__(self, tokenizer: Any, text_config: Any) -> None:
        self._tokenizer = tokenizer
        self._lock = threading.Lock()  # a tokenizer changes its own settings as it is called
        self._masks_padding = getattr(text_config, "use_attention_mask", False)
        self._start, self._end = tokenizer.bos_token_id, tokenizer.eos_token_id
        self._padding = tokenizer.pad_token_id
        self.piece_length: int = min(
            tokenizer.model_max_length, text_config.max_position_embeddings
        )
        self._room: int = self.piece_length - 2

    def tokenize(self, text: str) -> Tokens:
        with self._lock:
            return tuple(self._tokenizer(text, add_special_tokens=False, verbose=False).input_ids)

    def padded_length(self, *prompts: Tokens) -> int:
        return self.piece_length * max(1, math.ceil(max(map(len, prompts)) / self._room))

    def capacity(self, padded_length: int) -> int:
        return padded_length // self.piece_length * self._room

    def embed(self, text_encoder: Any, prompt: Tokens, padded_length: int) -> Tensor:
        """For up to 75 tokens, exactly what diffusers computes."""
        starts = range(0, self.capacity(padded_length), self._room)
        pieces = [[self._start, *prompt[at : at + self._room], self._end] for at in starts]
        ids = self._pad(pieces, self._padding)
        mask = self._pad([[1] * len(piece) for piece in pieces], 0)
        device = text_encoder.device
        embeddings: Tensor = text_encoder(
            ids.to(device), attention_mask=mask.to(device) if self._masks_padding else None
        )[0]
        return embeddings.reshape(1, padded_length, -1)

    def _pad(self, rows: Sequence[list[int]], filler: int) -> Tensor:
        return torch.tensor([row + [filler] * (self.piece_length - len(row)) for row in rows])
