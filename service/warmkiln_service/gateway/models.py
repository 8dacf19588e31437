"""What a request needs to know of the models. Nothing is kept, as each token sees its own."""

import re

from starlette.requests import Request

from warmkiln.cli.model_names import open_model
from warmkiln.errors import quoted
from warmkiln.v1.inference_pb2 import ListModelsRequest
from warmkiln_service.gateway.requests import ImageRequest
from warmkiln_service.gateway.upstream import Upstream

_OPENAIS_MODELS = re.compile(r"(dall-e|gpt-image|chatgpt-image)-.*")


async def model_names(upstream: Upstream, caller: Request) -> list[str]:
    listed = await upstream.ask("ListModels", ListModelsRequest(), caller)
    return [*(each.name for each in listed.models), *listed.checkpoints]


async def replace_openais_model(
    upstream: Upstream, caller: Request, asked: ImageRequest
) -> list[str]:
    """Many tools have one of their names built in. It returns the warning, if there is one."""
    name = asked.model
    if not _OPENAIS_MODELS.fullmatch(name) or name in await model_names(upstream, caller):
        return []
    asked.model = ""
    return [f"the default model ran, as none is named {quoted(name)}"]


async def ways_to_edit(
    upstream: Upstream, caller: Request, asked: ImageRequest
) -> tuple[bool, ...]:
    """Whether the first picture is redrawn or is a reference, in the order to try."""
    if asked.redrawing_name or len(asked.pictures) != 1:
        return (bool(asked.redrawing_name),)
    listed = await upstream.ask("ListModels", ListModelsRequest(), caller)
    if model := open_model(listed, asked.model):
        return (not model.max_reference_images,)
    # A closed checkpoint is not described. If it takes no references, it says so at once.
    return False, True
