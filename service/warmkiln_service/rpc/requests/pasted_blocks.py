"""A picture's whole parameters, pasted as a prompt, would all be drawn as its subject."""

from warmkiln.cli import infotext
from warmkiln.errors import InvalidArgumentError
from warmkiln.v1 import inference_pb2 as pb


def refuse_pasted_blocks(request: pb.GenerateRequest) -> None:
    if request.prompt_syntax == pb.PROMPT_SYNTAX_LITERAL:
        return
    if infotext.is_a_block(request.prompt):
        raise _refusal("prompt")
    if infotext.has_settings(request.negative_prompt):
        raise _refusal("negative_prompt")


def _refusal(field: str) -> InvalidArgumentError:
    return InvalidArgumentError(
        f"{field} holds AUTOMATIC1111's parameters (`Negative prompt: ...` or `Steps: ...`): "
        "send each in its own field, or give the block to `warmkiln generate --parameters FILE`. "
        "To draw it as text, set prompt_syntax to literal",
        field=field,
    )
