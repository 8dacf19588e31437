"""Runs a module from a call's form, and carries back what it wrote to its arguments."""

import operator
from itertools import chain, repeat
from typing import Any

from torch import Tensor, nn

from warmkiln_service.backends.base import Tensors
from warmkiln_service.backends.blocks import lora_inputs
from warmkiln_service.backends.blocks.forms import Form, contents, flatten, is_record, unflatten
from warmkiln_service.models.add_ons.lora.factors import adding


def run_call(form: Form, module: nn.Module, inputs: Tensors) -> tuple[Form, list[Tensor]]:
    """The result, with the arguments if it changed them, as a video's VAE does to its cache."""
    given = unflatten(form, inputs.values())
    before = contents(given)
    with adding(module, lora_inputs.factors_in(inputs)):
        result = module(*given[0], **given[1])
    after = contents(given)
    is_same = after[0] == before[0] and all(map(operator.is_, after[1], before[1]))
    return flatten((result, None if is_same else given))


def write_back(old: Any, new: Any) -> Any:
    """Changes the caller's own lists and tables to equal `new`, and gives what now stands there."""
    if type(old) is not type(new):
        return new
    if isinstance(old, tuple):
        return tuple(map(write_back, chain(old, repeat(None)), new))
    if isinstance(old, list):
        old[:] = list(map(write_back, chain(old, repeat(None)), new))
    elif isinstance(old, dict):
        entries = {name: write_back(old.get(name), each) for name, each in new.items()}
        old.clear()
        old.update(entries)
    elif is_record(old):
        write_back(vars(old), vars(new))
    else:
        return new
    return old
