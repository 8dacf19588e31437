"""What a generic pipeline did with a request's prompts, as its tokenizers saw it."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

_WORD = re.compile(r"[a-z0-9]+")


class Tokenized(NamedTuple):
    text: str  # in lower case
    tokens: int
    read: int  # of those


class WatchedTokenizer:
    """Notes each text that it is given, and how many tokens that has before any is cut."""

    def __init__(self, tokenizer: Any, seen: list[Tokenized], most: int) -> None:
        self._tokenizer = tokenizer
        self._seen = seen
        self._most = most

    def __getattr__(self, name: str) -> Any:
        return getattr(self._tokenizer, name)

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        texts = arguments[0] if arguments else keywords["text"]
        limit = keywords.get("truncation") and keywords.get("max_length")
        special = keywords.get("add_special_tokens", True)
        for text in [texts] if isinstance(texts, str) else texts:
            count = len(self._tokenizer(text, add_special_tokens=special, verbose=False).input_ids)
            read = min(filter(None, (limit, self._most, count)), default=0)
            self._seen.append(Tokenized(text.lower(), count, read))
        # A pipeline may have set this here, where the shared tokenizer does not see it.
        if side := vars(self).get("padding_side"):
            keywords.setdefault("padding_side", side)
        return self._tokenizer(*arguments, **keywords)


def what_was_not_read(field: str, text: str, model: str, seen: list[Tokenized]) -> Iterator[str]:
    """Warnings for one of a request's prompts."""
    if not text:
        return
    # A pipeline may clean a text, or put it into a template.
    words = set(_WORD.findall(text.lower()))
    own = [each for each in seen if 2 * len(words & {*_WORD.findall(each.text)}) >= len(words)]
    if seen and not own and field == "negative_prompt":
        yield f"negative_prompt had no effect, because {model} did not read it"
    for each in own:
        if each.read < each.tokens:
            yield (
                f"{field} is too long for {model}: "
                f"it reads only the first {each.read} of its {each.tokens} tokens"
            )
