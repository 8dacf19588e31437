"""A component as a graph of PyTorch operators, whose arguments are its weights and its inputs."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from torch import Tensor, fx, nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.export import Dim
from torch.fx import Node
from torch.utils._pytree import tree_map

from warmkiln_service.models.precision import named_tensors

aten = torch.ops.aten
Tensors = Mapping[str, Tensor]
LAST_FRAME = "last_frame"
Sides = dict[int, Any] | None  # those of a tensor that may vary
_MOST_INLINED = 256


@dataclass(frozen=True)
class TensorSource:
    """Where an argument of the graph comes from."""

    kind: Literal["weight", "input", "projection"]
    name: str
    layout: str = ""  # for a weight that is not used as it is stored; "+" joins two
    projected: str = ""  # for a projection: the input that the weight `name` is applied to
    stacked: tuple[str, ...] = ()  # further weights, whose rows follow those of `name`


class Graph:
    def __init__(
        self, nodes: fx.Graph, sources: Sequence[TensorSource], outputs: Sequence[str]
    ) -> None:
        self.nodes = nodes
        self.outputs = tuple(outputs)
        self.sources = dict(zip(nodes.find_nodes(op="placeholder"), sources, strict=True))
        self._place: Node | None = None
        for node in nodes.nodes:
            node.meta = {"val": tree_map(_example_of, node.meta.get("val"))}

    def calls(self, *targets: object) -> Iterator[Node]:
        """The calls of these operators, or of all. New nodes go just before the current one."""
        for node in list(self.nodes.nodes):
            wanted = not targets or node.target in targets
            if node.op == "call_function" and wanted and node.users:
                self._place = node
                yield node

    def call(self, target: Any, *arguments: Any, **keywords: Any) -> Node:
        with self.nodes.inserting_before(self._place):
            node = self.nodes.call_function(target, arguments, keywords)
        node.meta["val"] = target(*fx.map_arg(arguments, value), **fx.map_arg(keywords, value))
        return node

    def argument(self, source: TensorSource, example: Tensor) -> Node:
        with self.nodes.inserting_after(next(reversed(self.sources))):
            node = self.nodes.placeholder(f"added_{len(self.sources)}")
        node.meta["val"] = example
        self.sources[node] = source
        return node

    def laid_out(self, weight: Node, layout: str, transform: Callable[[Tensor], Tensor]) -> Node:
        source = self.sources[weight]
        both = "+".join(filter(None, [source.layout, layout]))
        return self.argument(replace(source, layout=both), transform(value(weight)))

    def stacked(self, weights: Sequence[Node]) -> Node:
        first, *rest = (self.sources[each].name for each in weights)
        joined = torch.cat([value(each) for each in weights])
        return self.argument(TensorSource("weight", first, stacked=tuple(rest)), joined)

    def is_stored_weight(self, node: object) -> bool:
        """Or one frame of it, which is laid out further as a 2D layer's weight is."""
        source = self.sources.get(node) if isinstance(node, Node) else None
        return source is not None and source in (
            TensorSource("weight", source.name, layout) for layout in ("", LAST_FRAME)
        )

    def weights_behind(self, node: Node) -> dict[str, Node]:
        """The parameters that a packed weight is widened from, by the last parts of their names."""
        if source := self.sources.get(node):
            return {source.name.rpartition(".")[2]: node} if source.kind == "weight" else {}
        return {k: v for each in node.all_input_nodes for k, v in self.weights_behind(each).items()}

    def inputs(self, names: Sequence[str]) -> list[Node]:
        wanted = [TensorSource("input", name) for name in names]
        return [node for node, source in self.sources.items() if source in wanted]

    def replace(self, old: Node, new: Node) -> None:
        """What only `old` needed goes too, so that a count of users stays true."""
        old.replace_all_uses_with(new)
        unused = [old]
        while unused:
            node = unused.pop()
            if node.op == "call_function" and not node.users and not node._erased:
                unused += node.all_input_nodes
                self.nodes.erase_node(node)

    def finish(self, device: torch.device) -> fx.GraphModule:
        """Arguments that nothing reads are dropped: a VAE's encoder is not bound to its decoder."""
        self.nodes.eliminate_dead_code()
        for node in [node for node in self.sources if not node.users]:
            self.nodes.erase_node(node)
            del self.sources[node]
        for node in self.nodes.nodes:
            given = node.args, dict(node.kwargs)
            node.args, node.kwargs = fx.node.map_aggregate(
                given, lambda each: device if isinstance(each, torch.device) else each
            )
        return fx.GraphModule(nn.Module(), self.nodes)


def value(node: Node) -> Any:
    """A tensor on the meta device, of the node's shape and type."""
    return node.meta["val"]


def shape(node: Node) -> tuple[int, ...]:
    return tuple(value(node).shape)


def arguments(node: Node) -> dict[str, Any]:
    """An operator's arguments by name and in order, with its defaults filled in."""
    target: Any = node.target
    named = {each.name: each.default_value for each in target._schema.arguments}
    return named | dict(zip(named, node.args, strict=False)) | node.kwargs


def before_doubling(convolution: Node) -> Node | None:
    """The picture that is upsampled to twice its size for this convolution alone, if any."""
    enlarged = only_call(arguments(convolution)["input"], aten.upsample_nearest2d.vec)
    if not enlarged:
        return None
    picture: Node = enlarged["input"]
    # A UNet upsamples to an odd size when its latent does not halve evenly.
    doubles = shape(convolution)[2:] == tuple(2 * side for side in shape(picture)[2:])
    is_free = any(isinstance(side, Node) for side in enlarged["output_size"] or ())
    return picture if doubles and not is_free else None


