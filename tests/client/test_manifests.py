from hypothesis import assume, given
from hypothesis import strategies as st

from warmkiln import InvalidArgumentError, manifests
from warmkiln.v1.cache_pb2 import BlobRef, CacheKey, Manifest

keys = st.dictionaries(st.text("ab_", min_size=1, max_size=3), st.text(max_size=4), min_size=1)


@given(keys, keys)
def test_digests_are_equal_exactly_when_keys_are(first, second):
    assert manifests.key_digest(first) == manifests.key_digest(dict(reversed(first.items())))
    assert (manifests.key_digest(first) == manifests.key_digest(second)) == (first == second)


@given(keys, st.data())
def test_a_change_to_one_field_is_named(key, data):
    name, value = data.draw(st.sampled_from(sorted(key))), data.draw(st.text())
    assume(value != key[name])
    far = {f"other_{field}": "" for field in key}
    assert manifests.nearest_mismatch(key, [far, key | {name: value}, far]) == [name]


@given(st.text(alphabet="a./\\\n\0-", max_size=5))
def test_an_accepted_blob_name_stays_in_its_folder(name):
    blobs = [BlobRef(name=name, digest="0" * 64)]
    manifest = Manifest(format_version=1, key=CacheKey(fields={"a": ""}), blobs=blobs)
    try:
        manifests.unseal(manifests.seal(manifest))
    except InvalidArgumentError:
        assert name.strip("a") or not name
    else:
        assert name.startswith("a")
        assert not set(name) & set("/\\\n\0")
