"""The specs of engines whose one plan serves every size: block plans, VAEs and upscalers."""

from dataclasses import replace
from typing import Any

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


def of_upscaler(spec: EngineSpec) -> EngineSpec:
    """Up to its largest tile. The sides that it is traced at differ, or they would be tied."""
    config = spec.module.config
    least, most = config.least_side, config.tile
    shape_range = ShapeRange(
        _tile_signature(config, least, least),
        _tile_signature(config, most, most),
        _tile_signature(config, most - least, most - 2 * least),
    )
    return replace(at_any_size(spec, "pixels", {}), shape_range=shape_range)


def _tile_signature(config: Any, height: int, width: int) -> Signature:
    return {"pixels": (1, config.channels, height, width)}


def examples_for(call: Call) -> list[Signature]:
    """Two small sizes, for checks."""
    if call.component.name == "upscaler":
        config = call.part.value.config
        least = config.least_side
        return [
            _tile_signature(config, least, least),
            _tile_signature(config, 5 * least, 3 * least),
        ]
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
