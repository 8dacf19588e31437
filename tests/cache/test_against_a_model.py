"""Random histories on a real server, against a model that works everything out from scratch."""

import hashlib
import shutil
import tempfile
from contextlib import ExitStack, nullcontext
from pathlib import Path

import grpc
import pytest
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    rule,
    run_state_machine_as_test,
)

from tests.support.sites import Site, contents
from warmkiln import FailedPreconditionError, NotFoundError, ResourceExhaustedError, manifests
from warmkiln.cache_client import Hit
from warmkiln.errors import MissingBlobsError, typed_errors
from warmkiln.v1 import cache_pb2 as pb
from warmkiln.v1.cache_pb2_grpc import CacheServiceStub

MAX_SIZE, MAX_ENTRIES = 10_000, 4
SIZES = (2100, 4400, 2900, 1700, 6100, 3300, 900, 0, 10_001)
DATA = {hashlib.sha256(bytes(size)).hexdigest(): bytes(size) for size in SIZES}
blobs, names = st.sampled_from(list(DATA)), st.sampled_from("abcde")


def sealed(name, digests):
    refs = [pb.BlobRef(name=each, digest=each, size=len(DATA[each])) for each in sorted(digests)]
    return manifests.seal(manifests.new_manifest({"name": name}, refs))


class Model:
    def __init__(self):
        self.entries = {}  # least recently used first
        self.waiting = []  # blobs that no entry has named yet, oldest first
        self.pins = set()

    def blobs(self, entries=None):
        return set(self.waiting).union(*(self.entries if entries is None else entries).values())

    def size(self, entries=None, more_blobs=()):
        entries = self.entries if entries is None else entries
        listed = sum(sealed(name, digests).ByteSize() for name, digests in entries.items())
        return listed + sum(len(DATA[each]) for each in self.blobs(entries).union(more_blobs))

    def use(self, name):
        self.entries[name] = self.entries.pop(name)

    def make_room(self, kept_blobs, arriving):
        """Evict for these blobs and entries, or change nothing and return False."""
        kept_blobs = set(kept_blobs).union(*(self.entries.get(name, ()) for name in arriving))

        def fits(entries):
            entries = entries | arriving
            return len(entries) <= MAX_ENTRIES and self.size(entries, kept_blobs) <= MAX_SIZE

        evictable = [name for name in self.entries if name not in {*self.pins, *arriving}]
        left, waiting, gone = dict(self.entries), list(self.waiting), []
        while not fits({name: each for name, each in left.items() if name not in evictable}):
            if not (spare := [each for each in self.waiting if each not in kept_blobs]):
                self.waiting = waiting
                return False
            self.waiting.remove(spare[0])
        while not fits(left):
            gone.append(evictable.pop(0))
            del left[gone[-1]]
        for name in reversed(gone):  # one that frees no blob stays if it can
            again = left | {name: self.entries[name]}
            if self.entries[name] <= self.blobs(left) | kept_blobs and fits(again):
                left = again
        self.entries = {name: each for name, each in self.entries.items() if name in left}
        return True

    def write(self, digest):
        pinned = set().union(*(self.entries.get(name, ()) for name in self.pins))
        if sum(len(DATA[each]) for each in pinned | {digest}) > MAX_SIZE:
            return ResourceExhaustedError
        if not self.make_room([digest], {}):
            return ResourceExhaustedError
        if not any(digest in each for each in self.entries.values()):
            self.waiting = [each for each in self.waiting if each != digest] + [digest]
        return None

    def commit(self, name, digests):
        if not digests <= self.blobs():
            return MissingBlobsError
        if not self.make_room(digests, {name: digests}):
            return ResourceExhaustedError
        self.entries[name] = digests
        self.use(name)
        self.waiting = [each for each in self.waiting if each not in digests]
        return None


