import hashlib
import re
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from warmkiln import calls
from warmkiln.affinity import affinity_of

NAMES = st.lists(st.text("abcXYZ09._-", min_size=1, max_size=4), max_size=4)


def digest(prompt="", **options):
    return affinity_of(calls.generate_request(prompt, 0, options))


def test_the_manuals_example_is_what_the_client_sends():
    manual = (Path(__file__).parents[2] / "docs/deployment.md").read_text()
    text, shown = re.search(r"printf '(.*)' \| sha256sum.*# (\w+)", manual).groups()
    assert hashlib.sha256(text.replace(r"\n", "\n").encode()).hexdigest()[:16] == shown
    assert digest("a <lora:oil:0.5>", model="photo", width=768, height=512, loras=["ink"]) == shown


@given(NAMES, st.randoms(use_true_random=False), st.integers(0, 2**40))
def test_only_the_set_of_loras_counts_however_they_are_given(names, chance, seed):
    shuffled = chance.sample(names, len(names))
    tags = "".join(f"a cat <LORA: {name} :{chance.random():.2f}>" for name in shuffled[1:])
    assert digest(tags, loras=shuffled[:2], seed=seed, steps=3, batch_size=1) == digest(loras=names)


def test_the_model_the_shape_and_the_loras_each_change_it():
    changes = {"model": "a"}, {"width": 64}, {"height": 64}, {"batch_size": 2}, {"loras": ["a"]}
    assert len({digest(**each) for each in ({}, *changes)}) == 6


@pytest.mark.parametrize(
    ("sizes", "options", "same_as"),
    [
        ([(64, 96)], {"model": "a"}, {"model": "a", "width": 64, "height": 96}),
        ([], {"model": "a", "requests": [{"loras": ["b"]}]}, {"model": "a", "loras": ["b"]}),
        ([(64, 64), (96, 96)], {}, None),
        ([], {"profiles": [{"max": {"width": 256}}]}, None),
    ],
)
def test_a_compile_of_one_shape_goes_where_its_requests_will(sizes, options, same_as):
    request = calls.compile_request(sizes, [], options)
    assert affinity_of(request) == (same_as and digest(**same_as))
