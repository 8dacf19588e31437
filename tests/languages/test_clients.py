"""One scenario from Python, TypeScript and Go, and grpcurl by reflection alone."""

import base64
import io
import os
import re
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from uuid import uuid4

import grpc
import psutil
import pytest
from google.protobuf.json_format import ParseDict
from PIL import Image

from tests.languages import runners
from tests.languages.runners import digests, failure, grpcurl
from tests.support import upscalers
from tests.support.certificates import Authority
from tests.support.fakes import FakeCompiler
from tests.support.pictures import EQUAL_DB, describe, oracle, psnr
from tests.support.programs import ROOT, find_program
from tests.support.servers import eventually, free_address, inference_server, metric
from warmkiln import Client, ResourceExhaustedError, Tls, UnavailableError
from warmkiln.affinity import affinity_of
from warmkiln.transport import AFFINITY_HEADER, INFERENCE_SERVICE
from warmkiln.v1.inference_pb2 import (
    CompileRequest,
    GenerateRequest,
    SubmitJobRequest,
    WatchJobRequest,
)
from warmkiln.v1.inference_pb2_grpc import InferenceServiceStub
from warmkiln_service.rpc.servicer import InferenceServicer

TOKEN = "scenario-0123456789abcdef"
CIRCLE = {"prompt": "a red circle", "seed": 1, "steps": 20}
LARGE = {"model": "sd2", "width": 512, "height": 512, "batch_size": 8, "steps": 1, "seed": 1}
LARGE |= {"guidance_scale": 0}
SMALL = {"steps": 1, "width": 64, "height": 64}


@pytest.fixture(scope="module", params=["python", "typescript", "go"])
def language(request, tmp_path_factory):
    if request.param == "python":
        return runners.Python()
    return getattr(runners, request.param)(tmp_path_factory.mktemp(request.param))


def endings(language, address, *calls, tls=(), **usual):
    usual = {"retries": 0, "timeoutMs": 120_000} | usual
    return language.calls(address, tls, [usual | call for call in calls])


class Guarded:
    """A server with mutual TLS, a token and engines, which notes each call and can refuse some."""

    def __init__(self, home, stack):
        self.heard, self.refusals, self.pages = [], [], free_address()
        patch = stack.enter_context(pytest.MonkeyPatch.context())
        (compiler := FakeCompiler()).install(patch)
        compiler.may_finish.set()
        for name in ("GenerateStream", "Compile"):
            patch.setattr(InferenceServicer, name, self._noting(getattr(InferenceServicer, name)))
        authority = Authority(home, "authority")
        self.tls = [file.read_text() for file in (authority.file, *authority.issue("caller"))]
        (home / "token").write_text(TOKEN)
        access = dict(zip(("tls_cert", "tls_key"), authority.issue("server"), strict=True))
        access |= {"tls_client_ca": authority.file, "token_file": home / "token"}
        access |= {"compile_token_file": home / "token", "metrics_listen": self.pages}
        self.address = stack.enter_context(inference_server(home, replica="guarded", **access))
        tls = Tls(*map(str.encode, self.tls))
        self.kiln = stack.enter_context(Client(self.address, tls=tls, token=TOKEN))
        self.keys = [use.key for use in self.kiln.compile([(64, 64)])]

    def _noting(self, method):
        def noted(servicer, request, context):
            affinity = dict(context.invocation_metadata()).get(AFFINITY_HEADER)
            self.heard.append((request, affinity, time.monotonic()))
            if self.refusals:
                raise self.refusals.pop(0)
            return method(servicer, request, context)

        return noted

    def endings(self, language, *calls, **usual):
        self.heard.clear()
        return endings(language, self.address, *calls, tls=self.tls, token=TOKEN, **usual)


@pytest.fixture(scope="module")
def guarded(tmp_path_factory):
    with ExitStack() as stack:
        yield Guarded(tmp_path_factory.mktemp("guarded"), stack)


@pytest.fixture(scope="module")
def circle(eager):
    result = eager.generate(**CIRCLE)
    assert psnr(result.images[0], oracle("a red circle", 1)) >= EQUAL_DB
    return digests(result.files)


@pytest.fixture(scope="module")
def large(eager):
    files = eager.generate("", **LARGE).files
    assert sum(map(len, files)) > 4 << 20
    return digests(files)


