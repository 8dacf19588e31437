"""Where a model that has no configs gets each tokenizer."""

import json
import re
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from gguf import TokenType

from warmkiln.errors import FailedPreconditionError, NotFoundError, quoted
from warmkiln_hosting.error_text import gist
from warmkiln_service.models.formats import folder
from warmkiln_service.models.formats.gguf_files import GgufFile
from warmkiln_service.models.formats.single_file import SingleFile
from warmkiln_service.models.mapped import Stored
from warmkiln_service.models.sources.source import Source
from warmkiln_service.pipeline.architectures import tokenizers
from warmkiln_service.pipeline.architectures.text_encoders import TEKKEN
from warmkiln_service.pipeline.architectures.tokenizers import PublishedTokenizer

_CONFIG_FILE = "tokenizer_config.json"


@dataclass(frozen=True)
class TokenizerSources:
    locate: Callable[[str], Source]
    tokenizer_dir: Path | None

    def given(self, source: str, part: str) -> Source:
        """A whole model's folder stands for its tokenizer."""
        found = self.locate(source)
        if found.path.is_file():
            raise FailedPreconditionError(f"its {part} is a file: give the folder that it is in")
        return found.part(part) if (found.path / folder.INDEX_FILE).exists() else found

    def find(
        self, published: PublishedTokenizer, part: str, given: str, encoder: SingleFile
    ) -> Source:
        """The first of: the setting, the encoder's file, `tokenizer_dir` and the hub."""
        if given:
            found = self.given(given, part)
        elif texts := _held_by(encoder, published):
            return Source(encoder.path, mutable=False, texts=texts, options=published.options)
        else:
            found = self._in_the_folder(published) or self._on_the_hub(published, part)
        place = found.fetched(with_weights=False)
        return replace(found, options=_options_for(place, published, part))

    def _in_the_folder(self, published: PublishedTokenizer) -> Source | None:
        names = published.name, published.repository.rpartition("/")[2], published.repository
        for name in names if self.tokenizer_dir else ():
            if (place := Path(self.tokenizer_dir or "", name)).is_dir():
                inner = place / published.subfolder
                return Source(inner if inner.is_dir() else place, mutable=True)
        return None

    def _on_the_hub(self, published: PublishedTokenizer, part: str) -> Source:
        try:
            found = self.locate(published.repository).part(published.subfolder)
            found.fetched(with_weights=False)
        except NotFoundError as error:
            raise NotFoundError(
                f"it needs the tokenizer of {published.repository}: put that in the folder "
                f"{published.name} of --tokenizer-dir, or set the model's `{part}`. "
                f"The hub was tried: {error}"
            ) from error
        return found


def with_pictures(tokenizer: Source, published: PublishedTokenizer) -> Source:
    """For a processor, which is a tokenizer and the settings by which pictures are cut up."""
    texts = {
        "preprocessor_config.json": json.dumps(published.picture_settings),
        _CONFIG_FILE: json.dumps({"tokenizer_class": published.kind.__name__}),
    }
    return replace(tokenizer, texts=texts | dict(tokenizer.texts))


def _options_for(place: Path, published: PublishedTokenizer, part: str) -> Mapping[str, object]:
    """A vocabulary that is not a published one keeps its own template."""
    file = place / _CONFIG_FILE
    fix = f"use that of {published.repository}"
    config = folder.read_json(file) if file.exists() else {}
    stated = config.get("tokenizer_class")
    if stated and not re.match(published.classes, str(stated)):
        raise FailedPreconditionError(
            f"its {part} is a {quoted(str(stated))}, which is another model's: {fix}"
        )
    if not published.own_token or _has_token(place, published.own_token):
        return published.options
    if _has_token(place, published.earlier_token):
        raise FailedPreconditionError(
            f"its {part} lacks {published.own_token}, so it is an earlier model's: {fix}"
        )
    has_template = config.get("chat_template") or (place / "chat_template.jinja").exists()
    return {} if has_template else published.options


def _has_token(place: Path, token: str) -> bool:
    files = (place / name for name in (_CONFIG_FILE, "added_tokens.json", "tokenizer.json"))
    return any(json.dumps(token) in folder.read_text(each) for each in files if each.exists())


def _held_by(encoder: SingleFile, published: PublishedTokenizer) -> dict[str, str]:
    try:
        if published is tokenizers.MISTRAL and (tekken := encoder.find(TEKKEN)):
            return {"tokenizer.json": _from_tekken(tekken)}
        if encoder.gguf and encoder.metadata.get("tokenizer.ggml.pre") == "qwen2":
            return _from_gguf(encoder.gguf)
    except (ValueError, LookupError, TypeError, ImportError) as error:
        raise FailedPreconditionError(
            f"the tokenizer in {encoder.path} cannot be read ({gist(error)}): "
            f"set the model's `tokenizer` to that of {published.repository}"
        ) from error
    return {}


def _from_tekken(stored: Stored) -> str:
    from transformers.integrations.mistral import MistralConverter

    if stored.size > folder.MAX_TEXT_BYTES:
        raise ValueError(f"it is over {folder.MAX_TEXT_BYTES >> 20} MiB")
    with tempfile.NamedTemporaryFile(suffix=".json") as file:
        Path(file.name).write_bytes(stored.read().numpy().tobytes())
        return str(MistralConverter(file.name).converted().to_str())


def _from_gguf(file: GgufFile) -> dict[str, str]:
    tokens, kinds, merges = (
        file.read_list(f"tokenizer.ggml.{name}") for name in ("tokens", "token_type", "merges")
    )
    vocabulary = {}
    added = {}
    for number, (token, kind) in enumerate(zip(tokens, kinds, strict=True)):
        if kind in (TokenType.CONTROL, TokenType.USER_DEFINED):
            added[number] = {"content": token, "special": True, "normalized": False}
        elif kind != TokenType.UNUSED:
            vocabulary[token] = number
    config = {"tokenizer_class": "Qwen2Tokenizer", "added_tokens_decoder": added}
    texts = {"vocab.json": json.dumps(vocabulary), _CONFIG_FILE: json.dumps(config)}
    return texts | {"merges.txt": "\n".join(["#version: 0.2", *merges])} if tokens else {}
