"""A prompt's tokens, shared out among the pieces that an encoder reads one at a time."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from warmkiln_service.models.add_ons.textual_inversion import Embedding

_COMMA_REACH = 20  # AUTOMATIC1111's
_MOST_RESTORED = 2  # times, either way


class Phrase(NamedTuple):
    content: str | Embedding
    weight: float = 1.0


@dataclass(frozen=True)
class Prompt:
    sections: tuple[tuple[Phrase, ...], ...]  # each starts a piece
    is_a1111: bool = False

    @staticmethod
    def literal(text: str) -> "Prompt":
        return Prompt(((Phrase(text),),))

    @property
    def embeddings(self) -> list[Embedding]:
        contents = (phrase.content for section in self.sections for phrase in section)
        return [each for each in contents if isinstance(each, Embedding)]


class Token(NamedTuple):
    id: int
    weight: float
    vector: Tensor | None = None  # an embedding's, in place of the id's own


Piece = Sequence[Token]


def in_pieces(
    prompt: Prompt, tokenize: Callable[[str], list[int]], encoder: str, room: int
) -> list[Piece]:
    """With AUTOMATIC1111's reading, a full piece is cut back to a comma if one is near."""
    commas = tokenize(",") if prompt.is_a1111 else []
    pieces: list[list[Token]] = []
    for section in prompt.sections:
        pieces.append([])
        for content, weight in section:
            if isinstance(content, Embedding):
                vectors = content.vectors[encoder]
                pieces += [[]] if len(pieces[-1]) + len(vectors) > room else []
                pieces[-1] += (Token(0, weight, each) for each in vectors)
                continue
            for number in tokenize(content):
                if len(pieces[-1]) == room:
                    kept = room if number in commas else _after_a_comma(pieces[-1], commas)
                    pieces[-1:] = pieces[-1][:kept], pieces[-1][kept:]
                pieces[-1].append(Token(number, weight))
    return list(pieces if pieces[-1] or len(pieces) == 1 else pieces[:-1])


def _after_a_comma(piece: Piece, commas: Sequence[int]) -> int:
    near = range(max(0, len(piece) - _COMMA_REACH), len(piece))
    is_comma = (at for at in near if piece[at].id in commas and piece[at].vector is None)
    return max(is_comma, default=len(piece) - 1) + 1


def emphasised(encoded: Tensor, weights: Tensor) -> Tensor:
    """Each token's result is multiplied by its weight, and the piece gets its mean back."""
    weighted = encoded * weights[:, None]
    factor = encoded.mean() / weighted.mean()
    # SDXL's means are near zero, so their ratio can have any size and either sign.
    is_near_1 = (factor >= 1 / _MOST_RESTORED) & (factor <= _MOST_RESTORED)
    return weighted * factor.where(is_near_1, 1)