def test_each_gets_the_same_picture_a_reply_over_4_mib_and_a_typed_error(
    language, eager, circle, large
):
    calls = CIRCLE, LARGE, {"width": 65}, {"model": "none"}
    usual = {"attempts": 1, "requestId": "scenario"}
    assert endings(language, eager.address, *({"generate": each} for each in calls)) == [
        {"images": circle, "steps": 20, **usual},
        {"images": large, "steps": 1, **usual},
        failure("INVALID_ARGUMENT", field="width"),
        failure("NOT_FOUND", field="model"),
    ]


@pytest.fixture(scope="module")
def upscaling(tmp_path_factory):
    home = tmp_path_factory.mktemp("upscaling")
    named = upscalers.written(home / "files", "realesr-general-x4v3")
    with inference_server(home, backend="eager", upscalers=named) as address:
        yield address


def test_each_upscales_to_over_4_mib(language, upscaling):
    upscalers.textured((400, 320)).save(file := io.BytesIO(), "png")
    request = {"name": "realesr-general-x4v3", "image": base64.b64encode(file.getvalue()).decode()}
    files = Client(upscaling).upscale(file.getvalue(), request["name"]).files
    assert len(files[0]) > 4 << 20
    calls = {"upscale": request}, {"upscale": request | {"name": "none"}}
    assert endings(language, upscaling, *calls) == [
        {"images": digests(files)},
        failure("NOT_FOUND", field="name"),
    ]


@pytest.fixture(scope="module")
def filming(video_zoo, tmp_path_factory):
    settings = video_zoo.settings("wan-experts-first", "wan") | {"backend": "eager"}
    with inference_server(tmp_path_factory.mktemp("filming"), **settings) as address:
        yield address


@pytest.fixture(scope="module")
def bare(filming):
    """A stub that takes a reply of any size."""
    with grpc.insecure_channel(filming, [("grpc.max_receive_message_length", -1)]) as channel:
        yield InferenceServiceStub(channel)


@pytest.fixture(scope="module")
def short_videos(bare):
    upscalers.textured((32, 32)).save(file := io.BytesIO(), "png")
    frame = base64.b64encode(file.getvalue()).decode()
    request = {"init_image": frame, "last_image": frame, "fps": 12.5, "guidance_scale_2": 2}
    request |= {"width": 32, "height": 32, "frames": 5, "steps": 1, "seed": 1, "batch_size": 2}
    request["video_format"] = "VIDEO_FORMAT_LOSSLESS"
    videos = bare.Generate(ParseDict(request, GenerateRequest())).videos
    return request, digests(each.data for each in videos)


def test_each_sends_a_videos_fields_and_gets_its_files(language, filming, short_videos):
    request, videos = short_videos
    shape = {"width": 32, "height": 32, "frames": 4}
    assert endings(language, filming, {"generate": request}, {"compile": {"shapes": [shape]}}) == [
        {"videos": videos, "steps": 2, "attempts": 1, "requestId": "scenario"},
        failure("INVALID_ARGUMENT", field="shapes[0].frames"),
    ]


@pytest.fixture(scope="module")
def long_videos(bare):
    request = {"model": "wan", "width": 192, "height": 128, "frames": 49, "batch_size": 2}
    request |= {"steps": 1, "guidance_scale": 1, "video_format": "VIDEO_FORMAT_LOSSLESS"}
    job = bare.SubmitJob(SubmitJobRequest(request=ParseDict(request, GenerateRequest())))
    *_, ended = bare.WatchJob(WatchJobRequest(id=job.id))
    files = [each.data for each in ended.response.videos]
    assert sum(map(len, files)) > 4 << 20
    return job.id, digests(files)


@pytest.mark.slow
def test_each_joins_the_chunks_of_a_jobs_videos_over_4_mib(language, filming, long_videos):
    job, videos = long_videos
    made = {"videos": videos, "pixels": 2 * 192 * 128 * 49}
    assert endings(language, filming, *about(job, "wait", "download")) == [made, made]


def test_compile_listings_misses_tls_and_tokens(language, guarded):
    assert guarded.endings(
        language,
        {"compile": {"shapes": [{"width": 64, "height": 64}]}},
        {},
        {"generate": SMALL | {"height": 72, "miss_policy": "MISS_POLICY_FAIL"}},
        {"token": "another-0123456789abcdef"},
    ) == [
        {"engines": guarded.keys},
        {"model": "demo", "loaded": 2, "replica": "guarded"},
        failure("FAILED_PRECONDITION", "ENGINE_MISS", mismatch=["height"]),
        failure("UNAUTHENTICATED"),
    ]


