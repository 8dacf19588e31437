"""/v1/jobs with bare HTTP, against a real server that has named callers."""

import base64
import io
import json
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from http.client import HTTPConnection

import pytest

from tests.support.callers import token_of
from tests.support.fakes import FakeCompiler
from tests.support.servers import free_address, inference_server
from tests.support.zoo import photo

SMALL = {"prompt": "a red circle", "size": "64x64", "steps": 1}
HELD = SMALL | {"miss_policy": "wait"}  # its build never ends


class Http:
    def __init__(self, address):
        self._address = address

    @contextmanager
    def opened(self, method, path, body=None, key=None, by="alice"):
        headers = {"authorization": f"Bearer {token_of(by)}"} if by else {}
        headers |= {} if key is None else {"Idempotency-Key": key}
        with closing(HTTPConnection(self._address, timeout=60)) as connection:
            connection.request(method, path, body and json.dumps(body), headers)
            yield connection.getresponse()

    def ask(self, *request, **options):
        with self.opened(*request, **options) as reply:
            return reply.status, json.loads(reply.read())

    def submit(self, body, **options):
        """The job's path."""
        with self.opened("POST", "/v1/jobs", body, **options) as reply:
            assert reply.status == 202, reply.read()
            return reply.headers["location"]

    def ended(self, path):
        with self.opened("GET", f"{path}/events") as reply:
            return list(events(reply))[-1]

    def file(self, path):
        with self.opened("GET", path) as reply:
            return reply.headers["content-type"], reply.read()


def events(reply):
    assert reply.headers["content-type"].startswith("text/event-stream")
    return (json.loads(line[5:]) for line in reply if line.startswith(b"data:"))


def photo_url():
    photo().save(file := io.BytesIO(), "png")
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"


@pytest.fixture(scope="module")
def http(tmp_path_factory, three_callers):
    home, listen = tmp_path_factory.mktemp("jobs"), free_address()
    with pytest.MonkeyPatch.context() as patch:
        FakeCompiler().install(patch)
        with inference_server(home, http=listen, **three_callers):
            yield Http(listen)


def test_a_jobs_files_are_generates(http):
    body = SMALL | {"n": 2, "seed": 5, "output_format": "webp"}
    path = http.submit(body)
    ended = http.ended(path)
    status, job = http.ask("GET", path)
    assert (status, job["state"], ended["type"]) == (200, "JOB_STATE_SUCCEEDED", "job")
    assert job.items() <= ended.items()
    _, direct = http.ask("POST", "/v1/images/generations", body)
    assert [http.file(image["url"]) for image in job["response"]["images"]] == [
        ("image/webp", base64.b64decode(image["b64_json"])) for image in direct["data"]
    ]
    for usage in (job["usage"], direct["warmkiln"]["usage"]):
        assert (usage["caller"], usage["output_pixels"]) == ("alice", "8192")
    assert [http.ask("GET", f"{path}/files/{at}")[0] for at in (2, -1, "9" * 5000)] == [404] * 3


def test_a_body_with_a_picture_is_an_edit(http):
    body = SMALL | {"image": photo_url(), "seed": 1, "steps": 2, "quality": "hd"}
    _, job = http.ask("POST", "/v1/jobs", body)
    assert job["warnings"] == ["quality has no effect here"]
    (image,) = http.ended(f"/v1/jobs/{job['id']}")["response"]["images"]
    (direct,) = http.ask("POST", "/v1/images/edits", body)[1]["data"]
    assert http.file(image["url"])[1] == base64.b64decode(direct["b64_json"])


@pytest.mark.slow
def test_an_edit_of_a_closed_checkpoint_is_the_same_job_after_a_restart(demo_copy, tmp_path):
    (folder := tmp_path / "models").mkdir()
    demo_copy.rename(folder / "closed")
    body, paths = SMALL | {"model": "closed", "image": photo_url(), "steps": 2}, set()
    for _ in range(2):
        settings = {"backend": "eager", "model_dir": folder, "http": free_address()}
        with inference_server(tmp_path / "data", **settings):
            http = Http(settings["http"])
            paths.add(path := http.submit(body, key="k"))
            assert http.ended(path)["state"] == "JOB_STATE_SUCCEEDED"
            assert http.ask("POST", "/v1/jobs", body | {"n": 2}, key="k")[0] == 409
    assert len(paths) == 1


