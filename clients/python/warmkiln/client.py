"""The blocking client of the inference service."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, Self, Unpack

import grpc
from opentelemetry.trace import TracerProvider
from tenacity import Retrying

from warmkiln import calls, jobs
from warmkiln.context import Headers
from warmkiln.errors import typed_errors
from warmkiln.messages import ImageInput, message
from warmkiln.retries import DEFAULT_RETRIES, RetryPolicy
from warmkiln.transport import CHANNEL_OPTIONS, INFERENCE_ADDRESS, Tls
from warmkiln.v1 import inference_pb2 as pb
from warmkiln.v1.engine_pb2 import EngineStatus, EngineUse
from warmkiln.v1.inference_pb2_grpc import InferenceServiceStub


class Connection:
    """A channel that closes with its `with` block."""

    def __init__(self, address: str, tls: Tls | None = None) -> None:
        self.address = address
        if tls is None:
            self._channel = grpc.insecure_channel(address, CHANNEL_OPTIONS)
        else:
            credentials = grpc.ssl_channel_credentials(tls.ca, tls.key, tls.certificate)
            self._channel = grpc.secure_channel(address, credentials, CHANNEL_OPTIONS)

    def close(self) -> None:
        self._channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @contextmanager
    def _streaming(self, call: Any) -> Iterator[None]:
        """Tells the server to stop if the caller does, as on Ctrl-C."""
        try:
            with typed_errors(self.address):
                yield
        finally:
            call.cancel()


class Client(Connection):
    """Safe to share between threads. Timeouts are in seconds, and failures are WarmkilnErrors."""

    def __init__(
        self,
        address: str = INFERENCE_ADDRESS,
        *,
        token: str | None = None,
        tls: Tls | None = None,
        tracer_provider: TracerProvider | None = None,
        retries: int = DEFAULT_RETRIES,
    ) -> None:
        """Spans go to the application's own tracer provider, unless another is given."""
        self._channels = calls.ChannelFactory(address, token, tracer_provider, retries)
        super().__init__(address, tls)
        self._stub = InferenceServiceStub(self._channel)

    def generate(
        self,
        prompt: str,
        *,
        on_event: calls.GenerateListener | None = None,
        preview_every: int = 0,
        request_id: str | None = None,
        timeout: float | None = None,
        **options: Unpack[calls.GenerateOptions],
    ) -> calls.Generation:
        """Make images or videos. `on_event` gets each attempt's events, but not its result."""
        request = calls.generate_request(prompt, preview_every, options)
        return self._read("GenerateStream", request, on_event, timeout, request_id).generation()

    def upscale(
        self,
        image: ImageInput,
        name: str,
        *,
        on_event: calls.GenerateListener | None = None,
        request_id: str | None = None,
        timeout: float | None = None,
        **options: Unpack[calls.UpscaleOptions],
    ) -> calls.Generation:
        """Enlarge one picture with the upscaler of that name."""
        request = calls.upscale_request(image, name, options)
        return self._read("UpscaleStream", request, on_event, timeout, request_id).generation()

    def submit_job(
        self,
        prompt: str,
        *,
        idempotency_key: str | None = None,
        request_id: str | None = None,
        timeout: float | None = None,
        **options: Unpack[calls.GenerateOptions],
    ) -> pb.Job:
        """Store a request, which runs whether or not this client stays."""
        request = jobs.submit_request(prompt, idempotency_key, options)
        job: pb.Job = self._ask("SubmitJob", request, timeout, request_id)
        return job

    def get_job(self, job_id: str, *, timeout: float | None = None) -> pb.Job:
        """Where it stands. Its files have no data: `download_job` gives that."""
        request = message(pb.GetJobRequest, {"id": job_id, "omit_data": True})
        job: pb.Job = self._ask("GetJob", request, timeout)
        return job

    def watch_job(
        self, job_id: str, *, on_event: jobs.JobListener | None = None, timeout: float | None = None
    ) -> pb.Job:
        """Give the job to `on_event` as it changes, and return it once it has ended in any way."""
        return self._watch(job_id, on_event, self._channels.retry_policy("WatchJob", timeout))

    def wait_for_job(
        self, job_id: str, *, on_event: jobs.JobListener | None = None, timeout: float | None = None
    ) -> calls.Generation:
        """Watch it, and then return or raise what `generate` would have."""
        retry_policy = self._channels.retry_policy("WatchJob", timeout)
        if error := jobs.job_error(self._watch(job_id, on_event, retry_policy)):
            raise error
        request = pb.DownloadJobRequest(id=job_id)
        return self._read_under(retry_policy, "DownloadJob", request).generation()

    def download_job(self, job_id: str, *, timeout: float | None = None) -> calls.Generation:
        """The result of a job that has ended, of any size."""
        request = message(pb.DownloadJobRequest, {"id": job_id})
        return self._read("DownloadJob", request, None, timeout).generation()

    def cancel_job(self, job_id: str, *, timeout: float | None = None) -> pb.Job:
        """One that has ended stays as it is."""
        request = message(pb.CancelJobRequest, {"id": job_id})
        job: pb.Job = self._ask("CancelJob", request, timeout)
        return job

    def list_jobs(
        self,
        state: jobs.StateName | int | None = None,
        *,
        page_size: int | None = None,
        timeout: float | None = None,
    ) -> Iterator[pb.Job]:
        """The newest first. Each page is fetched as it is reached, and has its own timeout."""
        request = message(pb.ListJobsRequest, {"state": state, "page_size": page_size})
        while True:
            page = self._ask("ListJobs", request, timeout)
            yield from page.jobs
            if not page.next_page_token:
                return
            request.page_token = page.next_page_token

    def compile(
        self,
        sizes: Iterable[tuple[int, int]] = (),
        batch_sizes: Iterable[int] = (),
        *,
        on_event: calls.CompileListener | None = None,
        timeout: float | None = None,
        **options: Unpack[calls.CompileOptions],
    ) -> list[EngineUse]:
        """Get engines ready for each (width, height) at each batch size."""
        request = calls.compile_request(sizes, batch_sizes, options)
        return self._read("Compile", request, on_event, timeout).every("engine")

    def compile_dry_run(
        self,
        sizes: Iterable[tuple[int, int]] = (),
        batch_sizes: Iterable[int] = (),
        *,
        on_event: calls.CompileListener | None = None,
        timeout: float | None = None,
        **options: Unpack[calls.CompileOptions],
    ) -> list[EngineStatus]:
        """Say where each engine that `compile` needs stands, and load and build nothing."""
        request = calls.compile_request(sizes, batch_sizes, options, dry_run=True)
        return self._read("Compile", request, on_event, timeout).every("progress")

    def reload(
        self, *, on_event: calls.ReloadListener | None = None, timeout: float | None = None
    ) -> list[pb.Change]:
        """Pick up new and changed models and LoRAs. If one fails, this raises after the rest."""
        return self._read("Reload", pb.ReloadRequest(), on_event, timeout).every("change")

    def list_models(self, timeout: float | None = None) -> list[pb.Model]:
        return list(self.catalogue(timeout).models)

    def catalogue(self, timeout: float | None = None) -> pb.ListModelsResponse:
        """The models, the LoRAs, and what did not load."""
        response: pb.ListModelsResponse = self._ask("ListModels", pb.ListModelsRequest(), timeout)
        return response

    def list_engines(self, timeout: float | None = None) -> list[EngineStatus]:
        return list(self._ask("ListEngines", pb.ListEnginesRequest(), timeout).engines)

    def server_info(self, timeout: float | None = None) -> pb.GetServerInfoResponse:
        request = pb.GetServerInfoRequest()
        response: pb.GetServerInfoResponse = self._ask("GetServerInfo", request, timeout)
        return response

    def _ask(
        self, method: str, request: object, timeout: float | None, request_id: str | None = None
    ) -> Any:
        retry_policy = self._channels.retry_policy(method, timeout)
        for attempt in Retrying(**retry_policy.policy):
            with attempt, self._channels.call(method, request, request_id) as headers:
                response = getattr(self._stub, method)(request, retry_policy.seconds_left, headers)
        return response

    def _read(
        self,
        method: str,
        request: object,
        listener: Callable[[Any], object] | None,
        timeout: float | None,
        request_id: str | None = None,
    ) -> calls.Reply:
        retry_policy = self._channels.retry_policy(method, timeout)
        return self._read_under(retry_policy, method, request, listener, request_id)

    def _read_under(
        self,
        retry_policy: RetryPolicy,
        method: str,
        request: object,
        listener: Callable[[Any], object] | None = None,
        request_id: str | None = None,
    ) -> calls.Reply:
        reply = calls.Reply(listener)
        for attempt in Retrying(**retry_policy.policy):
            with attempt, self._channels.call(method, request, request_id) as headers:
                reply.begin()
                self._stream(method, request, retry_policy.seconds_left, headers, reply.take)
        return reply

    def _watch(
        self, job_id: str, listener: jobs.JobListener | None, retry_policy: RetryPolicy
    ) -> pb.Job:
        request = message(pb.WatchJobRequest, {"id": job_id, "omit_data": True})
        watch = jobs.JobWatch(listener, retry_policy)
        for attempt in Retrying(**retry_policy.policy):
            with attempt, self._channels.call("WatchJob", request) as headers:
                self._stream("WatchJob", request, retry_policy.seconds_left, headers, watch.take)
                jobs.check_ended(watch.job)
        return watch.job

    def _stream(
        self,
        method: str,
        request: object,
        timeout: float | None,
        headers: Headers,
        take: Callable[[Any], None],
    ) -> None:
        call = getattr(self._stub, method)(request, timeout, headers)
        with self._streaming(call):
            for event in call:
                take(event)