def test_a_retry_keeps_its_seed_and_waits_as_long_as_asked(language, guarded):
    busy = ResourceExhaustedError("busy", retry_after=1)
    guarded.refusals[:] = UnavailableError("draining"), busy
    (result,) = guarded.endings(language, {"generate": SMALL}, retries=2)
    requests, _, times = zip(*guarded.heard, strict=True)
    (seed,) = {each.request.seed for each in requests}
    assert (result["attempts"], 0 < seed < 2**53, times[2] - times[1] >= 1) == (3, True, True)
    assert result["images"] == digests(guarded.kiln.generate("", **SMALL, seed=seed).files)

    guarded.refusals[:] = busy, ResourceExhaustedError("for an hour", retry_after=3600)
    calls = {"generate": SMALL}, {"generate": SMALL, "retries": 5}
    assert guarded.endings(language, *calls) == [failure("RESOURCE_EXHAUSTED")] * 2
    assert len(guarded.heard) == 2


def test_a_deadline_and_a_cancellation_reach_the_server(language, guarded):
    long = SMALL | {"steps": 150, "scheduler": "heun"}
    made = metric(guarded.pages, "warmkiln_images_total")
    calls = {"generate": long, "timeoutMs": 300}, {"generate": long, "cancelAtStep": 1}
    assert guarded.endings(language, *calls) == [
        failure("DEADLINE_EXCEEDED", ""),
        failure("CANCELLED", ""),
    ]
    eventually(lambda: metric(guarded.pages, "warmkiln_requests") == 0)
    assert metric(guarded.pages, "warmkiln_images_total") == made


def test_each_sends_the_same_affinity(language, guarded):
    names = [{"name": name} for name in ("b", "\U0001f525", "\uff5e", "Z", "b")]
    tagged = {"prompt": "<LoRa:  é \t:1> <lora:b> <lora:> <lora:open", "loras": names}
    requests = {}, {"model": "ü", "width": 72, "batch_size": 3}, tagged
    calls = [{"generate": each} for each in requests]
    calls += [{"compile": {"shapes": [{"width": 8, "height": 16}] * count}} for count in (1, 2)]
    guarded.refusals[:] = [UnavailableError("only the header matters")] * len(calls)
    guarded.endings(language, *calls)
    expected = [ParseDict(each, GenerateRequest()) for each in requests]
    expected += [ParseDict(each["compile"], CompileRequest()) for each in calls[3:]]
    assert [affinity for _, affinity, _ in guarded.heard] == list(map(affinity_of, expected))


def submitted(run, *requests, **options):
    calls = ({"job": "submit", "request": each, **options} for each in requests)
    return [ending["id"] for ending in run(*calls)]


def about(job, *verbs):
    return [{"job": verb, "id": job} for verb in verbs]


def test_each_runs_a_job_and_lists_jobs_by_pages(language, eager):
    run = partial(endings, language, eager.address)
    key, request = str(uuid4()), SMALL | {"seed": 1}
    first, again = submitted(run, SMALL, SMALL, key=key)
    second, third = submitted(run, request, request)
    assert first == again
    made = {"images": digests(eager.generate("", **request).files), "pixels": 64 * 64}
    ended = {"state": "JOB_STATE_SUCCEEDED", "failed": False}
    *results, listed = run(
        *about(third, "wait", "download", "get", "cancel", "watch"),
        {"job": "submit", "request": request, "key": key},
        {"job": "list", "request": {"page_size": 2}},
    )
    assert results == [
        *(made, made, ended, ended, ended | {"heard": ended["state"]}),
        failure("ALREADY_EXISTS", field="idempotency_key"),
    ]
    assert listed["ids"][:3] == [third, second, first]


@pytest.fixture(scope="module")
def large_job(eager):
    return eager.submit_job("", **LARGE).id


@pytest.mark.slow
def test_each_gets_a_jobs_result_over_4_mib(language, eager, large, large_job):
    assert endings(language, eager.address, *about(large_job, "wait", "get")) == [
        {"images": large, "pixels": 8 * 512 * 512},
        {"state": "JOB_STATE_SUCCEEDED", "failed": False},
    ]


def test_a_failed_job_gives_the_typed_error(language, guarded):
    job = guarded.kiln.submit_job("", **SMALL | {"height": 72}, miss_policy="fail").id
    miss = failure("FAILED_PRECONDITION", "ENGINE_MISS", mismatch=["height"])
    assert guarded.endings(language, *about(job, "wait", "download", "get")) == [
        *(miss, miss),
        {"state": "JOB_STATE_FAILED", "failed": True},
    ]


