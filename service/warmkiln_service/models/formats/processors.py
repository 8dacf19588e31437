"""transformers' processors, less what needs torchvision, which no image pipeline uses."""

import functools
from typing import Any

import transformers

_WITH_VIDEO = "Qwen2VLProcessor", "Qwen2_5_VLProcessor", "Qwen3VLProcessor"


class _ImagesOnly:
    """transformers finds a processor's parts in its constructor's arguments."""

    def __init__(
        self,
        image_processor: Any = None,
        tokenizer: Any = None,
        chat_template: Any = None,
        **_: Any,
    ) -> None:
        parent: Any = super()
        parent.__init__(image_processor, tokenizer, chat_template=chat_template)


def in_place_of(name: str) -> Any | None:
    """For a class that an index names."""
    if name == "PixtralProcessor":  # FLUX.2 gives it only text
        return transformers.TokenizersBackend
    return _images_only(name) if name in _WITH_VIDEO else None


@functools.cache
def _images_only(name: str) -> type:
    return type(name, (_ImagesOnly, getattr(transformers, name)), {})