class History(RuleBasedStateMachine):
    def __init__(self, home, on_s3):
        super().__init__()
        self.site = Site(Path(tempfile.mkdtemp(dir=home)), on_s3)
        self.model, self.running = Model(), ExitStack()
        self.start()

    def start(self):
        server = self.site.cache(max_size=MAX_SIZE, max_entries=MAX_ENTRIES)
        self.cache = self.running.enter_context(server)
        channel = self.running.enter_context(grpc.insecure_channel(self.cache.address))
        self.stub = CacheServiceStub(channel)

    def teardown(self):
        self.running.close()

    def call(self, method, request, error):
        with pytest.raises(error) if error else nullcontext(), typed_errors(""):
            method(request)

    @initialize(order=st.permutations("abcde"), pinned=names)
    def start_nearly_full(self, order, pinned):
        """Or else most histories would end before anything is evicted."""
        for name, digest in zip(order[:3], DATA, strict=False):
            self.write_and_commit(name, [digest])
        self.pin(pinned, True)

    @rule(digest=blobs)
    def write(self, digest):
        request = pb.WriteBlobRequest(digest=digest, size=len(DATA[digest]), data=DATA[digest])
        self.call(self.stub.WriteBlob, iter([request]), self.model.write(digest))

    @rule(name=names, digests=st.frozensets(blobs, max_size=2))
    def commit(self, name, digests):
        request = pb.CommitRequest(manifest=sealed(name, digests))
        self.call(self.stub.Commit, request, self.model.commit(name, digests))

    @rule(name=names, digests=st.lists(blobs, min_size=1, max_size=2))
    def write_and_commit(self, name, digests):
        for digest in digests:
            self.write(digest)
        self.commit(name, frozenset(digests))

    @rule(name=names, choice=st.integers(0, 9))
    def name_a_stored_blob(self, name, choice):
        if stored := sorted(self.model.blobs()):
            self.commit(name, frozenset([stored[choice % len(stored)]]))

    @rule(name=names)
    def read(self, name):
        found = self.cache.lookup({"name": name})
        assert isinstance(found, Hit) == (name in self.model.entries)
        if isinstance(found, Hit):
            self.model.use(name)
            wanted = {digest: DATA[digest] for digest in self.model.entries[name]}
            assert contents(self.cache, {"name": name}) == wanted

    @rule(name=names, pinned=st.booleans())
    def pin(self, name, pinned):
        known = name in self.model.entries
        request = pb.PinRequest(key_digest=manifests.key_digest({"name": name}), pinned=pinned)
        self.call(self.stub.Pin, request, None if known else NotFoundError)
        if known:
            (self.model.pins.add if pinned else self.model.pins.discard)(name)

    @rule(name=names)
    def remove(self, name):
        request = pb.RemoveRequest(key_digest=manifests.key_digest({"name": name}))
        pinned = name in self.model.pins
        self.call(self.stub.Remove, request, FailedPreconditionError if pinned else None)
        if not pinned:
            self.model.entries.pop(name, None)

    @rule(lose_index=st.booleans())
    def restart(self, lose_index):
        self.running.close()
        if lose_index:
            shutil.rmtree(self.site.data_dir / "cache/index")
        self.start()
        if not self.site.on_s3:
            self.model.waiting = []
        for name in list(self.model.entries) * lose_index:  # the order of use went with the index
            self.read(name)

    @invariant()
    def holds_what_the_model_does(self):
        model, stats = self.model, self.cache.stats()
        by_use = sorted(self.cache.entries(), key=lambda entry: entry.used_unix_seconds)
        listed = [(entry.manifest.key.fields["name"], entry.pinned) for entry in by_use]
        assert listed == [(name, name in model.pins) for name in model.entries]
        assert {path[-64:] for path in self.site.paths("blobs")} == model.blobs()
        assert stats.stored_bytes == self.site.size() == model.size() <= MAX_SIZE


@pytest.mark.parametrize(
    ("site", "examples"),
    [("disk", 6), *(pytest.param(*e, marks=pytest.mark.slow) for e in (("s3", 3), ("disk", 40)))],
    indirect=["site"],
)
def test_random_histories(site, examples):
    chosen = settings(
        max_examples=examples, stateful_step_count=30, suppress_health_check=list(HealthCheck)
    )
    run_state_machine_as_test(lambda: History(site.home, site.on_s3), settings=chosen)
