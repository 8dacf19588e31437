"""Proxies for a generic pipeline, which may use its modules in any way.

Each call runs on the real module. What a proxy could not pass on raises, so that it is not lost.
"""

from collections.abc import Callable
from functools import partial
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
    methods = {name: partial(send, path, name) for name in _SENT if hasattr(module, name)}
    remote = proxy_module(module, device, _Remote, **methods)
    vars(remote).update(_part=part, _send=send, _path=path)
    return remote
