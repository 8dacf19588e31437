"""OpenVINO, converted straight from PyTorch so that attention stays one operation."""

import pickle
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import openvino
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map, tree_map_only
from transformers.modeling_outputs import BaseModelOutput

from warmkiln.manifests import key_digest
from warmkiln_service.bench.peers import Setup
from warmkiln_service.bench.peers.drawing import Flat, replace_modules
from warmkiln_service.bench.peers.residence import large_modules
from warmkiln_service.pipeline.families import FAMILIES
from warmkiln_service.pipeline.proxies.modules import proxy_module


def accelerate(pipeline: Any, setup: Setup) -> str:
    def convert(module: Flat, examples: tuple[Tensor, ...]) -> Callable[[list[Any]], Any]:
        file = setup.folder / f"{module.component.name}.xml"
        if not file.exists():
            _convert(module, examples, file)
        request = _compiled(file, setup)
        return lambda arrays: request.infer(arrays, share_inputs=True, share_outputs=True)[0]

    replace_modules(pipeline, convert)
    if not setup.trial.is_transformer:
        return "latency hint, static shapes"
    chat = FAMILIES[setup.trial.family].chat
    for name, module in large_modules(pipeline).items():
        last_state = chat.last_state(pipeline) if chat and name == "text_encoder" else None
        forward = partial(_call, setup, name, module, last_state)
        vars(pipeline)[name] = proxy_module(module, torch.device("cpu"), forward=forward)
    weights = "NNCF's int8 weights" if setup.is_lossy else "weights in fp32"
    return f"latency hint, static shapes, {weights}, no layer that is not read"


def _convert(
    module: nn.Module, examples: tuple[Tensor, ...], file: Path, to_int8: bool = False
) -> None:
    shapes = [list(example.shape) for example in examples]
    model = openvino.convert_model(module, example_input=examples, input=shapes)
    if to_int8:
        import nncf

        model = nncf.compress_weights(model, mode=nncf.CompressWeightsMode.INT8_ASYM)
    # In 16 bits they would take half of the room, and multiply more slowly.
    openvino.save_model(model, file, compress_to_fp16=False)


def _compiled(file: Path, setup: Setup) -> Any:
    settings = {
        "PERFORMANCE_HINT": "LATENCY",
        # Left alone, it would pick bf16 where the CPU has it.
        "INFERENCE_PRECISION_HINT": {"fp32": "f32", "bf16": "bf16"}[setup.precision],
        "INFERENCE_NUM_THREADS": setup.trial.threads,
    }
    return openvino.Core().compile_model(file, "CPU", settings).create_infer_request()


class _OneCall(nn.Module):
    """A module with all but the tensors of its arguments fixed."""

    def __init__(self, module: nn.Module, given: Any, last_state: int | None) -> None:
        super().__init__()
        self.module = module
        self._given = given
        self._last_state = last_state
        self.result: Any = None  # with no values

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        inputs = iter(tensors)
        arguments, keywords = tree_map_only(Tensor, lambda _: next(inputs), self._given)
        result = self.module(*arguments, **keywords)
        if self._last_state is not None:  # a layer that no output needs is left out of the graph
            read = range(len(result.hidden_states))[self._last_state]
            states = (each if at <= read else None for at, each in enumerate(result.hidden_states))
            result = BaseModelOutput(hidden_states=tuple(states))
        self.result = tree_map_only(Tensor, lambda _: Tensor, result)
        return tuple(each for each in tree_leaves(result) if isinstance(each, Tensor))


def _call(
    setup: Setup, name: str, module: nn.Module, last_state: int | None, /, *given: Any, **named: Any
) -> Any:
    leaves, _ = tree_flatten((given, named))
    tensors = tuple(each.contiguous() for each in leaves if isinstance(each, Tensor))
    form = repr([each.shape if isinstance(each, Tensor) else each for each in leaves])
    file = setup.folder / f"{name}-{key_digest({'form': form})[:8]}.xml"

    @contextmanager
    def load() -> Iterator[tuple[Any, Any]]:
        if not file.exists():
            with setup.residence.widened(module):
                call = _OneCall(module, (given, named), last_state).eval()
                _convert(call, tensors, file, setup.is_lossy)
            file.with_suffix(".result").write_bytes(pickle.dumps(call.result))
        yield _compiled(file, setup), pickle.loads(file.with_suffix(".result").read_bytes())

    request, result = setup.residence.loaded(file, load)
    arrays = iter(request.infer([each.numpy() for each in tensors], share_inputs=True).to_tuple())
    return tree_map(lambda e: torch.from_numpy(next(arrays)) if e is Tensor else e, result)
