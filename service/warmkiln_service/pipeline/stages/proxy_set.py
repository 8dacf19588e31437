"""How a pipeline's calls to its heavy modules become calls to engines."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from diffusers import MultiControlNetModel
from torch import Tensor, nn

from warmkiln_service.backends.base import MEMO, Tensors
from warmkiln_service.models.parts import Part
from warmkiln_service.pipeline.call import Call, Compute
from warmkiln_service.pipeline.components import Component, autoencoders, priors, unets
from warmkiln_service.pipeline.components.image_attention import KEYS
from warmkiln_service.pipeline.controls.base import Control
from warmkiln_service.pipeline.model import Model
from warmkiln_service.pipeline.proxies.modules import proxy_module
from warmkiln_service.pipeline.shape import Shape
from warmkiln_service.pipeline.step_caches import deep_cache


@dataclass(frozen=True)
class ProxySet:
    """The proxy modules for one pass. They hold the state between steps, for one request."""

    model: Model
    parts: Mapping[str, Part]
    shape: Shape
    compute: Compute
    device: torch.device
    vae_config: Any = None  # in place of the VAE's own
    has_references: bool = False

    def call(self, component: Component, part: Part | None = None, **changes: Any) -> Call:
        shape = component.own_shape(replace(self.shape, **changes))
        if self.has_references and component.name == "vae_encoder":  # they have their own sizes
            shape = replace(shape, width=0, height=0)
        return Call(component, part or self.parts[component.part], shape, self.model)

    def modules(
        self,
        controlnets: Sequence[tuple[Part, Control]],
        interval: int,
        images: Tensors | None = None,
    ) -> dict[str, nn.Module]:
        """`controlnets` are a UNet's, and `images` are its inputs for image prompts."""
        methods: defaultdict[str, dict[str, Callable[..., object]]] = defaultdict(dict)
        for each in self.model.family.components:
            if each is unets.UNET_DENOISER:
                methods[each.part][each.method] = _UNet(
                    self, bool(controlnets), interval, images or {}
                )
            elif each.part in self.parts:
                methods[each.part].setdefault(each.method, _Plain(self, each))
        device = self.device
        made = {n: proxy_module(self.parts[n].value, device, **each) for n, each in methods.items()}
        if "vae" in made and self.vae_config:
            vars(made["vae"])["_internal_dict"] = self.vae_config
        if controlnets:
            nets = [
                proxy_module(net.value, device, forward=_ControlNet(self, net, control))
                for net, control in controlnets
            ]
            made["controlnet"] = proxy_module(MultiControlNetModel(nets), device)
        return made


class _Plain:
    def __init__(self, proxies: ProxySet, component: Component) -> None:
        self._proxies = proxies
        self._component = component
        self._last: tuple[Tensors, Tensors] | None = None

    def __call__(self, *arguments: object, **keywords: object) -> object:
        component = self._component
        inputs = self._component.gather(*arguments, **keywords)
        call = self._proxies.call(component)
        # Kandinsky doubles these rows for a negative prompt, which must not need another engine.
        if component.stage == "text" or component.name == "vae_encoder":
            rows = 1
        elif component is priors.KANDINSKY_PRIOR:
            rows = 2 * call.shape.batch_size
        elif component.splits_guidance:
            rows = call.shape.batch_size
        else:
            return component.reply(self._proxies.compute(call, inputs))
        starts = range(0, len(next(iter(inputs.values()))), rows)
        pieces = (
            {n: _stacked(each[at : at + rows]) for n, each in inputs.items()} for at in starts
        )
        results = [self._once(call, piece) for piece in pieces]
        is_tiny = component is autoencoders.VAE_ENCODER and autoencoders.is_tiny(
            call.part.value.config
        )
        reply = autoencoders.as_tiny_latents if is_tiny else component.reply
        return reply({name: torch.cat([r[name] for r in results]) for name in results[0]})

    def _once(self, call: Call, inputs: Tensors) -> Tensors:
        """Every image of a batch starts from the same picture."""
        if call.component.stage == "denoise":  # comparing would wait for the device at each step
            return self._proxies.compute(call, inputs)
        if not self._last or not all(map(torch.equal, self._last[0].values(), inputs.values())):
            self._last = inputs, self._proxies.compute(call, inputs)
        return self._last[1]


