"""A request's two prompts: how each is read, its embeddings, and its length."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from warmkiln.errors import (
    FailedPreconditionError,
    InvalidArgumentError,
    NotFoundError,
    WarmkilnError,
    quoted,
)
from warmkiln.v1 import inference_pb2 as pb
from warmkiln_service.models.add_ons import mentions, textual_inversion
from warmkiln_service.models.add_ons.lora.bundles import Bundles
from warmkiln_service.models.add_ons.mentions import Mention, NameIndex
from warmkiln_service.models.add_ons.textual_inversion import Embedding, EmbeddingLibrary
from warmkiln_service.models.formats import tensor_files
from warmkiln_service.pipeline.model import Model
from warmkiln_service.pipeline.prompts import syntax
from warmkiln_service.pipeline.prompts.pieces import Phrase, Prompt
from warmkiln_service.pipeline.prompts.reader import PromptReader
from warmkiln_service.pipeline.prompts.syntax import Span
from warmkiln_service.rpc.requests import references
from warmkiln_service.rpc.requests.checks import choice

_IS_A1111: Mapping[int, bool | None] = {
    pb.PROMPT_SYNTAX_UNSPECIFIED: None,
    pb.PROMPT_SYNTAX_A1111: True,
    pb.PROMPT_SYNTAX_LITERAL: False,
}


@dataclass(frozen=True)
class PromptParser:
    model: Model
    syntax: int
    library: EmbeddingLibrary
    most_tokens: int
    warnings: list[str]
    bundled: Bundles  # in the request's LoRAs. They come before the library's of the same names.

    @cached_property
    def _bundled_names(self) -> dict[str, str]:
        """By their spellings. Each was a file before it was bundled."""
        ends = "", *tensor_files.ENDINGS
        spelt = {name + end: name for end in ends[::-1] for name in self.bundled}
        return {mentions.folded(text): name for text, name in spelt.items()} | spelt

    @cached_property
    def _indexes(self) -> tuple[NameIndex, NameIndex]:
        return NameIndex(self._bundled_names), self.library.index()

    @cached_property
    def _looked_up(self) -> dict[tuple[str, Mention], Embedding | None]:
        """A prompt may repeat a name thousands of times."""
        return {}

    def read(self, prompt: str, negative: str) -> tuple[tuple[Prompt, Prompt] | None, int]:
        """Both, unless they are plain text, and their padded length."""
        texts = {"prompt": prompt, "negative_prompt": negative}
        first, second = (self._parsed(field, text) for field, text in texts.items())
        is_plain = (first, second) == (Prompt.literal(prompt), Prompt.literal(negative))
        given: tuple[Any, ...] = (prompt, negative) if is_plain else (first, second)
        for field, each in zip(texts, given, strict=True):
            references.check_prompt(self.model, field, texts[field])
            self._check_tokens(field, each)
        return None if is_plain else (first, second), self.model.prompts.padded_length(*given)

    def _parsed(self, field: str, text: str) -> Prompt:
        is_a1111 = self._is_a1111(field, text)
        with _about(field):
            sections = syntax.parse(text) if is_a1111 else ((Span(text),),)
            phrases = (
                tuple(each for span in section for each in self._phrases(field, span))
                for section in sections
            )
            return Prompt(tuple(phrases), is_a1111)

    def _is_a1111(self, field: str, text: str) -> bool:
        model = self.model
        asked = choice("prompt_syntax", self.syntax, _IS_A1111)
        if isinstance(model.prompts, PromptReader) and not model.prompts.is_fixed:
            return syntax.has_marks(text) if asked is None else asked
        if asked:
            raise InvalidArgumentError(
                f"a {model.family.name} model takes no weights: leave prompt_syntax unset",
                field="prompt_syntax",
            )
        if asked is None and syntax.has_marks(text):
            self.warnings.append(
                f"{field} seems to have weights, escaped brackets or BREAK, which {model.name} "
                "reads as plain text"
            )
        return False

    def _phrases(self, field: str, span: Span) -> Iterator[Phrase]:
        text: list[str] = []
        for each in mentions.split(span.text, self._indexes):
            if isinstance(each, Mention) and (embedding := self._embedding(field, each)):
                yield from (Phrase("".join(text), span.weight), Phrase(embedding, span.weight))
                text = []
            else:
                text.append(each.text if isinstance(each, Mention) else each)
        yield Phrase("".join(text), span.weight)

    def _embedding(self, field: str, mention: Mention) -> Embedding | None:
        if (field, mention) not in self._looked_up:
            found = self._look_up(mention)
            if isinstance(found, str) and mention.is_explicit:
                raise FailedPreconditionError(f"{found}: leave it out")
            if isinstance(found, str):
                self.warnings.append(f"{found}, so {field} has its name as plain text")
            self._looked_up[field, mention] = None if isinstance(found, str) else found
        return self._looked_up[field, mention]

    def _look_up(self, mention: Mention) -> Embedding | str:
        """Or why there is none. A bare name may be an ordinary word, as it is in AUTOMATIC1111."""
        name = mention.name
        model = self.model
        prompts = self.model.prompts
        own = self._bundled_names.get(name) or self._bundled_names.get(mentions.folded(name))
        if mention.is_joined:
            return f"the embedding {quoted(name)} is only inside a longer name"
        if not (isinstance(prompts, PromptReader) and prompts.for_embeddings):
            what = "a LoRA's embedding" if own else "an embedding's name"
            return f"{quoted(name)} is {what}, and {model.name} takes no embeddings"
        try:
            found = (
                textual_inversion.bundled(own, self.bundled[own]) if own else self.library.get(name)
            )
        except (NotFoundError, FailedPreconditionError) as error:
            if own or mention.is_explicit:
                raise
            is_gone = type(error) is NotFoundError
            return f"the file of the embedding {quoted(name)} has gone" if is_gone else str(error)
        if prompts.fits(found):
            return found
        return (
            f"the embedding {quoted(found.name)} is for another architecture than that of "
            f"{model.name}"
        )

    def _check_tokens(self, field: str, prompt: Any) -> None:
        name = self.model.name
        prompts = self.model.prompts
        self.warnings.extend(f"{field} is too long for {name}: {c}" for c in prompts.cuts(prompt))
        if prompts.is_fixed:
            return
        room = prompts.capacity(max(prompts.piece_length, self.most_tokens))
        if prompts.count(prompt) > room:
            is_broken = isinstance(prompt, Prompt) and prompt.sections[1:]
            note = ", as a BREAK fills its piece" if is_broken else ""
            raise InvalidArgumentError(
                f"{field} has {prompts.count(prompt)} tokens{note}: shorten it to {room}",
                field=field,
            )


@contextmanager
def _about(field: str) -> Iterator[None]:
    try:
        yield
    except WarmkilnError as error:
        raise type(error)(f"{field}: {error}", field=field) from error
