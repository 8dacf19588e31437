"""What every call meets first: rights, the count of open calls, and whether the server takes any.

It imports no torch, so that the server answers from its first second.
"""

from collections.abc import AsyncIterator, Iterator
from contextlib import aclosing, contextmanager
from typing import Any

from warmkiln.errors import PermissionDeniedError, UnauthenticatedError, UnavailableError
from warmkiln.v1.inference_pb2_grpc import InferenceServiceServicer
from warmkiln_hosting.tokens import presented
from warmkiln_service.config.access import Right
from warmkiln_service.config.settings import Settings
from warmkiln_service.serving.generation.admission import Admission


class AuthServicer(InferenceServiceServicer):
    def __init__(self, settings: Settings) -> None:
        self.servicer: Any = None  # set once the models are loaded
        self.closed_because = "loading its models"
        self._rights = settings.rights()
        self._certificates_suffice = bool(settings.tls_client_ca and not settings.token_file)
        self._open = Admission(settings.max_open_calls, "{} calls are open")

    async def Generate(self, request: Any, context: Any) -> Any:
        with self._entered("generate", context):
            return await self.servicer.Generate(request, context)

    def GenerateStream(self, request: Any, context: Any) -> AsyncIterator[Any]:
        return self._stream("generate", "GenerateStream", request, context)

    async def Upscale(self, request: Any, context: Any) -> Any:
        with self._entered("generate", context):
            return await self.servicer.Upscale(request, context)

    def UpscaleStream(self, request: Any, context: Any) -> AsyncIterator[Any]:
        return self._stream("generate", "UpscaleStream", request, context)

    def Compile(self, request: Any, context: Any) -> AsyncIterator[Any]:
        return self._stream("compile", "Compile", request, context)

    def Reload(self, request: Any, context: Any) -> AsyncIterator[Any]:
        return self._stream("reload", "Reload", request, context)

    async def ListModels(self, request: Any, context: Any) -> Any:
        with self._entered("generate", context, only_looks=True):
            return await self.servicer.ListModels(request, context)

    async def ListEngines(self, request: Any, context: Any) -> Any:
        with self._entered("generate", context, only_looks=True):
            return await self.servicer.ListEngines(request, context)

    async def ListShapes(self, request: Any, context: Any) -> Any:
        with self._entered("generate", context, only_looks=True):
            return await self.servicer.ListShapes(request, context)

    async def GetServerInfo(self, request: Any, context: Any) -> Any:
        with self._entered("generate", context, only_looks=True):
            return await self.servicer.GetServerInfo(request, context)

    async def _stream(
        self, right: Right, method: str, request: Any, context: Any
    ) -> AsyncIterator[Any]:
        with self._entered(right, context):
            async with aclosing(getattr(self.servicer, method)(request, context)) as events:
                async for event in events:
                    yield event

    @contextmanager
    def _entered(self, right: Right, context: Any, only_looks: bool = False) -> Iterator[None]:
        self._require(right, context)
        if self.closed_because and not (only_looks and self.servicer):
            raise UnavailableError(f"the server is {self.closed_because}: try again", retry_after=1)
        with self._open.admit():
            yield

    def _require(self, right: Right, context: Any) -> None:
        if not self._rights:
            return
        token = presented(context)
        held = None if token is None else self._rights.current().get(token)
        if token is None and self._certificates_suffice:
            held = {"generate"}
        if not held:
            problem = "needs a token" if token is None else "does not know this token"
            raise UnauthenticatedError(
                f"the server {problem}: send `authorization: Bearer TOKEN`, or give --token-file"
            )
        if right not in held:
            raise PermissionDeniedError(f"this needs a token from the server's {right}_token_file")
