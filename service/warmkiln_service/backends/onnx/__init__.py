"""The one ONNX graph that ONNX Runtime, OpenVINO and TensorRT all start from.

Its weights are inputs, each under its own name, so it holds none and no optimiser can rename one.
"""

from collections import Counter
from pathlib import Path

from warmkiln_service.backends.base import BuildSpec, Shared, Tensors
from warmkiln_service.backends.binding import weight_for
from warmkiln_service.backends.choices import CHOICES_FILE
from warmkiln_service.backends.interface import INTERFACE_FILE, Interface, Slot
from warmkiln_service.models.weights import Weights
from warmkiln_service.system.packages import version_of

GRAPH_FILE = "graph.onnx"
EXPORTER = "onnx", "onnxscript"


def shared_graph() -> Shared:
    versions = {f"{name}_version": version_of(name) for name in EXPORTER}
    return Shared("onnx", versions, (GRAPH_FILE, INTERFACE_FILE, CHOICES_FILE), is_graph=True)


def obtain_graph(build_spec: BuildSpec, folder: Path) -> Interface:
    """The graph is in `folder` already if the cache had it."""
    if (folder / GRAPH_FILE).exists():
        print("using the ONNX graph from the cache", flush=True)
    else:
        from warmkiln_service.backends.onnx.export import export

        export(build_spec, folder)
    return Interface.read(folder)


def named_slots(interface: Interface) -> dict[str, Slot]:
    """The graph's inputs, in order. A weight that is used in two forms is there twice."""
    named = {}
    seen = Counter[str]()
    for slot in interface.arguments:
        name = f"{slot.source.kind}/{slot.source.name}"
        named[f"{name}/{seen[name]}" if seen[name] else name] = slot
        seen[name] += 1
    return named


def weight_slots(interface: Interface) -> dict[str, Slot]:
    return {name: s for name, s in named_slots(interface).items() if s.source.kind == "weight"}


def named_weights(interface: Interface, weights: Weights) -> Tensors:
    """On the host, where each goes as soon as it is laid out: the runtime makes its own copy."""
    return {name: weight_for(slot, weights).cpu() for name, slot in weight_slots(interface).items()}


def input_names(interface: Interface) -> list[str]:
    return [name for name, slot in named_slots(interface).items() if slot.source.kind != "weight"]


def output_names(interface: Interface) -> list[str]:
    return [f"output/{name}" for name in interface.outputs]
