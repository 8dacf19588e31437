from itertools import pairwise

from hypothesis import given
from hypothesis import strategies as st

from warmkiln_service.pipeline.images.tiles import spans


@given(st.integers(1, 3000), st.sampled_from([1, 2, 4, 8, 16]), st.booleans())
def test_the_kept_parts_cover_a_side_once_and_each_has_its_margin(units, multiple, are_whole):
    side, tile, margin = units * multiple, 256, 16
    found = spans(side, tile, margin, multiple, are_whole)
    assert (found[0].kept_start, found[-1].kept_end) == (0, side)
    assert all(one.kept_end == other.kept_start for one, other in pairwise(found))
    for each in found:
        assert 0 <= each.start <= each.kept_start < each.kept_end <= each.end <= side
        assert each.start % multiple == each.end % multiple == 0
        assert each.end - each.start <= tile
        assert not are_whole or each.end - each.start == min(tile, side)
        assert each.start == 0 or each.kept_start - each.start >= margin
        assert each.end == side or each.end - each.kept_end >= margin
