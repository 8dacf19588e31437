"""Plans for one call of any module, as a script was seen to make it. They need no family."""

import pickle
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from warmkiln_service.backends.base import Backend
from warmkiln_service.backends.calls.tracing import TracedCall, WatchedCall, trace_call
from warmkiln_service.config.recipe import Recipe

_CALL_FILE, _PROGRAM_FILE = "call.pickle", "program.pt2"


def write_call(call: WatchedCall | TracedCall, folder: Path) -> None:
    """For the build process, which traces a watched call itself, with the libraries' own code."""
    if isinstance(call, TracedCall):
        call.trace.program.example_inputs = None  # they are fake, and cannot be saved
        torch.export.save(call.trace.program, folder / _PROGRAM_FILE)
        no_program: Any = None
        call = replace(call, trace=replace(call.trace, program=no_program))
    (folder / _CALL_FILE).write_bytes(pickle.dumps(call))


def build_call(backend: Backend[Any], recipe: Recipe, scratch: Path, folder: Path) -> None:
    """In the build process. Its parent has just written the pickle, in a private folder."""
    call = pickle.loads((scratch / _CALL_FILE).read_bytes())
    if isinstance(call, TracedCall):
        program = torch.export.load(scratch / _PROGRAM_FILE)
        call = replace(call, trace=replace(call.trace, program=program))
    else:
        call = trace_call(call)
    backend.build(call.build_spec(recipe), folder, scratch)
    call.contract.write(folder)
