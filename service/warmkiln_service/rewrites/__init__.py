"""Exact rewrites of a component's layers. To add one, write its file and list it in REWRITES."""

from collections.abc import Callable, Sequence
from types import MappingProxyType

from torch import Tensor, nn

from warmkiln_service.rewrites.base import Rewrite, Site
from warmkiln_service.rewrites.channels_last import CHANNELS_LAST
from warmkiln_service.rewrites.upsampler import UPSAMPLER
from warmkiln_service.rewrites.winograd import WINOGRAD

# The first that suits a layer takes it.
REWRITES = (UPSAMPLER, WINOGRAD, CHANNELS_LAST)
LAYOUTS = MappingProxyType(
    {name: layout for rewrite in REWRITES for name, layout in rewrite.layouts.items()}
)


def rewrite_layers(
    module: nn.Module, run: Callable[[], object], rewrites: Sequence[Rewrite] = REWRITES
) -> dict[str, str]:
    """Rewrite `module` in place, and return the layout that each changed weight now needs.

    `run` calls the module once, which shows the size that each layer works at.
    """
    sites = _survey(module, run)
    layouts: dict[str, str] = {}

    def visit(parent: nn.Module, prefix: str) -> None:
        for name, layer in list(parent.named_children()):
            offers = (rewrite.replace(sites[layer]) for rewrite in rewrites if layer in sites)
            replacement = next(filter(None, offers), None)
            if replacement is None:
                visit(layer, f"{prefix}{name}.")
                continue
            parent.add_module(name, replacement.layer)
            for parameter, layout in replacement.layouts.items():
                layouts[f"{prefix}{name}.{parameter}"] = layout

    visit(module, "")
    return layouts


def _survey(module: nn.Module, run: Callable[[], object]) -> dict[nn.Module, Site]:
    sites: dict[nn.Module, Site] = {}

    def record(layer: nn.Module, arguments: tuple[object, ...], output: object) -> None:
        picture = arguments[0] if arguments else None
        if isinstance(picture, Tensor) and isinstance(output, Tensor) and picture.ndim == 4:
            sites[layer] = Site(layer, tuple(picture.shape[2:]), tuple(output.shape[2:]))

    hooks = [layer.register_forward_hook(record) for layer in module.modules()]
    run()
    for hook in hooks:
        hook.remove()
    return sites
