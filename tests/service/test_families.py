"""Every family and task in eager, against diffusers. end_to_end has the same on real engines."""

import pytest

from tests.support.cases import CASES


@pytest.mark.parametrize("name", CASES)
def test_it_equals_diffusers(keeper, zoo, name):
    assert not CASES[name].check(keeper, zoo).warnings
