"""Several servers on one bucket of a real S3 server."""

import http.client
import json
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.support.servers import eventually
from tests.support.sites import contents, damage, names
from warmkiln import FailedPreconditionError, UnavailableError
from warmkiln.manifests import key_digest
from warmkiln_cache import journal
from warmkiln_cache.storage.bucket import Bucket

pytestmark = pytest.mark.parametrize("site", ["s3"], indirect=True)


@contextmanager
def proxy(monkeypatch):
    """Stands before the S3 server. Its `answer` may change a status."""
    target = os.environ["AWS_ENDPOINT_URL"].removeprefix("http://")

    class Handler(BaseHTTPRequestHandler):
        def forward(self):
            body = self.rfile.read(int(self.headers.get("content-length", 0)))
            with closing(http.client.HTTPConnection(target)) as upstream:
                upstream.request(self.command, self.path, body, dict(self.headers))
                response = upstream.getresponse()
                self.send_response_only(server.answer(self, response.status))
                for name, value in ({"ETag": '"none"'} | dict(response.getheaders())).items():
                    if name.lower() not in ("transfer-encoding", "connection"):
                        self.send_header(name, response.getheader(name, value))
                self.end_headers()
                self.wfile.write(response.read())

        do_GET = do_PUT = do_HEAD = do_POST = do_DELETE = forward

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.answer = lambda request, status: status
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{server.server_port}")
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield server
        finally:
            server.shutdown()


@pytest.mark.slow
def test_servers_share_one_limit_one_order_of_use_and_their_pins(site):
    with site.cache(max_size=10_000) as first, site.cache("second", max_size=10_000) as second:
        for name in "abc":
            first.publish({"name": name}, [site.file(3000)])
        eventually(lambda: len(site.paths("uses")) == 3)
        (use,) = (path for path in site.paths("uses") if key_digest({"name": "b"}) in path)
        before = site.read(use)
        second.pin(key_digest({"name": "a"}))
        second.lookup({"name": "b"})
        eventually(lambda: site.read(use) != before)
        first.publish({"name": "d"}, [site.file(3000)])
        assert names(first) == names(second) == ["a", "b", "d"]
        assert second.stats().stored_bytes == site.size() <= 10_000


@pytest.mark.parametrize("kept_changes", [256, 1], ids=["by the journal", "past the journal"])
def test_no_server_removes_a_blob_that_another_has_just_named(site, monkeypatch, kept_changes):
    monkeypatch.setattr(journal, "KEPT_CHANGES", kept_changes)
    with site.cache() as first, site.cache("second") as second:
        first.publish({"name": "plan"}, [file := site.file(100)])
        second.publish({"name": "engine"}, [file])
        second.publish({"name": "later"}, [site.file(100)])
        first.remove(key_digest({"name": "plan"}))
        assert contents(first, {"name": "engine"}) == {"plan.so": file.read_bytes()}


def test_servers_that_write_at_once_keep_every_entry_whole(site):
    files = [site.file(3000) for _ in range(8)]
    with (
        site.cache(max_size=16_000) as first,
        site.cache("second", max_size=16_000) as second,
        ThreadPoolExecutor(2) as writers,
    ):

        def write(cache, prefix):
            for number, file in enumerate(files):
                cache.publish({"name": f"{prefix}{number}"}, [file])

        list(writers.map(write, (first, second), "ab"))
        assert {"a7", "b7"} & set(names(first))
        assert first.stats().stored_bytes == second.stats().stored_bytes == site.size() <= 16_000
        assert damage(first, dry_run=True) == []


def test_a_server_that_oversleeps_its_turn_changes_nothing_more(site, monkeypatch):
    monkeypatch.setattr(journal, "TURN_SECONDS", 0.2)
    bucket, heard = Bucket(site.settings["store"]), []
    sleeper, other = (
        journal.Journal(bucket, lambda paths: None),
        journal.Journal(bucket, heard.append),
    )
    with sleeper.turn():
        with other.turn():
            assert heard == [None, None]  # at its start, and for what the sleeper may have done
        with pytest.raises(UnavailableError, match="lost its turn"):
            sleeper.note("blobs/x")


