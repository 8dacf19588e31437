"""The specs of engines whose one plan serves every size: block plans, and their families' VAEs."""

from dataclasses import replace

from warmkiln_service.backends.base import ShapeRange, Signature
from warmkiln_service.backends.blocks import BlockSpecs
from warmkiln_service.engines.keys.spec import EngineSpec, at_any_size
from warmkiln_service.pipeline.call import Call

_MOST_ROWS, _MOST_SIDE = 256, 16384
_TRACED_SIDE = 512  # a GPU's kernels are timed at it, which takes memory there


def of_blocks(spec: EngineSpec, blocks: BlockSpecs, code: str) -> list[EngineSpec]:
    """The plain plans, and those that take LoRAs' factors."""
    spec = replace(spec, plan_key={**spec.plan_key, "block_code": code})
    plain = at_any_size(spec, "rows,tokens", blocks.key_fields)
    factored = at_any_size(spec, "rows,tokens", blocks.factored.key_fields | {"loras": "factors"})
    return [replace(plain, blocks=blocks), replace(factored, blocks=blocks.factored)]


def of_vae(spec: EngineSpec) -> EngineSpec:
    call = spec.call
    unit = spec.model.traits.size_multiple
    shape_range = ShapeRange(
        _vae_signature(call, 1, spec.model.latent_scale, spec.model.latent_scale),
        _vae_signature(call, _MOST_ROWS, _MOST_SIDE, _MOST_SIDE),
        _vae_signature(call, 2, _TRACED_SIDE, _TRACED_SIDE + unit),
    )
    return replace(at_any_size(spec, "rows,pixels", {}), shape_range=shape_range)


def vae_examples(call: Call) -> list[Signature]:
    """Two small sizes, for checks."""
    unit = call.model.traits.size_multiple
    return [
        _vae_signature(call, 1, 4 * unit, 2 * unit),
        _vae_signature(call, 2, 5 * unit, 7 * unit),
    ]


def _vae_signature(call: Call, rows: int, height: int, width: int) -> Signature:
    """The sides are in pixels. An encoder takes one picture at a time."""
    _, *fixed, _, _ = call.signature["sample"]
    if call.component.name == "vae_encoder":
        return {"sample": (1, *fixed, height, width)}
    scale = call.model.latent_scale
    return {"sample": (rows, *fixed, height // scale, width // scale)}
