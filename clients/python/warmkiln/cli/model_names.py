"""Which of a server's open models a request's name means."""

import re

from warmkiln.v1.inference_pb2 import ListModelsResponse, Model

# A request with this batch_size opens its checkpoint, and is then refused. So any caller can learn
# what a closed checkpoint makes, with no work done and no right to Compile.
NO_BATCH = -1
_ENDING = re.compile(r"\.(safetensors|sft|gguf|ckpt)( \[[0-9a-f]{8,12}\])?$", re.IGNORECASE)


def open_model(listed: ListModelsResponse, name: str) -> Model | None:
    """None for a checkpoint that is closed. One may be named with its ending, or with no folder."""
    models = {each.name: each for each in listed.models}
    if not name:
        return next(iter(models.values()), None)
    names = {*models, *listed.checkpoints}
    plain = _ENDING.sub("", name).replace("\\", "/").removeprefix("./")
    meant = [each for each in (name, plain) if each in names][:1] or [
        each for each in names if each.rpartition("/")[2] == plain
    ]
    return models.get(meant[0]) if len(meant) == 1 else None