@pytest.mark.slow
@pytest.mark.parametrize("site", ["disk"], indirect=True)
def test_each_cancels_a_job_and_waits_through_a_kill_and_a_drain(language, fleet):
    def watched(replica):
        connections = psutil.Process(replica.process.pid).net_connections
        port = int(address.rpartition(":")[2])
        eventually(lambda: any(each.raddr and each.laddr.port == port for each in connections()))
        time.sleep(2)  # nothing outside the client shows that it has had its first reply
        return replica

    address, request = free_address(), SMALL | {"seed": 1}
    start = partial(fleet.replica, "one", fleet.cache().address, "--backend=eager", listen=address)
    run = partial(endings, language, address, retries=1)
    replica = start("--max-running-jobs=0")
    job, unwanted = submitted(run, request, request)
    assert run(*about(unwanted, "cancel", "wait")) == [
        {"state": "JOB_STATE_CANCELLED", "failed": False},
        failure("FAILED_PRECONDITION", field="id"),
    ]
    with ThreadPoolExecutor() as threads:
        waiting = threads.submit(run, *about(job, "wait"))
        watched(replica).kill()
        watched(replica := start("--max-running-jobs=0")).signal(signal.SIGTERM)
        replica.process.join()
        files = start().client.generate("", **request).files
        assert waiting.result() == [{"images": digests(files), "pixels": 64 * 64}]


@pytest.mark.parametrize("language", ["typescript", "go"], indirect=True)
def test_the_example_draws_a_circle(language, eager, tmp_path):
    assert "step 20 of 20" in runners.run(*language.example, eager.address, cwd=tmp_path)
    assert describe(Image.open(tmp_path / "circle.png").convert("RGB")) == ("red", "circle")


def test_grpcurl_gets_the_same_picture_and_an_errors_details(eager, circle):
    assert INFERENCE_SERVICE in grpcurl(eager.address, "list").split()
    assert runners.drawn_by_grpcurl(eager.address, CIRCLE) == circle
    with pytest.raises(AssertionError, match=r'(?s)InvalidArgument.*"field": "width"'):
        runners.drawn_by_grpcurl(eager.address, {"width": 65})


def test_the_manuals_grpcurl_commands_run(eager, tmp_path):
    manual = (ROOT / "docs/clients.md").read_text()
    (script,) = re.findall(r"```sh\n(grpcurl .*?)```", manual, re.DOTALL)
    folder = Path(find_program("grpcurl", "grpcurl")).parent
    environment = os.environ | {"PATH": f"{folder}:{os.environ['PATH']}"}
    command = "bash", "-euo", "pipefail", "-c", script.replace("localhost:50051", eager.address)
    runners.run(*command, cwd=tmp_path, env=environment)
    assert describe(Image.open(tmp_path / "circle.png").convert("RGB")) == ("red", "circle")


@pytest.mark.parametrize(
    ("call", "field", "advice"),
    [
        ("generate({negative_prompt: 'a'})", "negative_prompt", "write negativePrompt"),
        ("generate({batch_size: 2})", "batch_size", "write batchSize"),
        ("generate({loras: [{name: 'a', weight: 1}]})", "loras[0].weight", "name, scale"),
        ("generate({hires: false})", "hires", "be left out"),
        ("generate({}, {preview_every: 1})", "preview_every", "write previewEvery"),
        ("submitJob({}, {idempotency_key: 'a'})", "idempotency_key", "write idempotencyKey"),
        pytest.param("waitForJob({id: 'a'})", "id", "must be a string", marks=pytest.mark.slow),
        pytest.param("listJobs({state: 'a'}).next()", "state", "JobState", marks=pytest.mark.slow),
        ("compile({requests: [{clip_skip: 1}]})", "requests[0].clip_skip", "write clipSkip"),
    ],
)
def test_plain_javascript_is_told_of_a_key_that_would_be_dropped(eager, call, field, advice):
    script = f"""
        import {{ Client }} from "./dist/src/index.js";
        const client = new Client("{eager.address}");
        await client.{call}.catch((error) => console.log(error.field, error.message));
        client.close();
    """
    command = find_program("node"), "--input-type=module", "--eval", script
    said = runners.run(*command, cwd=ROOT / "clients/node")
    assert (said.partition(" ")[0], advice in said) == (field, True)
