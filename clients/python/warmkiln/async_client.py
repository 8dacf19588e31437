"""The asyncio client of the inference service."""

from collections.abc import AsyncIterator, Callable, Iterable
from typing import Any, Self, Unpack

import grpc.aio
from opentelemetry.trace import TracerProvider
from tenacity import AsyncRetrying

from warmkiln import calls, jobs
from warmkiln.context import Headers
from warmkiln.messages import ImageInput, message
from warmkiln.retries import DEFAULT_RETRIES, RetryPolicy
from warmkiln.transport import CHANNEL_OPTIONS, INFERENCE_ADDRESS, Tls
from warmkiln.v1 import inference_pb2 as pb
from warmkiln.v1.engine_pb2 import EngineStatus, EngineUse
from warmkiln.v1.inference_pb2_grpc import InferenceServiceStub


class AsyncClient:
    """Has the methods of `Client`, as coroutines. Cancelling one stops its request."""

    def __init__(
        self,
        address: str = INFERENCE_ADDRESS,
        *,
        token: str | None = None,
        tls: Tls | None = None,
        tracer_provider: TracerProvider | None = None,
        retries: int = DEFAULT_RETRIES,
    ) -> None:
        self.address = address
        self._channels = calls.ChannelFactory(address, token, tracer_provider, retries)
        if tls is None:
            self._channel = grpc.aio.insecure_channel(address, CHANNEL_OPTIONS)
        else:
            credentials = grpc.ssl_channel_credentials(tls.ca, tls.key, tls.certificate)
            self._channel = grpc.aio.secure_channel(address, credentials, CHANNEL_OPTIONS)
        self._stub = InferenceServiceStub(self._channel)

    async def close(self) -> None:
        await self._channel.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def generate(
        self,
        prompt: str,
        *,
        on_event: calls.GenerateListener | None = None,
        preview_every: int = 0,
        request_id: str | None = None,
        timeout: float | None = None,
        **options: Unpack[calls.GenerateOptions],
    ) -> calls.Generation:
        request = calls.generate_request(prompt, preview_every, options)
        reply = await self._read("GenerateStream", request, on_event, timeout, request_id)
        return reply.generation()

    async def upscale(
        self,
        image: ImageInput,
        name: str,
        *,
        on_event: calls.GenerateListener | None = None,
        request_id: str | None = None,
        timeout: float | None = None,
        **options: Unpack[calls.UpscaleOptions],
    ) -> calls.Generation:
        request = calls.upscale_request(image, name, options)
        reply = await self._read("UpscaleStream", request, on_event, timeout, request_id)
        return reply.generation()

    async def submit_job(
        self,
        prompt: str,
        *,
        idempotency_key: str | None = None,
        request_id: str | None = None,
        timeout: float | None = None,
        **options: Unpack[calls.GenerateOptions],
    ) -> pb.Job:
        request = jobs.submit_request(prompt, idempotency_key, options)
        job: pb.Job = await self._ask("SubmitJob", request, timeout, request_id)
        return job

    async def get_job(self, job_id: str, *, timeout: float | None = None) -> pb.Job:
        request = message(pb.GetJobRequest, {"id": job_id, "omit_data": True})
        job: pb.Job = await self._ask("GetJob", request, timeout)
        return job

    async def watch_job(
        self, job_id: str, *, on_event: jobs.JobListener | None = None, timeout: float | None = None
    ) -> pb.Job:
        return await self._watch(job_id, on_event, self._channels.retry_policy("WatchJob", timeout))

    async def wait_for_job(
        self, job_id: str, *, on_event: jobs.JobListener | None = None, timeout: float | None = None
    ) -> calls.Generation:
        retry_policy = self._channels.retry_policy("WatchJob", timeout)
        if error := jobs.job_error(await self._watch(job_id, on_event, retry_policy)):
            raise error
        request = pb.DownloadJobRequest(id=job_id)
        return (await self._read_under(retry_policy, "DownloadJob", request)).generation()

    async def download_job(self, job_id: str, *, timeout: float | None = None) -> calls.Generation:
        request = message(pb.DownloadJobRequest, {"id": job_id})
        return (await self._read("DownloadJob", request, None, timeout)).generation()

    async def cancel_job(self, job_id: str, *, timeout: float | None = None) -> pb.Job:
        request = message(pb.CancelJobRequest, {"id": job_id})
        job: pb.Job = await self._ask("CancelJob", request, timeout)
        return job

    async def list_jobs(
        self,
        state: jobs.StateName | int | None = None,
        *,
        page_size: int | None = None,
        timeout: float | None = None,
    ) -> AsyncIterator[pb.Job]:
        request = message(pb.ListJobsRequest, {"state": state, "page_size": page_size})
        while True:
            page = await self._ask("ListJobs", request, timeout)
            for job in page.jobs:
                yield job
            if not page.next_page_token:
                return
            request.page_token = page.next_page_token

    async def compile(
        self,
        sizes: Iterable[tuple[int, int]] = (),
        batch_sizes: Iterable[int] = (),
        *,
        on_event: calls.CompileListener | None = None,
        timeout: float | None = None,
        **options: Unpack[calls.CompileOptions],
    ) -> list[EngineUse]:
        request = calls.compile_request(sizes, batch_sizes, options)
        return (await self._read("Compile", request, on_event, timeout)).every("engine")

    async def compile_dry_run(
        self,
        sizes: Iterable[tuple[int, int]] = (),
        batch_sizes: Iterable[int] = (),
        *,
        on_event: calls.CompileListener | None = None,
        timeout: float | None = None,
        **options: Unpack[calls.CompileOptions],
    ) -> list[EngineStatus]:
        request = calls.compile_request(sizes, batch_sizes, options, dry_run=True)
        return (await self._read("Compile", request, on_event, timeout)).every("progress")

    async def reload(
        self, *, on_event: calls.ReloadListener | None = None, timeout: float | None = None
    ) -> list[pb.Change]:
        return (await self._read("Reload", pb.ReloadRequest(), on_event, timeout)).every("change")

    async def list_models(self, timeout: float | None = None) -> list[pb.Model]:
        return list((await self.catalogue(timeout)).models)

    async def catalogue(self, timeout: float | None = None) -> pb.ListModelsResponse:
        response: pb.ListModelsResponse = await self._ask(
            "ListModels", pb.ListModelsRequest(), timeout
        )
        return response

    async def list_engines(self, timeout: float | None = None) -> list[EngineStatus]:
        return list((await self._ask("ListEngines", pb.ListEnginesRequest(), timeout)).engines)

    async def server_info(self, timeout: float | None = None) -> pb.GetServerInfoResponse:
        request = pb.GetServerInfoRequest()
        response: pb.GetServerInfoResponse = await self._ask("GetServerInfo", request, timeout)
        return response

    async def _ask(
        self, method: str, request: object, timeout: float | None, request_id: str | None = None
    ) -> Any:
        retry_policy = self._channels.retry_policy(method, timeout)
        send = getattr(self._stub, method)
        async for attempt in AsyncRetrying(**retry_policy.policy):
            with attempt, self._channels.call(method, request, request_id) as headers:
                response = await send(request, timeout=retry_policy.seconds_left, metadata=headers)
        return response

    async def _read(
        self,
        method: str,
        request: object,
        listener: Callable[[Any], object] | None,
        timeout: float | None,
        request_id: str | None = None,
    ) -> calls.Reply:
        retry_policy = self._channels.retry_policy(method, timeout)
        return await self._read_under(retry_policy, method, request, listener, request_id)

    async def _read_under(
        self,
        retry_policy: RetryPolicy,
        method: str,
        request: object,
        listener: Callable[[Any], object] | None = None,
        request_id: str | None = None,
    ) -> calls.Reply:
        reply = calls.Reply(listener)
        async for attempt in AsyncRetrying(**retry_policy.policy):
            with attempt, self._channels.call(method, request, request_id) as headers:
                reply.begin()
                await self._stream(method, request, retry_policy.seconds_left, headers, reply.take)
        return reply

    async def _watch(
        self, job_id: str, listener: jobs.JobListener | None, retry_policy: RetryPolicy
    ) -> pb.Job:
        request = message(pb.WatchJobRequest, {"id": job_id, "omit_data": True})
        watch = jobs.JobWatch(listener, retry_policy)
        async for attempt in AsyncRetrying(**retry_policy.policy):
            with attempt, self._channels.call("WatchJob", request) as headers:
                await self._stream(
                    "WatchJob", request, retry_policy.seconds_left, headers, watch.take
                )
                jobs.check_ended(watch.job)
        return watch.job

    async def _stream(
        self,
        method: str,
        request: object,
        timeout: float | None,
        headers: Headers,
        take: Callable[[Any], None],
    ) -> None:
        call = getattr(self._stub, method)(request, timeout=timeout, metadata=headers)
        try:
            async for event in call:
                take(event)
        finally:
            call.cancel()
