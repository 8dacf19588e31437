"""Runs a rewritten graph in PyTorch, where each kernel is its reference."""

import copy

import torch

from warmkiln_service.backends.base import BuildSpec
from warmkiln_service.backends.binding import BoundPlan, with_weights
from warmkiln_service.backends.exporting import traced
from warmkiln_service.backends.interface import Interface, Slot
from warmkiln_service.config.recipe import Recipe
from warmkiln_service.models.weights import Weights
from warmkiln_service.rewrites import rewrite
from warmkiln_service.rewrites.base import Context
from warmkiln_service.rewrites.graph import value
from warmkiln_service.rewrites.tuning import Tuner


def error(actual, expected):
    assert actual.shape == expected.shape
    return ((actual - expected).norm() / expected.norm()).item()


class FixedTuner(Tuner):
    """Times nothing: the first candidate wins, which is always a kernel, or else the last."""

    def __init__(self, place=0):
        super().__init__()
        self.place = place

    def fastest(self, sample, candidates, at_a_new_size=None):
        return list(candidates())[self.place]


def on_meta(module):
    """A served module has plain tensors for parameters, which `to` refuses."""
    empty = {id(each): torch.nn.Parameter(each.to("meta"), False) for each in module.parameters()}
    return copy.deepcopy(module, empty).to("meta")


class Rewritten:
    def __init__(self, module, run, inputs, recipe=None, tuner=None, weights=None, **facts):
        recipe = recipe or Recipe()
        signature = {name: tuple(tensor.shape) for name, tensor in inputs.items()}
        exact = tuple(name for name, tensor in inputs.items() if tensor.dtype == torch.float32)
        graph = traced(BuildSpec(on_meta(module), run, signature, recipe, exact))
        self.places = rewrite(graph, Context(recipe, tuner or FixedTuner(), **facts))
        self.code = graph.finish(torch.device("cpu"))
        self.slots = [Slot.of(source, value(node)) for node, source in graph.sources.items()]
        interface = Interface(arguments=self.slots, outputs=graph.outputs)
        weights = weights or Weights(module)
        self.engine = BoundPlan(with_weights(self.run, interface, weights), interface, weights)

    @torch.no_grad()
    def run(self, tensors):
        return self.code(*tensors)
