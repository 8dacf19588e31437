"""What names a plan and an engine. A new setting belongs here unless it cannot change the plan."""

from collections import Counter
from collections.abc import Collection, Hashable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from importlib.metadata import version
from itertools import chain
from types import MappingProxyType
from typing import Any

import transformers

from warmkiln.manifests import Key
from warmkiln_service.backends import EAGER
from warmkiln_service.backends.base import ShapeRange
from warmkiln_service.backends.blocks import BlockSpecs
from warmkiln_service.config.recipe import Recipe
from warmkiln_service.engines.choosing.records import Variant
from warmkiln_service.engines.keys.code_digests import PlanCode
from warmkiln_service.engines.keys.keyed import Keyed
from warmkiln_service.memory.placed_modules import PlacedModule
from warmkiln_service.models.architecture import architecture_of
from warmkiln_service.models.parts import digest_config
from warmkiln_service.models.precision import DTYPES
from warmkiln_service.models.quantized.packed_layers import FP8_SCALES, Packing
from warmkiln_service.pipeline.call import Call
from warmkiln_service.pipeline.model import Model
from warmkiln_service.pipeline.shape import SIZES, WIDEST_PROFILE, Profile
from warmkiln_service.pipeline.working_memory import working_bytes
from warmkiln_service.rewrites import enabled

ANY_SHAPE = MappingProxyType(
    dict.fromkeys(("width", "height", "batch", "prompt_tokens", "variant"), "any")
)
_WORK_FIELDS = (
    *("model_hash", "architecture", "component", "variant", "inputs"),
    *("backend", "precision", "quantization"),
)


@dataclass(frozen=True)
class EngineSpec(Keyed):
    """One engine: a component of a model, at a shape, on a backend."""

    call: Call
    recipe: Recipe
    plan_key: Key
    profile: Profile | None = None  # then `call` is at its best shape
    shape_range: ShapeRange | None = None
    shared: tuple[tuple[Key, tuple[str, ...]], ...] = ()
    eager_reason: str = ""  # why requests do not run it on an engine
    sizes: Key = field(default_factory=dict)
    blocks: BlockSpecs | None = None  # for a plan of blocks
    is_narrow: bool = False  # it is for when bf16 has been timed as faster
    copies_weights: bool = False

    @property
    def model(self) -> Model:
        return self.call.model

    @property
    def module(self) -> Any:
        return self.call.part.value

    @property
    def packings(self) -> Mapping[str, Packing]:
        return self.call.part.weights.packings if self.call.part.weights else {}

    def takes_changes_at(self, paths: Collection[str]) -> bool:
        """Whether these layers are outside its plans, so that they may run code of their own."""
        if not self.blocks:
            return not paths
        planned = tuple(f"{each}." for each in self.blocks.by_path)
        return not any(each.startswith(planned) for each in paths)

    @property
    def has_engine(self) -> bool:
        return self.backend != EAGER and not self.model.family.runtime

    @property
    def bytes_a_value(self) -> int:
        return DTYPES[self.recipe.precision].itemsize

    @property
    def placed(self) -> PlacedModule:
        return self.call.placed_at(self.recipe.precision)

    @cached_property
    def working_bytes(self) -> int:
        return working_bytes(self.call, self.bytes_a_value)

    @property
    def model_hash(self) -> str:
        """The component's own: fine-tunes that share a VAE share its engine."""
        return self.call.part.hash

    @property
    def eager_rewrites(self) -> Mapping[str, int]:
        weights = self.call.part.weights
        rounded = (self.packings[path] for path in (weights.unrounded if weights else ()))
        return Counter("fp8_weights" if p.scales == FP8_SCALES else "int8_weights" for p in rounded)

    @property
    def sized_key(self) -> Key:
        """As a response shows it, with the size that was asked for."""
        return {**self.key, **self.sizes}

    @property
    def identity(self) -> Hashable:
        """One engine is listed once for each size that it serves."""
        return self.digest, *self.sizes.values()

    @cached_property
    def variant(self) -> Variant:
        work: Hashable = tuple(self.key[name] for name in _WORK_FIELDS)
        shape = self.call.shape
        shapes = self.profile or Profile(shape, shape, shape)
        sides: tuple[range, ...] = ()
        if self.sizes:
            work = self.digest
            shapes = WIDEST_PROFILE
        elif self.shape_range:
            least = chain(*self.shape_range.least.values())
            most = chain(*self.shape_range.most.values())
            sides = tuple(range(low, high + 1) for low, high in zip(least, most, strict=True))
        return Variant(
            engine=self.digest,
            work=work,
            backend=self.backend,
            precision=self.recipe.precision,
            shapes=shapes,
            sides=sides,
            takes_factors=self.takes_factors,
            is_narrow=self.is_narrow,
            copies_weights=self.copies_weights,
        )

    @property
    def can_batch(self) -> bool:
        """Whether its calls may run together with other requests'."""
        return (
            self.call.component.name == "denoiser"
            and self.recipe.quantization in (None, "int8_dynamic")  # no token depends on another
            and self.placed.placement.lifetime != "brief"  # a change of engine would move weights
        )

    @property
    def batch_key(self) -> Hashable:
        """The same for two calls that can run as one batch."""
        return self.variant.work, replace(self.call.shape, batch_size=0)

    @property
    def unnamed(self) -> str:
        return self._described("")

    def __str__(self) -> str:
        return self._described(f" of {self.model.name}")

    def _described(self, whose: str) -> str:
        shape = self.call.shape
        step = "shallow step of the " if shape.deep_cache else ""
        size = ""
        if shape.has_size:
            size = f" at {shape.width}x{shape.height}, batch {shape.batch_size}"
        size += f", {shape.frames} frames" if shape.frames else ""
        size += " (a profile)" if self.profile else ""
        return f"the {step}{self.call.component.name}{whose}{size}"


