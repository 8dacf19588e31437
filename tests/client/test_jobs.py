"""Jobs from both Python clients, against a real server whose builds a test can hold."""

import asyncio
import inspect
from contextlib import ExitStack

import pytest

from tests.support.fakes import FakeCompiler
from tests.support.servers import free_address, inference_server
from warmkiln import (
    AlreadyExistsError,
    AsyncClient,
    Client,
    DeadlineExceededError,
    EngineMissError,
    FailedPreconditionError,
    InvalidArgumentError,
    JobState,
    NotFoundError,
    UnavailableError,
    job_error,
    retries,
)
from warmkiln_service.rpc.auth import AuthServicer

SMALL = {"steps": 1, "width": 64, "height": 64}
HELD = SMALL | {"miss_policy": "wait"}  # its build never ends


class Server:
    """It can lose the reply to a submit, and cut a watch after its first reply."""

    def __init__(self, home, stack):
        self.lost, self.cuts, self.keys = [], [], []
        patch = stack.enter_context(pytest.MonkeyPatch.context())
        FakeCompiler().install(patch)
        submit, watch = AuthServicer.SubmitJob, AuthServicer.WatchJob

        async def losing(servicer, request, context):
            self.keys.append(request.idempotency_key)
            job = await submit(servicer, request, context)
            if self.lost:
                raise self.lost.pop()
            return job

        async def cutting(servicer, request, context):
            cut = self.cuts.pop(0) if self.cuts else None
            if cut == "away":
                raise UnavailableError("starting")
            async for job in watch(servicer, request, context):
                yield job
                if cut == "closed":
                    return
                if cut == "broken":
                    raise UnavailableError("draining")

        patch.setattr(AuthServicer, "SubmitJob", losing)
        patch.setattr(AuthServicer, "WatchJob", cutting)
        self.address = stack.enter_context(inference_server(home))
        self.kiln = stack.enter_context(Client(self.address))


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with ExitStack() as stack:
        yield Server(tmp_path_factory.mktemp("jobs"), stack)


@pytest.fixture(params=["blocking", "async"])
def call(request, server):
    def blocking(method, *arguments, address=server.address, retries=3, **options):
        with Client(address, retries=retries) as kiln:
            result = getattr(kiln, method)(*arguments, **options)
            return list(result) if inspect.isgenerator(result) else result

    async def awaited(method, *arguments, address=server.address, retries=3, **options):
        async with AsyncClient(address, retries=retries) as kiln:
            result = getattr(kiln, method)(*arguments, **options)
            return [each async for each in result] if inspect.isasyncgen(result) else await result

    if request.param == "blocking":
        return blocking
    return lambda *arguments, **options: asyncio.run(awaited(*arguments, **options))


@pytest.fixture
def held(server):
    job = server.kiln.submit_job("", **HELD)
    yield job
    server.cuts.clear()
    server.kiln.cancel_job(job.id)


def test_a_job_gives_what_generate_does(call, server):
    options, heard = SMALL | {"seed": 4, "batch_size": 2}, []
    job = call("submit_job", "a red circle", **options)
    result = call("wait_for_job", job.id, on_event=heard.append)
    assert result.files == server.kiln.generate("a red circle", **options).files
    assert (result.seeds, result.usage.output_pixels) == ([4, 5], 2 * 64 * 64)
    assert call("download_job", job.id).files == result.files
    for ended in (heard[-1], call("get_job", job.id), call("watch_job", job.id)):
        assert (ended.state, job_error(ended)) == (JobState.JOB_STATE_SUCCEEDED, None)
        assert [(each.seed, each.data) for each in ended.response.images] == [(4, b""), (5, b"")]


def test_a_failed_job_raises_what_generate_does(call, server):
    options = SMALL | {"height": 72, "miss_policy": "fail"}
    with pytest.raises(EngineMissError) as direct:
        server.kiln.generate("", **options)
    job = call("submit_job", "", **options)
    for method in ("wait_for_job", "download_job"):
        with pytest.raises(EngineMissError) as caught:
            call(method, job.id)
        assert (str(caught.value), vars(caught.value)) == (str(direct.value), vars(direct.value))


def test_a_retried_submit_makes_one_job(call, server):
    before = {job.id for job in server.kiln.list_jobs()}
    server.keys.clear()
    server.lost.append(UnavailableError("the reply was lost"))
    job = call("submit_job", "", **SMALL)
    assert server.keys == [job.idempotency_key] * 2
    assert {each.id for each in server.kiln.list_jobs()} - before == {job.id}


def test_a_key_gives_the_same_job_with_no_seed_and_refuses_another_request(call, request):
    options = SMALL | {"idempotency_key": request.node.name}
    assert call("submit_job", "a", **options).id == call("submit_job", "a", **options).id
    with pytest.raises(AlreadyExistsError):
        call("submit_job", "b", **options)


def test_a_wait_that_times_out_leaves_the_job_and_a_cancel_ends_it(call, held):
    with pytest.raises(DeadlineExceededError):
        call("wait_for_job", held.id, timeout=0.2)
    assert not call("get_job", held.id).HasField("end_time")
    call("cancel_job", held.id)
    assert call("watch_job", held.id).state == JobState.JOB_STATE_CANCELLED
    with pytest.raises(FailedPreconditionError, match="cancelled"):
        call("wait_for_job", held.id)


def test_a_watch_that_was_answered_outlasts_its_retries(call, server, held, monkeypatch):
    def cancel_at_last(job):
        if not server.cuts:
            server.kiln.cancel_job(job.id)

    monkeypatch.setattr(retries, "_BACKOFF_SECONDS", (0.01,))
    server.cuts += "closed", "broken", *["away"] * 5, "broken"
    ended = call("watch_job", held.id, on_event=cancel_at_last, retries=1)
    assert (ended.state, server.cuts) == (JobState.JOB_STATE_CANCELLED, [])


def test_a_watch_gives_up_with_no_retries_or_no_server(call, server, held):
    server.cuts.append("closed")
    with pytest.raises(UnavailableError, match="ended before the job did"):
        call("watch_job", held.id, retries=0)
    with pytest.raises(UnavailableError, match="cannot reach"):
        call("watch_job", held.id, address=free_address(), retries=1)


def test_a_list_follows_its_pages(call, server):
    ids = [server.kiln.submit_job("", **HELD).id for _ in range(3)]
    for each in ids:
        server.kiln.cancel_job(each)
        server.kiln.watch_job(each)
    listed = call("list_jobs", "cancelled", page_size=2)
    assert [job.id for job in listed[:3]] == ids[::-1]
    assert {job.state for job in listed} == {JobState.JOB_STATE_CANCELLED}


@pytest.mark.parametrize(
    ("method", "argument", "options", "kind", "field"),
    [
        ("submit_job", "", {"width": 65}, InvalidArgumentError, "width"),
        ("submit_job", "", {"preview_every": 1}, InvalidArgumentError, "preview_every"),
        ("submit_job", "", {"idempotency_key": "k" * 256}, InvalidArgumentError, "idempotency_key"),
        ("list_jobs", "done", {}, InvalidArgumentError, "state"),
        ("list_jobs", None, {"page_size": 1001}, InvalidArgumentError, "page_size"),
        ("wait_for_job", 3, {}, InvalidArgumentError, "id"),
        ("get_job", "none", {}, NotFoundError, "id"),
    ],
)
def test_bad_input_names_its_field(call, method, argument, options, kind, field):
    with pytest.raises(kind) as caught:
        call(method, argument, **options)
    assert caught.value.field == field
