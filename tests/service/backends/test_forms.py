"""A block's arguments survive the trip through a plan's flat list of tensors."""

import json

import torch
from hypothesis import given
from hypothesis import strategies as st

from warmkiln_service.backends.blocks.forms import flatten, from_json, is_known, unflatten

TENSORS = st.builds(
    lambda sides, dtype: torch.arange(torch.Size(sides).numel()).reshape(sides).to(dtype),
    st.lists(st.integers(1, 3), max_size=3),
    st.sampled_from([torch.float32, torch.bfloat16, torch.bool, torch.complex64]),
)
PLAIN = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(max_size=4)
VALUES = st.recursive(
    TENSORS | PLAIN | st.slices(9),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.tuples(inner, inner)
        | st.dictionaries(st.text(max_size=2), inner, max_size=3)
    ),
    max_leaves=8,
)


def spelled(value):
    if isinstance(value, torch.Tensor):
        return value.dtype, value.shape, value.tolist()
    if isinstance(value, dict):
        return {name: spelled(each) for name, each in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(map(spelled, value))
    return type(value), value


@given(VALUES)
def test_a_value_comes_back_through_json_and_real_tensors(value):
    form, tensors = flatten(value)
    assert is_known(form)
    assert not any(each.is_complex() for each in tensors)
    sent = from_json(json.loads(json.dumps(form)))
    assert (hash(sent), spelled(unflatten(sent, tensors))) == (hash(form), spelled(value))


@given(VALUES)
def test_an_object_of_another_kind_is_found_at_any_depth(value):
    assert not is_known(flatten([value, {"a": (value, object())}])[0])