@pytest.mark.parametrize("slow", ["read", "swap"])
def test_a_slow_bucket_is_not_taken_for_a_busy_one(site, monkeypatch, slow):
    monkeypatch.setattr(journal, "TURN_SECONDS", 0.1)
    bucket = Bucket(site.settings["store"])
    prompt = getattr(bucket, slow)

    def outlast_the_wait(*arguments):
        answer = prompt(*arguments)
        time.sleep(3 * journal.TURN_SECONDS)
        return answer

    with journal.Journal(bucket, lambda paths: None).turn():
        sleeper = json.loads(site.read("journal"))["holder"]
        monkeypatch.setattr(bucket, slow, outlast_the_wait)
        with journal.Journal(bucket, lambda paths: None).turn():
            assert json.loads(site.read("journal"))["holder"] not in ("", sleeper)


def test_a_server_gives_up_on_a_turn_that_stays_held(site, monkeypatch):
    bucket = Bucket(site.settings["store"])
    monkeypatch.setattr(journal, "TURN_SECONDS", 3600)
    with journal.Journal(bucket, lambda paths: None).turn():
        held = site.read("journal")
        monkeypatch.setattr(journal, "TURN_SECONDS", 0.1)
        with (
            pytest.raises(UnavailableError, match="busy with the bucket"),
            journal.Journal(bucket, lambda paths: None).turn(),
        ):
            pass
        assert site.read("journal") == held


def test_a_damaged_journal_is_started_again(site):
    with site.cache() as cache:
        cache.publish({"name": "a"}, [])
        site.objects.put("journal", b"\xff")
        cache.publish({"name": "b"}, [])
        assert names(cache) == ["a", "b"]


def test_a_blob_of_many_parts_goes_in_and_out_and_nothing_stays_local(site):
    with site.cache() as cache:
        cache.publish({"name": "a"}, [file := site.file(20_000_001), site.file(0, "empty")])
    with site.cache("second") as cache:
        assert contents(cache, {"name": "a"}) == {"plan.so": file.read_bytes(), "empty": b""}
    assert site.staged() == list(site.data_dir.glob("cache/blobs/*")) == []


@pytest.mark.parametrize(
    ("name", "message"), [("FORMAT", "format version 2.*upgrade"), ("notes.txt", "not ours")]
)
def test_a_newer_or_foreign_bucket_is_refused_untouched(site, name, message):
    site.objects.put(name, json.dumps({"format": "warmkiln-cache", "version": 2}).encode())
    with pytest.raises(FailedPreconditionError, match=message), site.cache():
        pass
    assert site.paths(None) == [name]


def test_wrong_credentials_and_an_absent_bucket_are_one_line(site, monkeypatch):
    with pytest.raises(FailedPreconditionError, match="NoSuchBucket"), site.cache(store="s3://no"):
        pass
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong-secret")
    with pytest.raises(FailedPreconditionError, match=r"^cannot use .*AWS_.*403.*\Z"), site.cache():
        pass


def test_a_store_that_ignores_conditions_is_refused(site, monkeypatch):
    with proxy(monkeypatch) as between:
        between.answer = lambda request, status: 200 if status == 412 else status
        with pytest.raises(FailedPreconditionError, match="conditional writes"), site.cache():
            pass


def test_a_lease_whose_answer_was_lost_is_still_granted(site, monkeypatch):
    with proxy(monkeypatch) as between, site.cache() as cache:
        between.answer = lambda request, status: (
            503
            if (request.command, status) == ("PUT", 200) and "leases" in request.path
            else status
        )
        assert next(cache.acquire_build({"name": "a"}, "me")).HasField("lease")


def test_a_bucket_that_fails_is_unavailable_and_not_a_miss(site, monkeypatch):
    with proxy(monkeypatch) as between, site.cache() as cache:
        hit = cache.publish({"name": "a"}, [site.file(10)])
        between.answer = lambda request, status: 503
        with pytest.raises(UnavailableError, match="cannot use its bucket") as caught:
            cache.lookup({"name": "a"})
        assert "127.0.0.1" not in str(caught.value)
        between.answer = lambda request, status: status
        assert cache.lookup({"name": "a"}) == hit
