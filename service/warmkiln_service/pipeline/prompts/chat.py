"""Prompts that a language model reads, inside a template. Their pipelines encode them."""

import functools
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from warmkiln_service.pipeline.prompts.language_calls import reading_only
from warmkiln_service.pipeline.prompts.reader import SharedTokenizer

_REMEMBERED_PROMPTS = 64
_MOST_TOKENS = 2048  # of a prompt that is not cut
_PIECE = 64  # a length that is free is rounded up to a multiple of this in an engine's key


@dataclass(frozen=True)
class ChatPrompt:
    # From the pipeline: how many of a prompt's own tokens it reads. None if it cuts nothing.
    room: Callable[[Any], int] | None
    padded_to: int = 0  # if the denoiser always gets so many. Otherwise padding is thrown away.
    finish: Callable[[Any], Any] = lambda encoded: encoded  # once for each prompt
    last_state: Callable[[Any], int] = lambda pipeline: -1  # the last hidden state that it reads
    reads_padding: bool = False  # although its length varies


class ChatPromptReader:
    """What `PromptReader` tells of a prompt, for these families."""

    most_skipped = 0

    def __init__(
        self, prompt: ChatPrompt, tokenizers: Mapping[str, SharedTokenizer], pipeline: Any
    ) -> None:
        self.is_fixed = bool(prompt.padded_to)
        self.piece_length = prompt.padded_to or _PIECE
        self._room = prompt.room(pipeline) if prompt.room else None
        self._tokenizer = tokenizers.get("tokenizer") or tokenizers["processor"].tokenizer
        self._count = functools.lru_cache(_REMEMBERED_PROMPTS)(
            functools.partial(tokens_in, self._tokenizer)
        )

    def count(self, text: str) -> int:
        return min(self._count(text), self._room or self._count(text))

    def padded_length(self, *texts: str) -> int:
        return self.piece_length * max(
            1, math.ceil(max(map(self.count, texts)) / self.piece_length)
        )

    def capacity(self, padded_length: int) -> int:
        return max(padded_length, _MOST_TOKENS)

    def cuts(self, text: str) -> Iterator[str]:
        if self.count(text) < self._count(text):
            yield f"it reads only the first {self._room} of its {self._count(text)} tokens"


def tokens_in(tokenizer: Any, text: str) -> int:
    return len(tokenizer(text, add_special_tokens=False, verbose=False).input_ids)


def chat_tokens(tokenizer: Any, **options: bool) -> int:
    """Those that its template puts around a user's message."""
    empty = [{"role": "user", "content": ""}]
    text = tokenizer.apply_chat_template(
        empty, tokenize=False, add_generation_prompt=True, **options
    )
    return tokens_in(tokenizer, text)


def encode_on_device(
    pipeline: Any,
    prompt: ChatPrompt,
    with_encoder: Callable[[Callable[[Any], Any]], Any],
    remembered: Callable[[Any, Callable[[], Any]], Any],
) -> Callable[..., Any]:
    """A pipeline's `encode_prompt`, run whole beside the encoder, which it may hook into."""
    kind = type(pipeline)
    own = dict(vars(pipeline))

    def encode(**keywords: Any) -> Any:
        def work(encoder: Any) -> Any:
            beside = object.__new__(kind)
            if encoder:
                reads_padding = prompt.reads_padding or bool(prompt.padded_to)
                encoder = reading_only(encoder, prompt.last_state(pipeline), reads_padding)
            vars(beside).update(own, text_encoder=encoder)
            return prompt.finish(beside.encode_prompt(**keywords))

        if keywords.get("prompt_embeds") is not None:
            return work(None)
        if keywords.get("image") is not None:
            return with_encoder(work)
        return remembered((kind, repr(keywords)), lambda: with_encoder(work))

    return encode
