"""A pipeline's call of its language model, less the work whose results it would throw away."""

import inspect
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from warmkiln_service.pipeline.components.language_models import LANGUAGE_MODEL
from warmkiln_service.pipeline.proxies.modules import proxy_module


def reading_only(encoder: Any, last_state: int, reads_padding: bool) -> nn.Module:
    """`last_state` is the index of the last hidden state that is read. It may be negative."""
    return proxy_module(
        encoder, encoder.device, forward=partial(_forward, encoder, last_state, reads_padding)
    )


@dataclass(frozen=True)
class _HiddenStates:
    """As the whole model would give them, with zeros in place of the padding."""

    states: Sequence[Tensor]
    unread: int  # at the end
    places: Tensor | None  # of the tokens that ran, if not all did
    length: int

    def __getitem__(self, index: int) -> Tensor:
        if range(len(self.states))[index] >= len(self.states) - self.unread:
            raise RuntimeError(f"the pipeline reads the hidden state {index}, which was left out")
        state = self.states[index]
        if self.places is None:
            return state
        return state.new_zeros(1, self.length, state.shape[-1]).index_copy_(1, self.places, state)


def _forward(encoder: Any, last_state: int, reads_padding: bool, **given: Any) -> Any:
    ids = given["input_ids"]
    has_pictures = given.get("image_grid_thw") is not None
    # Qwen-Image Edit's pipelines leave these out, and transformers 5 then takes a picture for one
    # line of text, and not for the rows and columns that the model was trained on.
    if has_pictures and "mm_token_type_ids" in inspect.signature(type(encoder).forward).parameters:
        given.setdefault("mm_token_type_ids", (ids == encoder.config.image_token_id).long())
    places = None if reads_padding or has_pictures else _places_in(given["attention_mask"])
    if places is not None:
        given.setdefault("position_ids", torch.arange(ids.shape[1], device=ids.device)[None])
        by_token = given.keys() & {
            "input_ids",
            "attention_mask",
            "position_ids",
            "mm_token_type_ids",
        }
        given |= {name: given[name][..., places] for name in by_token}
    layers = [each for each in encoder.modules() if type(each).__name__ in LANGUAGE_MODEL.blocks]
    count = last_state if last_state >= 0 else len(layers) + 1 + last_state
    with ExitStack() as undo:
        plain = partial(_in_one_form, reads_padding)
        for layer in layers[:count]:
            undo.enter_context(layer.register_forward_pre_hook(plain, with_kwargs=True))
        for layer in filter(None, [*layers[count:], getattr(encoder, "lm_head", None)]):
            undo.enter_context(_skipping(layer))
        states = encoder(**given | {"use_cache": False}).hidden_states
    unread = len(layers[count:])
    return SimpleNamespace(hidden_states=_HiddenStates(states, unread, places, ids.shape[1]))


def _places_in(mask: Tensor) -> Tensor | None:
    """Of one prompt's own tokens, if it has padding too. No token attends to that."""
    places = mask[0].cpu().nonzero().flatten()
    return places.to(mask.device) if len(mask) == 1 and 0 < len(places) < mask.shape[1] else None


def _in_one_form(
    is_masked: bool, layer: nn.Module, given: tuple[Tensor], named: dict[str, Any]
) -> tuple[tuple[Tensor], dict[str, Any]]:
    """So that one block plan takes every call. transformers drops a mask that is only causal."""
    (tokens,) = given
    mask = named["attention_mask"]
    if mask is None and is_masked:
        length = tokens.shape[1]
        mask = tokens.new_ones(len(tokens), 1, length, length, dtype=torch.bool).tril()
    return given, {"attention_mask": mask, "position_embeddings": named["position_embeddings"]}


@contextmanager
def _skipping(layer: nn.Module) -> Iterator[None]:
    """Only one call may be using the module."""
    own = vars(layer)
    before = own.get("forward")
    own["forward"] = lambda tokens, **others: tokens
    try:
        yield
    finally:
        del own["forward"]
        own.update({"forward": before} if before else {})
