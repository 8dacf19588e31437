from hypothesis import given
from hypothesis import strategies as st

from warmkiln.manifests import nearest_mismatch
from warmkiln_cache.nearest import NearestKeys

names = st.sampled_from("abcdefghi")
keys = st.dictionaries(names, st.sampled_from(["", "1", "2"]), min_size=1)
few_names = st.lists(names, max_size=2)


@given(st.lists(st.tuples(keys, st.booleans()), max_size=30), keys, few_names, few_names)
def test_the_bitmaps_find_what_a_scan_finds(history, key, same, present):
    index = NearestKeys()
    numbers = [index.add(other) for other, _ in history]
    for number, (_, stays) in zip(numbers, history, strict=True):
        if not stays:
            index.remove(number)
    comparable = [
        other
        for other, stays in reversed(history)
        if stays
        and all(other.get(name) == key.get(name) for name in same)
        and all(name in other for name in present)
    ]
    assert index.mismatch(key, same, present) == nearest_mismatch(key, comparable)


def test_the_oldest_of_many_keys_is_still_found():
    index = NearestKeys()
    for number in range(5000):
        index.add({"a": str(number), "b": str(number), "c": "old" if number == 0 else "new"})
    assert index.mismatch({"a": "0", "b": "0", "c": "new"}, (), ()) == ["c"]