def only_call(node: object, target: object) -> dict[str, Any] | None:
    """The arguments, if this is a call of `target` whose result is used just once."""
    if isinstance(node, Node) and node.target == target and len(node.users) == 1:
        return arguments(node)
    return None


def to_channels_last(graph: Graph, picture: Node) -> Node:
    return graph.call(aten.permute.default, picture, [0, *range(2, value(picture).ndim), 1])


def to_channels_first(graph: Graph, pixels: Node) -> Node:
    last = value(pixels).ndim - 1
    return graph.call(aten.permute.default, pixels, [0, last, *range(1, last)])


def fakes(examples: Sequence[Tensor], device: torch.device | None = None) -> tuple[Tensor, ...]:
    with FakeTensorMode():
        return tuple(
            torch.empty_strided(each.shape, each.stride(), dtype=each.dtype, device=device)
            for each in examples
        )


def free_sides(least: Sequence[int], most: Sequence[int]) -> Sides:
    """Export takes a side of 1 for a constant, though the graph that it gives is right for it."""
    ranges = enumerate(zip(least, most, strict=True))
    # So it would see a range from 1 to 2 as 2 alone.
    return {at: Dim.DYNAMIC(max=max(high, 3)) for at, (low, high) in ranges if low != high} or None


@dataclass(frozen=True)
class Trace:
    """What export gives. Unlike a `Graph`, it can be saved."""

    program: torch.export.ExportedProgram
    sources: Sequence[TensorSource]
    outputs: Sequence[str]

    def graph(self) -> Graph:
        """It uses the program up."""
        _inline_plain_regions(self.program.graph_module)
        _inline_constants(self.program)
        return Graph(self.program.graph, self.sources, self.outputs)


def trace(
    module: nn.Module,
    run: Callable[[Any, Tensors], Tensors],
    inputs: Tensors,
    sides: Mapping[str, Sides] | None = None,
    dtypes: Mapping[str, torch.dtype] | None = None,
) -> Trace:
    """The module and the inputs are on the meta device. `dtypes` are for its weights."""
    held = named_tensors(module).items()
    outputs = list[str]()
    weights = {name: each.to(dtypes[name]) if dtypes else each for name, each in held}

    class Weightless(nn.Module):
        def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
            bound = dict(zip(weights, tensors, strict=False))
            # functional_call reaches only `forward`, and a VAE is called through `decode`.
            with torch.nn.utils.stateless._reparametrize_module(module, bound, tie_weights=True):
                results = run(module, dict(zip(inputs, tensors[len(weights) :], strict=True)))
            outputs[:] = results
            return tuple(results.values())

    with torch.no_grad():
        examples = fakes([*weights.values(), *inputs.values()])
        free = [(*[None] * len(weights), *map(sides.get, inputs))] if sides else None
        program = torch.export.export(Weightless(), examples, dynamic_shapes=free, strict=False)
    sources = [TensorSource("weight", name) for name in weights]
    return Trace(program, sources + [TensorSource("input", name) for name in inputs], outputs)


def _inline_plain_regions(module: fx.GraphModule) -> None:
    """Export makes a graph of its own of code that turns autocast off. It is never on here."""
    graph = module.graph
    wrapper = torch.ops.higher_order.wrap_with_autocast
    for node in graph.find_nodes(op="call_function", target=wrapper):
        _, _, is_on, _, region, *given = node.args
        if is_on:
            raise NotImplementedError("it turns autocast on")
        inner = getattr(module, region.target).graph
        with graph.inserting_before(node):
            known = dict(zip(inner.find_nodes(op="placeholder"), given, strict=True))
            results: Any = graph.graph_copy(inner, known)
        for user in list(node.users):
            user.replace_all_uses_with(results[user.args[1]])
            graph.erase_node(user)
        graph.erase_node(node)
        graph.erase_node(region)


def _inline_constants(program: torch.export.ExportedProgram) -> None:
    """Export makes an argument of each tensor that the code spells out, and no weight is that."""
    graph = program.graph
    names = program.graph_signature.inputs_to_lifted_tensor_constants
    first_call = next(each for each in graph.nodes if each.op != "placeholder")

    def call(result: Tensor, target: Any, *given: Any, **options: Any) -> Node:
        with graph.inserting_before(first_call):
            made: Node = graph.call_function(target, given, options)
        made.meta["val"] = result
        return made

    for node in (each for each in graph.find_nodes(op="placeholder") if each.name in names):
        constant: Any = program.constants[names[node.name]]
        if not 0 < constant.numel() <= _MOST_INLINED:
            raise NotImplementedError(f"its code spells out a tensor of {constant.numel()} values")
        like = {"dtype": constant.dtype, "device": constant.device}
        flat = constant.flatten()
        values = [call(each, aten.full.default, [1], each.item(), **like) for each in flat.split(1)]
        joined = call(flat, aten.cat.default, values)
        node.replace_all_uses_with(call(constant, aten.view.default, joined, [*constant.shape]))
        graph.erase_node(node)


def _example_of(traced: object) -> object:
    """A size that may vary is shown as the one that it was traced at."""
    if isinstance(traced, Tensor):
        sizes: list[Any] = list(map(_example_of, traced.shape))
        return torch.empty(sizes, dtype=traced.dtype, device="meta")
    return traced.node.hint if isinstance(traced, torch.SymInt) else traced