def _stacked(rows: Tensor | list[Tensor]) -> Tensor:
    return torch.stack(rows) if isinstance(rows, list) else rows


class _Stepper:
    """Passes an engine's memos back to it, for as long as the prompt is the same."""

    def __init__(self, proxies: ProxySet) -> None:
        self._proxies = proxies
        self._memos: dict[str, Tensor] = {}
        self._invariant_inputs: Tensors = {}

    def _step(self, call: Call, inputs: Tensors) -> Tensors:
        if any(inputs[name] is not tensor for name, tensor in self._invariant_inputs.items()):
            self._memos = {}
        self._invariant_inputs = {name: inputs[name] for name in call.component.invariant_inputs}
        outputs = self._proxies.compute(call, {**inputs, **self._memos})
        self._memos |= {name: each for name, each in outputs.items() if name.startswith(MEMO)}
        return outputs


class _UNet(_Stepper):
    def __init__(self, proxies: ProxySet, controlled: bool, interval: int, images: Tensors) -> None:
        super().__init__(proxies)
        self._images = images
        count = images[KEYS].shape[1] if images else 0
        self._full, self._shallow = (
            proxies.call(unets.UNET_STEPS[controlled, shallow, count]) for shallow in (False, True)
        )
        self._interval = interval
        self._count = 0
        self._features: Tensors = {}

    def __call__(self, *arguments: object, **keywords: object) -> tuple[Tensor]:
        inputs = {**self._full.component.gather(*arguments, **keywords), **self._images}
        if deep_cache.is_shallow(self._count, self._interval):
            outputs = self._step(self._shallow, {**inputs, **self._features})
        else:
            outputs = self._step(self._full, inputs)
            if self._interval > 1:
                self._features = {deep_cache.FEATURES: outputs[deep_cache.FEATURES]}
        self._count += 1
        return (outputs["output"],)


class _ControlNet(_Stepper):
    """A Union model is called as a plain one, so one pipeline serves any mixture of the two."""

    def __init__(self, proxies: ProxySet, part: Part, control: Control) -> None:
        super().__init__(proxies)
        self._part = part
        self._control = control
        self._component = proxies.model.family.controlnet_for(part.value)

    def __call__(
        self, *, sample: Tensor, conditioning_scale: float, guess_mode: bool, **others: Any
    ) -> tuple[list[Tensor], Tensor]:
        config = self._part.value.config
        sizes = unets.residual_sizes(config, sample)
        if not conditioning_scale:  # as before its start, and after its end
            *zeros, last = (sample.new_zeros(size) for size in sizes)
            return zeros, last
        if modes := config.get("num_control_type"):
            others["control_type"] = self._control.one_hot(modes, sample)
        # Under a net that pools, diffusers guesses: no negative rows, and a ramp for other nets.
        ramp = -1 if guess_mode and not config.global_pool_conditions else 0
        scales = torch.logspace(ramp, 0, len(sizes), device=sample.device) * conditioning_scale
        if config.conditioning_channels == 1:  # its picture was made grey
            others["controlnet_cond"] = others["controlnet_cond"][:, :1]
        guided = len(sample) > self._proxies.shape.batch_size
        call = self._proxies.call(self._component, self._part, guided=guided)
        outputs = self._step(call, self._component.gather(sample, scales=scales, **others))
        *skips, middle = (
            each if each.shape == size else each.expand(size).clone()  # one UNet engine for all
            for each, size in zip(unets.residuals_in(outputs), sizes, strict=True)
        )
        return skips, middle