def spec_for(
    call: Call, recipe: Recipe, environment: Key, code: PlanCode | None = None
) -> EngineSpec:
    """With no `code`, the key is fit only for eager PyTorch."""
    component = call.component
    shape = call.shape
    module = call.part.value
    config = {
        name: value
        for name, value in architecture_of(module).items()
        if name not in component.inert_config
    }
    if call.part.weights and call.part.weights.packings:
        config["packings"] = call.part.weights.packings
    if shape.has_size or component.name == "vae_encoder":
        # These turn a size in pixels into the sizes of tensors.
        numbers = {k: v for k, v in call.model.options.items() if isinstance(v, float)}
        config |= {"latent_scale": call.model.latent_scale, **numbers}
    fields = {
        "architecture": digest_config({"class": type(module).__name__, **config}),
        "component": component.name,
        "variant": "+".join(
            filter(None, ["guided" if shape.guided else "plain", component.variant])
        ),
        "width": str(shape.width),
        "height": str(shape.height),
        "batch": str(shape.batch_size),
        "prompt_tokens": str(shape.prompt_tokens),
        # Sizes follow from the fields above. Leaving them out lets a miss name just the cause.
        "inputs": ",".join(f"{name}:{len(size)}d" for name, size in call.signature.items()),
        "precision": recipe.precision,
        "rewrites": ",".join(rewrite.name for rewrite in enabled(recipe)),
        "quantization": "none",
    }
    if shape.frames:
        fields["frames"] = str(shape.frames)
    if recipe.quantization == "fp8":
        fields["quantization"] = "fp8"
    elif recipe.quantization:
        fields["quantization"] = f"{recipe.quantization}, {recipe.quantize_layers} layers"
        fields |= {"nncf_version": version("nncf")} if recipe.target == "onnx" else {}
    if code:
        fields["code"] = code.of_backend(environment["backend"])
        fields["rewrite_code"] = code.of_rewrites(enabled(recipe))
    if recipe.baked:
        fields["weights_hash"] = call.part.hash
    if component.stage == "text":
        fields["transformers_version"] = transformers.__version__
    return EngineSpec(call, recipe, {**fields, **environment})


def over_profile(spec: EngineSpec, profile: Profile, shape_range: ShapeRange) -> EngineSpec:
    shapes = profile.min, profile.opt, profile.max
    ranges = {
        name.removesuffix("_size"): ":".join(str(getattr(each, name)) for each in shapes)
        for name in SIZES
        if getattr(profile.min, name) != getattr(profile.max, name)
    }
    return replace(
        spec, plan_key={**spec.plan_key, **ranges}, profile=profile, shape_range=shape_range
    )


def at_any_size(spec: EngineSpec, free: str, fields: Key) -> EngineSpec:
    """`free` says which sides of its tensors are. `fields` are more for the plan's key."""
    key = {**spec.plan_key, **fields, "free_sizes": free}
    sizes = {name: key.pop(name) for name in (*ANY_SHAPE, "frames") if name in key}
    return replace(spec, plan_key={**key, **ANY_SHAPE}, sizes=sizes)
