"""The inference service as a running server. It is healthy once its models are loaded."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from warmkiln.v1.inference_pb2_grpc import add_InferenceServiceServicer_to_server
from warmkiln_cache.hosting.server import Server
from warmkiln_service.rpc.servicer import InferenceServicer
from warmkiln_service.serving.replica import open_replica
from warmkiln_service.settings import Settings


@asynccontextmanager
async def inference_service(server: Server, settings: Settings) -> AsyncIterator[None]:
    servicer = InferenceServicer()
    add_InferenceServiceServicer_to_server(servicer, server.grpc)
    async with server.running(), open_replica(settings) as replica:
        servicer.replica = replica
        await server.set_ready(True)
        try:
            yield
        finally:
            await server.stop()  # while the replica can still finish what it has accepted
