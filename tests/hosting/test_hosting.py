import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from grpc_reflection.v1alpha import reflection_pb2

from tests.support.servers import cache_server, free_address, health, inference_server
from warmkiln import Client, UnavailableError
from warmkiln_service.serving import replica


@pytest.fixture(params=["CacheService", "InferenceService"])
def service(request, eager, tmp_path):
    with cache_server(tmp_path) as cache:
        address = cache if request.param == "CacheService" else eager.address
        with grpc.insecure_channel(address) as channel:
            yield f"warmkiln.v1.{request.param}", channel


def test_a_ready_service_is_healthy(service):
    name, channel = service
    assert health(channel) == health(channel, name) == "SERVING"


@pytest.mark.parametrize("version", ["v1", "v1alpha"])
def test_reflection_lists_and_describes_the_service(service, version):
    name, channel = service
    question = reflection_pb2.ServerReflectionRequest
    ask = channel.stream_stream(
        f"/grpc.reflection.{version}.ServerReflection/ServerReflectionInfo",
        question.SerializeToString,
        reflection_pb2.ServerReflectionResponse.FromString,
    )
    listing, file = ask(iter([question(list_services=""), question(file_containing_symbol=name)]))
    assert name in [each.name for each in listing.list_services_response.service]
    assert (
        name.rpartition(".")[2].encode() in file.file_descriptor_response.file_descriptor_proto[0]
    )


def test_a_server_that_is_loading_says_so(tmp_path, monkeypatch):
    may_load, load, address = threading.Event(), replica.load_repository, free_address()
    monkeypatch.setattr(
        replica, "load_repository", lambda *given: may_load.wait(60) and load(*given)
    )
    server = inference_server(tmp_path, address, backend="eager")
    with ThreadPoolExecutor(1) as thread, grpc.insecure_channel(address) as channel:
        started = thread.submit(server.__enter__)
        try:
            assert (health(channel), health(channel, "liveness")) == ("NOT_SERVING", "SERVING")
            with pytest.raises(UnavailableError, match="loading its models"):
                Client(address, retries=0).generate("")
            may_load.set()
            started.result()
            assert health(channel) == "SERVING"
        finally:
            may_load.set()
            started.result()
            server.__exit__(None, None, None)
