"""The fuzzing targets, on seeded changes to their examples."""

import random

import pytest

from tests.support import parsers

PIECES = (
    *(b"-1", b"0", b"1e999", b"NaN", b"9" * 5000, b"true", b"null", b"[]", b"{}", b"[" * 2000),
    *(b'"', b":", b",", b"<lora:", b">", b"\\ud800", b"\xff", b"\x00", "²٣".encode(), b"\r\n--b"),
)


def changed(example, draw):
    data = bytearray(example)
    for _ in range(draw.randint(1, 3)):
        at, source = (draw.randrange(len(data) + 1) for _ in range(2))
        pieces = b"", draw.randbytes(1), draw.choice(PIECES), data[source : source + 12]
        data[at : at + draw.choice([0, 1, 1, 4])] = draw.choice(pieces)
    return bytes(data)


@pytest.mark.parametrize("target", parsers.EXAMPLES, ids=lambda each: each.__name__)
def test_a_parser_answers_or_refuses_whatever_it_is_given(target):
    draw = random.Random(0)
    for example in parsers.EXAMPLES[target]:
        target(example)
        for _ in range(400):
            target(changed(example, draw))
