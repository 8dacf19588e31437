"""The precision that each component runs at: the operator's choice, or what suits the model."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from warmkiln_service.config.recipe import Precision, Quantization
from warmkiln_service.pipeline.families.base import Family

_T5_TYPES = "t5", "mt5", "umt5"


@dataclass(frozen=True)
class PrecisionRule:
    # By a component's name, or "default".
    asked: Mapping[str, Literal["auto", Precision]] = field(default_factory=dict)
    # Those that `auto` may take: in eager PyTorch, and for the `compiled` components.
    in_eager: tuple[Precision, ...] = ("fp32",)
    on_engines: tuple[Precision, ...] = ("fp32",)
    compiled: Collection[str] = ()
    widened: Collection[str] = ()  # components whose engines take no packed weights
    rounded: Mapping[str, Quantization] = field(default_factory=dict)  # to fp8 or to rotated int8
    # On a CPU, `auto` is fp32, and an engine is bf16 only once that has been timed as faster.
    measures: bool = False
    compares_backends: bool = False  # for `fastest`, of which only one may take packed weights

    def of(self, family: Family, component: str, config: Any) -> Precision:
        # A VAE says so if its values overflow fp16.
        overflows = getattr(config, "force_upcast", False)
        if getattr(config, "needs_fp32", False):  # an upscaler may say so
            return "fp32"
        asked = self.asked.get(component, self.asked.get("default", "auto"))
        if asked != "auto":
            return "fp32" if asked == "fp16" and overflows else asked
        if self.measures:
            return "fp32"
        # fp16 has three more bits, and bf16 has fp32's range.
        order: tuple[Precision, ...] = ("fp16", "bf16")
        if overflows or (family.overflows_fp16 and component in ("denoiser", "controlnet")):
            order = ("bf16",)
        elif family.needs_range or _needs_range(config):
            order = ("bf16", "fp16")
        has_engines = component in self.compiled and not family.eager_reason
        fast = self.on_engines if has_engines else self.in_eager
        return next((each for each in order if each in fast), "fp32")

    @property
    def unmeasured(self) -> "PrecisionRule":
        """Takes the narrowest type that the hardware multiplies in."""
        return replace(self, measures=False)


def _needs_range(config: Any) -> bool:
    is_t5 = getattr(config, "model_type", "") in _T5_TYPES
    return is_t5 or bool(getattr(config, "upcast_attention", False))
