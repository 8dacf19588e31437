"""Both clients, against a real server whose first attempts fail."""

import asyncio
import time
from dataclasses import dataclass, field

import grpc
import pytest

from tests.support.servers import inference_server
from warmkiln import (
    AsyncClient,
    Client,
    InvalidArgumentError,
    ResourceExhaustedError,
    UnavailableError,
)
from warmkiln.transport import PUSHBACK_TRAILER
from warmkiln.v1 import inference_pb2 as pb
from warmkiln.v1.inference_pb2_grpc import InferenceServiceStub
from warmkiln_service.rpc.servicer import InferenceServicer


@dataclass
class Trouble:
    address: str = ""
    errors: list = field(default_factory=list)
    arrivals: list = field(default_factory=list)  # each as (time, request)

    def around(self, method):
        async def troubled(servicer, request, context):
            self.arrivals.append((time.monotonic(), request))
            async for event in method(servicer, request, context):
                if self.errors and event.WhichOneof("event") == "done":  # the image has been sent
                    break
                yield event
            if self.errors:
                raise self.errors.pop(0)

        return troubled


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    trouble = Trouble()
    with pytest.MonkeyPatch.context() as patch:
        for name in ("GenerateStream", "Reload"):
            patch.setattr(InferenceServicer, name, trouble.around(getattr(InferenceServicer, name)))
        with inference_server(tmp_path_factory.mktemp("data"), backend="eager") as trouble.address:
            yield trouble


@pytest.fixture
def trouble(server):
    server.errors.clear()
    server.arrivals.clear()
    return server


@pytest.fixture(params=["blocking", "async"])
def call(request, trouble):
    def blocking(method, *arguments, retries=3, **options):
        with Client(trouble.address, retries=retries) as kiln:
            return getattr(kiln, method)(*arguments, **options)

    async def awaited(method, *arguments, retries=3, **options):
        async with AsyncClient(trouble.address, retries=retries) as kiln:
            return await getattr(kiln, method)(*arguments, **options)

    if request.param == "blocking":
        return blocking
    return lambda *arguments, **options: asyncio.run(awaited(*arguments, **options))


def test_a_retry_waits_as_long_as_asked_and_draws_the_same_picture(call, trouble):
    trouble.errors += UnavailableError("draining"), ResourceExhaustedError("busy", retry_after=1)
    result = call("generate", "a red circle", steps=1)
    times, requests = zip(*trouble.arrivals, strict=True)
    assert [each.request.seed for each in requests] == result.seeds * 3
    assert (result.attempts, times[2] - times[1] >= 1) == (3, True)
    assert result.files == call("generate", "a red circle", steps=1, seed=result.seeds[0]).files
    assert result.seeds != call("generate", "a red circle", steps=1).seeds


@pytest.mark.parametrize(
    ("error", "options", "attempts"),
    [
        (UnavailableError("draining"), {"retries": 1}, 2),
        (UnavailableError("draining"), {"retries": 0}, 1),
        (InvalidArgumentError("bad"), {}, 1),
        (ResourceExhaustedError("out of memory"), {}, 1),
        (ResourceExhaustedError("for an hour", retry_after=3600), {}, 1),
        (ResourceExhaustedError("past the timeout", retry_after=100), {"timeout": 60}, 1),
    ],
)
def test_it_gives_up_when_waiting_cannot_help(call, trouble, error, options, attempts):
    trouble.errors += [error] * 3
    with pytest.raises(type(error), match=str(error)):
        call("generate", "", steps=1, width=32, height=32, **options)
    assert len(trouble.arrivals) == attempts


def test_a_reload_is_sent_once(call, trouble):
    trouble.errors.append(UnavailableError("draining"))
    with pytest.raises(UnavailableError):
        call("reload")
    assert len(trouble.arrivals) == 1


@pytest.mark.parametrize("retries", [-1, 101, 1.5, "3"])
def test_a_bad_number_of_retries_is_refused(call, retries):
    with pytest.raises(InvalidArgumentError, match="from 0 to 100"):
        call("list_models", retries=retries)


def test_a_bare_client_is_told_the_delay_as_grpcs_own_retries_read_it(trouble):
    trouble.errors.append(ResourceExhaustedError("busy", retry_after=1.5))
    with grpc.insecure_channel(trouble.address) as channel, pytest.raises(grpc.RpcError) as caught:
        list(InferenceServiceStub(channel).Reload(pb.ReloadRequest()))
    assert dict(caught.value.trailing_metadata())[PUSHBACK_TRAILER] == "1500"
