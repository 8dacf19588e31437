"""Which loaded engines can run a denoiser's call together with other requests' calls."""

from dataclasses import replace

from warmkiln_service.engines.keys import EngineSpec

_SAME = "model_hash", "architecture", "component", "variant", "inputs", "precision"


def batch_sizes(engine: EngineSpec, asked: EngineSpec) -> range:
    """Two builds round different layers to int8, so a quantised engine never stands in."""
    own, profile = asked.call.shape, engine.profile
    if (
        any(engine.key[name] != asked.key[name] for name in _SAME)
        or all(engine.backend != each.backend for each in asked.candidates)
        or engine.recipe.quantization
        or asked.recipe.quantization
    ):
        return range(0)
    least, most = (profile.min, profile.max) if profile else (engine.call.shape,) * 2
    widest = replace(own, batch_size=most.batch_size)
    if not (profile.covers(widest) if profile else widest == most):
        return range(0)
    return range(max(least.batch_size, own.batch_size + 1), most.batch_size + 1)
