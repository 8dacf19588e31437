"""What every call meets first: rights, the count of open calls, and whether the server takes any.

It imports no torch, so that the server answers from its first second.
"""

from collections.abc import AsyncIterator, Iterator
from contextlib import aclosing, contextmanager
from typing import Any

from warmkiln.errors import PermissionDeniedError, UnavailableError
from warmkiln.v1.inference_pb2_grpc import InferenceServiceServicer
from warmkiln_service.config.settings import Settings
from warmkiln_service.config.tokens import Right
from warmkiln_service.rpc.identities import Identities
from warmkiln_service.serving.generation.admission import Admission


class AuthServicer(InferenceServiceServicer):
    def __init__(self, settings: Settings, identities: Identities) -> None:
        self.servicer: Any = None  # set once the models are loaded
        self.closed_because = "loading its models"
        self._identities = identities
        self._open = Admission(settings.max_open_calls, "{} calls are open", identities.weights)

    async def Generate(self, request: Any, context: Any) -> Any:
        return await self._call("generate", "Generate", request, context)

    def GenerateStream(self, request: Any, context: Any) -> AsyncIterator[Any]:
        return self._stream("generate", "GenerateStream", request, context)

    async def Upscale(self, request: Any, context: Any) -> Any:
        return await self._call("generate", "Upscale", request, context)

    def UpscaleStream(self, request: Any, context: Any) -> AsyncIterator[Any]:
        return self._stream("generate", "UpscaleStream", request, context)

    def Compile(self, request: Any, context: Any) -> AsyncIterator[Any]:
        return self._stream("compile", "Compile", request, context)

    def Reload(self, request: Any, context: Any) -> AsyncIterator[Any]:
        return self._stream("reload", "Reload", request, context)

    async def ListModels(self, request: Any, context: Any) -> Any:
        return await self._call(None, "ListModels", request, context)

    async def ListEngines(self, request: Any, context: Any) -> Any:
        return await self._call(None, "ListEngines", request, context)

    async def ListShapes(self, request: Any, context: Any) -> Any:
        return await self._call(None, "ListShapes", request, context)

    async def GetServerInfo(self, request: Any, context: Any) -> Any:
        return await self._call(None, "GetServerInfo", request, context)

    async def SubmitJob(self, request: Any, context: Any) -> Any:
        return await self._call("generate", "SubmitJob", request, context)

    async def GetJob(self, request: Any, context: Any) -> Any:
        return await self._call(None, "GetJob", request, context)

    def WatchJob(self, request: Any, context: Any) -> AsyncIterator[Any]:
        return self._stream(None, "WatchJob", request, context)

    def DownloadJob(self, request: Any, context: Any) -> AsyncIterator[Any]:
        return self._stream(None, "DownloadJob", request, context)

    async def CancelJob(self, request: Any, context: Any) -> Any:
        return await self._call(None, "CancelJob", request, context)

    async def ListJobs(self, request: Any, context: Any) -> Any:
        return await self._call(None, "ListJobs", request, context)

    async def _call(self, right: Right | None, method: str, request: Any, context: Any) -> Any:
        with self._entered(right, context):
            return await getattr(self.servicer, method)(request, context)

    async def _stream(
        self, right: Right | None, method: str, request: Any, context: Any
    ) -> AsyncIterator[Any]:
        with self._entered(right, context):
            async with aclosing(getattr(self.servicer, method)(request, context)) as events:
                async for event in events:
                    yield event

    @contextmanager
    def _entered(self, right: Right | None, context: Any) -> Iterator[None]:
        """A call that needs no right starts no work, so a server that is closed answers it too."""
        holder = self._identities.holder(context)
        if right and right not in holder.rights:
            owner = "a caller's " if right == "generate" else f"the server's {right}_"
            raise PermissionDeniedError(f"this needs a token from {owner}token_file")
        if self.closed_because and (right or not self.servicer):
            raise UnavailableError(f"the server is {self.closed_because}: try again", retry_after=1)
        with self._open.admit(holder.caller):
            yield
