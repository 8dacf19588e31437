"""What a request needs to know of the models. Nothing is kept, as each token sees its own."""

import re
from dataclasses import dataclass
from typing import Self

from starlette.requests import Request

from warmkiln.cli.model_names import NO_BATCH, open_model
from warmkiln.errors import InvalidArgumentError, NotFoundError, quoted
from warmkiln.messages import message
from warmkiln.v1 import inference_pb2 as pb
from warmkiln_service.gateway.upstream import Upstream

OPENAIS_IMAGE_MODELS = re.compile(r"(dall-e|gpt-image|chatgpt-image)-.*")
OPENAIS_VIDEO_MODELS = re.compile(r"sora-.*")


@dataclass(frozen=True)
class ChosenModel:
    name: str  # to send
    model: pb.Model | None  # unless the server lists it under no such name
    warnings: list[str]


@dataclass
class Models:
    """Those that one caller may use."""

    upstream: Upstream
    caller: Request
    listed: pb.ListModelsResponse

    @classmethod
    async def of(cls, upstream: Upstream, caller: Request) -> Self:
        listed = await upstream.ask("ListModels", pb.ListModelsRequest(), caller)
        return cls(upstream, caller, listed)

    @property
    def names(self) -> list[str]:
        return [*(each.name for each in self.listed.models), *self.listed.checkpoints]

    def stands_for_any(self, name: str, openais: re.Pattern[str]) -> bool:
        """Many tools have one of OpenAI's names built in."""
        return not name or bool(openais.fullmatch(name) and name not in self.names)

    async def described(self, name: str, *, for_a_job: bool) -> pb.Model | None:
        """It opens a checkpoint that is closed. A job does not wait for room in the queue."""
        if model := open_model(self.listed, name):
            return model
        request = message(pb.GenerateRequest, {"model": name, "batch_size": NO_BATCH})
        sent = pb.SubmitJobRequest(request=request) if for_a_job else request
        try:
            await self.upstream.ask("SubmitJob" if for_a_job else "Generate", sent, self.caller)
        except InvalidArgumentError as error:
            if error.field == "model":
                raise
        self.listed = (await self.of(self.upstream, self.caller)).listed
        return open_model(self.listed, name)

    async def for_images(self, name: str, *, for_a_job: bool) -> ChosenModel:
        warnings = []
        if self.stands_for_any(name, OPENAIS_IMAGE_MODELS):
            warnings = [f"the default model ran, as none is named {quoted(name)}"] if name else []
            first = next((each for each in self.listed.models if not each.min_frames), None)
            name = first.name if first and self.listed.models[0].min_frames else ""
        model = await self.described(name, for_a_job=for_a_job)
        if model and model.min_frames:
            raise InvalidArgumentError(
                f"{quoted(model.name)} makes videos: use POST /v1/videos, or name a model that "
                "makes images",
                field="model",
            )
        return ChosenModel(name, model, warnings)

    async def for_videos(self, name: str, task: str) -> tuple[pb.Model, list[str]]:
        """With the warnings."""
        if self.stands_for_any(name, OPENAIS_VIDEO_MODELS):
            filming = [each for each in self.listed.models if each.min_frames]
            if not filming:
                raise NotFoundError(
                    "no open model makes videos: name one that does; see GET /v1/models",
                    field="model",
                )
            first = next((each for each in filming if task in each.tasks), filming[0])
            warning = f"{quoted(first.name)} ran, as no model is named {quoted(name)}"
            return first, [warning] if name else []
        if not (model := await self.described(name, for_a_job=True)):
            raise NotFoundError(
                f"unknown model {quoted(name)}: name it as GET /v1/models does", field="model"
            )
        if not model.min_frames:
            raise InvalidArgumentError(
                f"{quoted(model.name)} makes images: use POST /v1/images/generations, or name a "
                "model that makes videos",
                field="model",
            )
        return model, []
