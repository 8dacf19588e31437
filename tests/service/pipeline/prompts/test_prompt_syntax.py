"""AUTOMATIC1111's grammar, and when a prompt is taken to be in it."""

import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.parsers import prompt_weights
from warmkiln import InvalidArgumentError
from warmkiln_service.pipeline.prompts.syntax import has_marks, parse


def flat(prompt):
    return [[(text, round(weight, 4)) for text, weight in each] for each in parse(prompt)]


@pytest.mark.parametrize(
    ("prompt", "expected"),
    [
        ("a (b) c", [("a ", 1), ("b", 1.1), (" c", 1)]),
        ("(a)(b)[c]", [("ab", 1.1), ("c", 0.9091)]),
        ("((a: 1.5 ) b:2)", [("a", 3), (" b", 2)]),
        ("(a [b) c]", [("a ", 1.1), ("b", 1), (" c", 0.9091)]),
        ("(a:-.5) (b:0)", [("a", -0.5), ("b", 0)]),
        (r"\(a\) \[b:1\] \\", [("(a) [b:1] \\", 1)]),
        ("a) (b (c) [d:1.2)", [("a) ", 1), ("b ", 1.2), ("c", 1.32), (" [d", 1.2)]),
        ("(a:b) :) a|b", [("a:b", 1.1), (" :) a|b", 1)]),
        ("(unbalanced [a|b", [("(unbalanced [a|b", 1)]),
        ("BREAKFAST and SAND", [("BREAKFAST and SAND", 1)]),
    ],
)
def test_weights(prompt, expected):
    assert flat(prompt) == [expected]


def test_a_weight_reaches_across_a_break():
    assert flat("(a BREAK b) BREAK BREAK") == [[("a ", 1.1)], [(" b", 1.1)], [], []]


@pytest.mark.parametrize(
    "prompt",
    [
        "(blue:0.0)",
        "a (1girl:1.2)",
        "(red: 1.2)",
        "(a:2)",
        "(score_9:1.2)",
        "((a))",
        "[[a]]",
        "a BREAK b",
        r"mira \(old kiln\)",
        r"a \[b",
    ],
)
def test_a_mark(prompt):
    assert has_marks(prompt)


@pytest.mark.parametrize(
    "prompt",
    [
        *("(16:9)", "(10:30)", "(at 10:30)", "(ratio 2.35:1)", "(John 3:16)", "(age: 25)"),
        *("a (small) [cat]", "((a) or b)", "(wait:...)", "break", "a:1.2)", "[a|b] AND c", ":))"),
        *(r"C:\\(a)", r"\m/", "a\\"),
    ],
)
def test_prose_has_no_mark(prompt):
    assert not has_marks(prompt)


@pytest.mark.parametrize(
    ("prompt", "named"),
    [
        ("a [b|c]", r"\[b\|c\].*alternate"),
        ("[a:(b:1.1):0.5]", "change at a step"),
        ("[a::5]", "change at a step"),
        ("a AND b", "AND"),
        *((f"(a:{each})", "weight must be a number") for each in ("nan", "-inf", "1e999", "1.2.3")),
        ("(" * 9000 + "a" + ")" * 9000, "a weight of inf"),
    ],
    ids=range(9),
)
def test_what_is_not_done_is_named(prompt, named):
    with pytest.raises(InvalidArgumentError, match=named):
        parse(prompt)


_WORDS = st.text("abc ,é", min_size=1, max_size=5).map(lambda text: (f"x{text}", [(f"x{text}", 1)]))


def _wrapped(inner):
    def wrap(parts, brackets):
        start, end, factor = brackets
        spans = [(text, weight * factor) for _, own in parts for text, weight in own]
        return start + "".join(text for text, _ in parts) + end, spans

    numbered = st.floats(0.1, 2).map(lambda x: ("(", f":{x:.2f})", float(f"{x:.2f}")))
    brackets = st.sampled_from([("(", ")", 1.1), ("[", "]", 1 / 1.1), ("", "", 1)]) | numbered
    return st.builds(wrap, st.lists(inner, min_size=1, max_size=3), brackets)


@given(st.recursive(_WORDS, _wrapped, max_leaves=8))
def test_each_letter_gets_the_product_of_its_brackets(case):
    def by_letter(spans):
        return [(letter, weight) for text, weight in spans for letter in text]

    pairs = zip(by_letter(parse(case[0])[0]), by_letter(case[1]), strict=True)
    assert all(a[0] == b[0] and math.isclose(a[1], b[1]) for a, b in pairs)


@given(st.lists(st.sampled_from([*"()[]:|\\ a1.-", "BREAK", ":1.2)", "nan"]), max_size=30))
def test_any_text_is_read_or_refused(pieces):
    prompt_weights("".join(pieces).encode())


@pytest.mark.timeout(60)
@pytest.mark.parametrize("shape", ["(", "([", "(a)", "(a:1)", ":1", "1", "[|", " ", "\\"])
def test_parsing_takes_linear_time(shape):
    """In quadratic time this would take minutes, and meet the test's timeout."""
    prompt = "(a" + shape * 100_000 + ":1)"
    assert has_marks(f"{prompt} ((b))")
    assert len(parse(prompt)) == 1