@pytest.mark.slow
def test_a_drain_ends_the_events_with_an_error_and_a_second_call_goes_on(tmp_path):
    http = Http(listen := free_address())
    start = partial(inference_server, tmp_path, backend="eager", http=listen, drain_seconds=1)
    with ExitStack() as watching:
        with start(max_running_jobs=0):
            path = http.submit(SMALL)
            heard = events(watching.enter_context(http.opened("GET", f"{path}/events")))
            assert next(heard)["state"] == "JOB_STATE_QUEUED"
        assert list(heard)[-1]["error"]["code"] == "unavailable"
    with start():
        assert http.ended(path)["state"] == "JOB_STATE_SUCCEEDED"


def test_a_key_gives_the_same_job_with_no_seed_and_refuses_another_request(http):
    path = http.submit(SMALL, key="mine")
    assert http.submit(SMALL, key="mine") == path
    assert http.submit(SMALL, key="mine", by="bob") != path
    with http.opened("POST", "/v1/jobs", SMALL | {"n": 2}, key="mine") as reply:
        assert (reply.status, reply.headers["x-should-retry"]) == (409, "false")
        error = json.loads(reply.read())["error"]
    assert (error["code"], error["param"]) == ("already_exists", "Idempotency-Key")


def test_a_failed_job_has_the_error_that_a_request_gets(http):
    body = SMALL | {"size": "64x72", "miss_policy": "fail"}
    job = http.ended(path := http.submit(body))
    status, direct = http.ask("POST", "/v1/images/generations", body)
    assert (job["state"], job["error"]["code"]) == ("JOB_STATE_FAILED", direct["error"]["code"])
    assert http.ask("GET", f"{path}/files/0") == (status, {"error": job["error"]})


def test_a_watch_sees_a_cancel_and_a_list_has_pages(http):
    paths = [http.submit(HELD) for _ in range(3)]
    assert http.ask("GET", f"{paths[0]}/files/0")[1]["error"]["code"] == "failed_precondition"
    for path in paths:
        with http.opened("GET", f"{path}/events") as reply:
            heard = events(reply)
            assert next(heard)["state"] in ("JOB_STATE_QUEUED", "JOB_STATE_RUNNING")
            assert http.ask("POST", f"{path}/cancel")[0] == 200
            assert list(heard)[-1]["state"] == "JOB_STATE_CANCELLED"
    _, first = http.ask("GET", query := "/v1/jobs?state=cancelled&page_size=2")
    _, last = http.ask("GET", f"{query}&page_token={first['next_page_token']}")
    assert [f"/v1/jobs/{job['id']}" for job in first["jobs"] + last["jobs"]] == paths[::-1]
    assert last["next_page_token"] == ""


def test_each_route_goes_by_its_own_token(http):
    http.ended(path := http.submit(SMALL))
    routes = [("GET", path + each) for each in ("", "/events", "/files/0")]
    routes.append(("POST", f"{path}/cancel"))
    for by, status in (("alice", 200), ("bob", 404), (None, 401)):
        for route in routes:
            with http.opened(*route, by=by) as reply:
                assert reply.status == status, (by, route)
    assert http.ask("GET", "/v1/jobs", by="carol") == (200, {"jobs": [], "next_page_token": ""})
    for name, models in (("alice", ["alices-model"]), ("bob", ["bobs-model"]), ("carol", [])):
        assert [each["id"] for each in http.ask("GET", "/v1/models", by=name)[1]["data"]] == models


@pytest.mark.parametrize(
    ("path", "body", "key", "said"),
    [
        ("", SMALL | {"stream": True}, None, "/events"),
        ("", SMALL | {"partial_images": 1}, None, "no partial_images"),
        ("", SMALL | {"response_format": "b64_json"}, None, "no response_format"),
        ("", SMALL | {"idempotency_key": "a"}, None, "as the header"),
        ("", SMALL | {"size": "65x64"}, None, "size's width"),
        ("", SMALL, "k" * 256, "1 to 255"),
        ("", SMALL, "é", "printable ASCII"),
        ("?wait=1", SMALL, None, "unknown query parameter 'wait'"),
        ("?status=queued", None, None, "did you mean 'state'"),
        ("?state=done", None, None, "succeeded"),
        ("?state=queued&state=running", None, None, "given twice"),
        ("?page_size=-1", None, None, "page_size"),
        ("?page_size=1001", None, None, "page_size"),
        ("?page_token=%ff", None, None, "page_token"),
    ],
)
def test_bad_input_is_refused_by_name(http, path, body, key, said):
    status, reply = http.ask("POST" if body else "GET", f"/v1/jobs{path}", body, key=key)
    assert (status, said in reply["error"]["message"]) == (400, True), reply


@pytest.mark.parametrize("name", ["%00", "%ff%0d%0a", "..", "x" * 5000], ids=range(4))
def test_an_odd_id_names_no_job(http, name):
    assert http.ask("GET", f"/v1/jobs/{name}")[0] in (400, 404)
