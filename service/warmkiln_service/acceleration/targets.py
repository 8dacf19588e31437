"""Which modules of a pipeline get engines: a transformer's blocks, a UNet, and a VAE's halves."""

import weakref
from collections.abc import Collection, Iterator
from dataclasses import dataclass

import diffusers
from torch import nn

from warmkiln.errors import InvalidArgumentError


@dataclass(frozen=True, eq=False)
class TargetModule:
    module: nn.Module
    part: nn.Module  # the model that it is, or is in
    model: str  # the pipeline's name for that
    component: str
    path: str = ""  # in that part
    is_block: bool = False
    frees_sizes: bool = True  # a UNet is much faster on a plan for one size


def targets_of(pipeline: object) -> list[TargetModule]:
    if isinstance(pipeline, nn.Module):
        return list(_in_part(type(pipeline).__name__, pipeline, is_alone=True))
    if not isinstance(pipeline, diffusers.DiffusionPipeline | diffusers.ModularPipeline):
        kind = type(pipeline).__name__
        given = f"the class {pipeline.__name__}" if isinstance(pipeline, type) else f"a {kind}"
        raise InvalidArgumentError(
            f"accelerate takes a loaded diffusers pipeline or a torch module, not {given}",
            field="pipeline",
        )
    parts = {name: each for name, each in vars(pipeline).items() if isinstance(each, nn.Module)}
    found = (each for name, part in parts.items() for each in _in_part(name, part))
    return list({each.module: each for each in found}.values())  # two names may share a part


class Unplanned:
    """Finds the models and blocks that were put into a pipeline after it was accelerated."""

    def __init__(
        self, pipeline: object, known: list[TargetModule], components: Collection[str]
    ) -> None:
        self._pipeline = weakref.ref(pipeline)
        self._known = weakref.WeakSet(each.module for each in known)
        self._components = components

    def targets(self) -> list[TargetModule]:
        try:
            found = targets_of(self._pipeline())
        except InvalidArgumentError:  # it has gone, or has been given to torch.compile
            return []
        return [e for e in found if e.component in self._components and e.module not in self._known]


def _in_part(name: str, part: nn.Module, is_alone: bool = False) -> Iterator[TargetModule]:
    children = dict(part.named_children())
    component = "controlnet" if "controlnet" in f"{name}{type(part)}".lower() else "denoiser"
    if "_orig_mod" in children:
        raise InvalidArgumentError(
            f"{name} is wrapped by torch.compile: give it to accelerate without that",
            field="pipeline",
        )
    if hasattr(part, "config_class") and not is_alone:  # a text or image encoder of transformers
        return
    if "nets" in children:  # several ControlNets as one
        for at, each in enumerate(children["nets"].children()):
            yield from _in_part(f"{name}.{at}", each)
    elif "decoder" in children and hasattr(part, "decode"):
        # Not `decode` itself, so that tiles, slices and a video's chunks are the VAE's own.
        for half in (each for each in ("encoder", "decoder") if each in children):
            yield TargetModule(children[half], part, name, f"vae_{half}", half)
    elif "down_blocks" in children:
        yield TargetModule(part, part, name, component, frees_sizes=False)
    elif blocks := _blocks_of(part):
        for path, each in blocks.items():
            yield TargetModule(each, part, name, component, path, is_block=True)
    elif is_alone:
        yield TargetModule(part, part, name, component)


def _blocks_of(part: nn.Module) -> dict[str, nn.Module]:
    """Those that its class lists as repeated, or else those that it keeps in lists."""
    layers = dict(part.named_modules())
    kinds = getattr(part, "_repeated_blocks", ())
    found = {path: each for path, each in layers.items() if type(each).__name__ in kinds}
    if not found:
        lists = (each for each in layers.values() if isinstance(each, nn.ModuleList))
        listed = {each for held in lists for each in held if _is_a_block(each)}
        found = {path: each for path, each in layers.items() if each in listed}
    return {
        path: each
        for path, each in found.items()
        if not any(path.startswith(f"{outer}.") for outer in found)
    }


def _is_a_block(layer: nn.Module | None) -> bool:
    if layer is None or isinstance(layer, nn.ModuleList) or hasattr(layer, "base_layer"):
        return False
    return any(True for _ in layer.children())
