"""The engines that could serve a watched call, and their keys."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

import torch
from torch import Tensor

from warmkiln.manifests import Key, key_digest
from warmkiln_hosting.error_text import gist
from warmkiln_service.acceleration.layers import LayerSurvey
from warmkiln_service.acceleration.live_weights import sampled_digest
from warmkiln_service.acceleration.refusals import EagerError
from warmkiln_service.acceleration.targets import TargetModule
from warmkiln_service.backends.base import Backend
from warmkiln_service.backends.blocks import kind_of
from warmkiln_service.backends.blocks.forms import Form, without_empty_tables
from warmkiln_service.backends.calls.contract import Sizes
from warmkiln_service.backends.calls.tracing import TracedCall, WatchedCall, trace_call
from warmkiln_service.config.recipe import Recipe
from warmkiln_service.config.settings import Settings
from warmkiln_service.engines.keys.code_digests import PlanCode
from warmkiln_service.engines.keys.keyed import Keyed, environment_fields
from warmkiln_service.rewrites import enabled

# A server's block plan; our own for any size that export allows; and our own for one size.
Reach = Literal["server", "free", "exact"]


@dataclass(frozen=True)
class Sighting:
    """One call of a target, with the tensors that it has now."""

    target: TargetModule
    layers: LayerSurvey
    device: torch.device
    form: Form
    inputs: list[Tensor]
    weights: Mapping[str, Tensor]
    takes_factors: bool

    @cached_property
    def sizes(self) -> Sizes:
        return tuple(tuple(each.shape) for each in self.inputs)

    @property
    def reaches(self) -> tuple[Reach, ...]:
        """In the order that they are tried."""
        if not self.target.frees_sizes:
            return ("exact",)
        may_be_served = self.target.is_block and self.layers.servers_digest
        return ("server", "free", "exact") if may_be_served else ("free", "exact")

    @property
    def keyed_form(self) -> Form:
        return without_empty_tables(self.form) if self.layers.is_unchanged else self.form

    def keyed_sizes(self, reach: Reach) -> object:
        """Export takes a side of 1 for a constant, so a free plan is for one pattern of those."""
        if reach == "free":
            return tuple(tuple(min(side, 2) for side in size) for size in self.sizes)
        return self.sizes if reach == "exact" else None


@dataclass(frozen=True, eq=False)
class CallSpec(Keyed):
    plan_key: Key
    label: str
    weights_digest: str
    device: torch.device
    recipe: Recipe
    call: WatchedCall
    traced: TracedCall | None = None  # of code that a build process would not have
    # If it is to come from a server's block plans: their keys' fields, and their files' names.
    servers_fields: Key = field(default_factory=dict)
    servers_kind: str = ""
    shared: tuple[tuple[Key, tuple[str, ...]], ...] = ()
    sizes: Key = field(default_factory=dict)

    @property
    def model_hash(self) -> str:
        return self.weights_digest

    def __str__(self) -> str:
        return self.label


class CallSpecs:
    """For one device."""

    def __init__(self, settings: Settings, backend: Backend[Any], code: PlanCode) -> None:
        self._settings = settings
        self._backend = backend
        self._code = code
        self._environment = environment_fields(backend.name, backend.fingerprint())

    def of(self, seen: Sighting, reach: Reach) -> CallSpec:
        """A script never publishes under a key that a server looks up: these have `call_code`."""
        target, layers = seen.target, seen.layers
        disabled = self._settings.disable_rewrites
        asked = Recipe(layers.precision, disabled, for_profile=reach != "exact" or target.is_block)
        recipe = self._backend.adapt(asked, target.component)
        call = WatchedCall(
            module=layers.meta_module,
            form=seen.form,
            sizes=seen.sizes,
            dtypes=tuple(each.dtype for each in seen.inputs),
            frees_sizes=reach == "free",
            takes_factors=seen.takes_factors,
        )
        traced = None if layers.is_unchanged else _traced(call)
        common = self._fields_of(recipe)
        kind = type(target.module).__name__
        key = {
            **common,
            # A ControlNet's blocks are often its transformer's.
            "component": "denoiser" if target.is_block else target.component,
            "module": kind[:100],
            "architecture": layers.digest,
            "inputs": key_digest({"form": repr(seen.keyed_form)}),
            "reach": reach,
            "sizes": key_digest({"sizes": repr(seen.keyed_sizes(reach))}),
            "call_code": self._code.of_calls(),
            **({"loras": "factors"} if seen.takes_factors else {}),
            **({"graph": traced.digest} if traced else {}),
        }
        is_served = reach == "server"
        return CallSpec(
            plan_key=key,
            label=f"the {kind} of {target.model}",
            weights_digest=sampled_digest(seen.weights),
            device=seen.device,
            recipe=recipe,
            call=call,
            traced=traced,
            servers_fields={**common, "block_code": self._code.of_blocks()} if is_served else {},
            servers_kind=kind_of(layers.servers_digest, seen.form) if is_served else "",
        )

    def _fields_of(self, recipe: Recipe) -> Key:
        """Those that a server's key has too."""
        return {
            **self._environment,
            "precision": recipe.precision,
            "quantization": "none",
            "rewrites": ",".join(each.name for each in enabled(recipe)),
            "code": self._code.of_backend(self._backend.name),
            "rewrite_code": self._code.of_rewrites(enabled(recipe)),
        }


def _traced(call: WatchedCall) -> TracedCall:
    try:
        with torch.inference_mode(False):
            return trace_call(call)
    except Exception as error:  # anyone's code may fail in any way without its weights
        raise EagerError(f"it cannot be traced ({type(error).__name__}: {gist(error)})") from error
