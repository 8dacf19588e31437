"""Proxies for a generic pipeline, which may use its modules in any way.

Each call runs on the real module. What a proxy could not pass on raises, so that it is not lost.
"""

from collections.abc import Callable
from functools import partial, update_wrapper
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from warmkiln_service.models.parts import Part
from warmkiln_service.pipeline.proxies.modules import Proxy, proxy_module

# Takes a submodule's path, a method's name, and its arguments.
Send = Callable[..., Any]
_SENT = "forward", "encode", "decode", "generate"


class _Remote(Proxy):
    def __getattr__(self, name: str) -> Any:
        found = super().__getattr__(name)
        own = vars(self)
        path = f"{own['_path']}.{name}".lstrip(".")
        if isinstance(found, Tensor) and found.is_meta:
            return own["_part"].weights.read(path, "fp32", self.device)
        weights = own["_part"].weights
        if isinstance(found, Tensor) and weights and path in weights.sources:
            return weights.read(path, "fp32", found.device)  # a buffer is not yet its file's
        if isinstance(found, nn.Module) and not isinstance(found, nn.ModuleList | nn.ModuleDict):
            return remote_module(own["_part"], self.device, own["_send"], path)
        return found

    def __setattr__(self, name: str, value: Any) -> NoReturn:
        raise NotImplementedError(f"it sets {name} on a {type(self).__name__}")

    def register_forward_hook(self, *arguments: object, **keywords: object) -> NoReturn:
        raise NotImplementedError(f"it hooks into a {type(self).__name__}")

    register_forward_pre_hook = register_forward_hook


def remote_module(part: Part, device: torch.device, send: Send, path: str = "") -> nn.Module:
    module = part.value.get_submodule(path)
    # Some pipelines pass only the arguments that a method's signature has.
    own = {name: getattr(module, name) for name in _SENT if hasattr(module, name)}
    methods = {name: update_wrapper(partial(send, path, name), each) for name, each in own.items()}
    remote = proxy_module(module, device, _Remote, **methods)
    vars(remote).update(_part=part, _send=send, _path=path)
    return remote
