"""The kinds of add-on that an operator offers by name. Loading, reloads and listings follow this.

LoRAs and embeddings are not among them: they are many, and are read when a request names them.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from diffusers import AutoencoderKL, ControlNetModel

from warmkiln.errors import FailedPreconditionError
from warmkiln_service.config import model_tree
from warmkiln_service.config.settings import Settings
from warmkiln_service.models.parts import Part
from warmkiln_service.pipeline.controls.modes import modes_of
from warmkiln_service.pipeline.loading import fit
from warmkiln_service.pipeline.loading.add_ons import AddOnLoader, Found, controlnet_outline
from warmkiln_service.pipeline.model import Model


@dataclass(frozen=True, eq=False)
class AddOnKind:
    name: str  # in the API, and in `Component.add_on`
    noun: str  # in messages
    setting: str  # the server's table of names and sources, and a listed model's field
    find: Callable[[AddOnLoader, str], Sequence[Found]]  # a source's parts, with none loaded
    load: Callable[[AddOnLoader, str, str], Any]  # from a name and a source. It has a `hash`.
    check: Callable[[Model, str, Any], None]  # raises unless the one of that name fits the model
    # A request's fields, from its name, what was loaded, and a picture.
    example: Callable[[str, Any, Any], Mapping[str, Any]]
    parts: Callable[[Any], Sequence[Part]] = lambda loaded: [loaded]
    folders: tuple[str, ...] = ()  # of model_dir. Their files are loaded when first named.
    outline: Callable[[Path], Part] | None = None  # what such a file fits, with nothing loaded
    fits_all: bool = False  # so it is listed once, and not for each model

    def is_offered(self, settings: Settings) -> bool:
        return bool(self.sources(settings) or (self.folders and settings.model_dir))

    def sources(self, settings: Settings) -> Mapping[str, str]:
        named: Mapping[str, str] = getattr(settings, self.setting)
        return named

    def fits(self, model: Model, name: str, loaded: Any) -> bool:
        try:
            self.check(model, name, loaded)
        except FailedPreconditionError:
            return False
        return True


def example_control(name: str, net: Part, picture: object) -> dict[str, object]:
    """Which mode it has changes no engine."""
    return {"name": name, "image": picture, "mode": next(iter(modes_of(net.value.config)), None)}


def _find_upscaler(loader: AddOnLoader, source: str) -> Sequence[Found]:
    """It is one file, which comes from the hub as it is located."""
    loader.upscaler_file(source)
    return []


VAE = AddOnKind(
    name="vae",
    noun="VAE",
    setting="vaes",
    find=lambda loader, source: [loader.find(source, AutoencoderKL)],
    load=lambda loader, name, source: loader.part(source, AutoencoderKL),
    check=lambda model, name, vae: fit.check_vae(model.name, model.family, model.held, vae),
    example=lambda name, vae, picture: {"vae": name},
)
CONTROLNET = AddOnKind(
    name="controlnet",
    noun="ControlNet",
    setting="controlnets",
    find=lambda loader, source: [loader.find(source, ControlNetModel)],
    load=lambda loader, name, source: loader.part(source, ControlNetModel),
    check=fit.check_controlnet,
    example=lambda name, net, picture: {"controls": [example_control(name, net, picture)]},
    folders=model_tree.CONTROLNETS,
    outline=controlnet_outline,
)
IP_ADAPTER = AddOnKind(
    name="ip_adapter",
    noun="IP-Adapter",
    setting="ip_adapters",
    find=AddOnLoader.find_ip_adapter,
    load=lambda loader, name, source: loader.ip_adapter(source),
    check=lambda model, name, loaded: fit.check_ip_adapter(model, name, loaded.adapter),
    example=lambda name, loaded, picture: {"image_prompts": [{"name": name, "image": picture}]},
    parts=lambda loaded: [loaded.adapter, loaded.encoder],
)
UPSCALER = AddOnKind(
    name="upscaler",
    noun="upscaler",
    setting="upscalers",
    find=_find_upscaler,
    load=AddOnLoader.upscaler,
    check=lambda model, name, loaded: None,
    example=lambda name, loaded, picture: {"upscale": {"name": name, "scale": 1}},
    parts=lambda loaded: [],
    folders=model_tree.UPSCALERS,
    fits_all=True,
)
ADD_ON_KINDS = VAE, CONTROLNET, IP_ADAPTER, UPSCALER
