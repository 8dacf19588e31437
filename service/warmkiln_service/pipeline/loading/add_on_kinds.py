"""The kinds of add-on that an operator offers by name. Loading, reloads and listings follow this.

LoRAs and embeddings are not among them: they are many, and are read when a request names them.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from diffusers import AutoencoderKL, ControlNetModel

from warmkiln.errors import FailedPreconditionError
from warmkiln_service.config.settings import Settings
from warmkiln_service.models.parts import Part
from warmkiln_service.pipeline.loading import fit
from warmkiln_service.pipeline.loading.add_ons import AddOnLoader, Found
from warmkiln_service.pipeline.model import Model


@dataclass(frozen=True, eq=False)
class AddOnKind:
    name: str  # in the API, and in `Component.add_on`
    noun: str  # in messages
    setting: str  # the server's table of names and sources, and a listed model's field
    find: Callable[[AddOnLoader, str], Sequence[Found]]  # a source's parts, with none loaded
    load: Callable[[AddOnLoader, str], Any]  # gives something with a `hash`
    check: Callable[[Model, str, Any], None]  # raises unless the one of that name fits the model
    example: Callable[[str, Any], Mapping[str, Any]]  # a request's fields, for a name and a picture
    parts: Callable[[Any], Sequence[Part]] = lambda loaded: [loaded]

    def sources(self, settings: Settings) -> Mapping[str, str]:
        named: Mapping[str, str] = getattr(settings, self.setting)
        return named

    def fits(self, model: Model, name: str, loaded: Any) -> bool:
        try:
            self.check(model, name, loaded)
        except FailedPreconditionError:
            return False
        return True


VAE = AddOnKind(
    name="vae",
    noun="VAE",
    setting="vaes",
    find=lambda loader, source: [loader.find(source, AutoencoderKL)],
    load=lambda loader, source: loader.part(source, AutoencoderKL),
    check=lambda model, name, vae: fit.check_vae(model.name, model.family, model.held, vae),
    example=lambda name, picture: {"vae": name},
)
CONTROLNET = AddOnKind(
    name="controlnet",
    noun="ControlNet",
    setting="controlnets",
    find=lambda loader, source: [loader.find(source, ControlNetModel)],
    load=lambda loader, source: loader.part(source, ControlNetModel),
    check=fit.check_controlnet,
    example=lambda name, picture: {"controls": [{"name": name, "image": picture}]},
)
IP_ADAPTER = AddOnKind(
    name="ip_adapter",
    noun="IP-Adapter",
    setting="ip_adapters",
    find=AddOnLoader.find_ip_adapter,
    load=AddOnLoader.ip_adapter,
    check=lambda model, name, loaded: fit.check_ip_adapter(model, name, loaded.adapter),
    example=lambda name, picture: {"image_prompts": [{"name": name, "image": picture}]},
    parts=lambda loaded: [loaded.adapter, loaded.encoder],
)
ADD_ON_KINDS = VAE, CONTROLNET, IP_ADAPTER
