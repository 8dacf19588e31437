"""Cross-attention's keys and values depend on the prompt alone, so a request computes them once."""

from collections.abc import Iterator

from torch.fx import Node

from warmkiln_service.rewrites.base import Context, Rewrite
from warmkiln_service.rewrites.graph import Graph, TensorSource, arguments, aten, value


def _find(graph: Graph, context: Context) -> Iterator[tuple[Node, Node]]:
    invariant_inputs = graph.inputs(context.invariant_inputs)
    for node in graph.calls(aten.linear.default):
        tokens, weight, bias = arguments(node).values()
        if tokens in invariant_inputs and bias is None and graph.is_stored_weight(weight):
            name = graph.sources[weight].name
            projected = graph.sources[tokens].name
            yield node, graph.argument(TensorSource("projection", name, "", projected), value(node))


PROMPT_PROJECTIONS = Rewrite("prompt_projections", _find, targets=("cpu", "gpu", "onnx", "other"))
