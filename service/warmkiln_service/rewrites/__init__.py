"""Rewrites of a component's graph. To add one, write its file and list it in REWRITES."""

from collections import Counter
from types import MappingProxyType

from warmkiln_service.config.recipe import Recipe
from warmkiln_service.rewrites.attention import ATTENTION
from warmkiln_service.rewrites.base import Context, Rewrite
from warmkiln_service.rewrites.channels_last import CHANNELS_LAST
from warmkiln_service.rewrites.dense_blocks import DENSE_BLOCKS
from warmkiln_service.rewrites.few_pixels import FEW_PIXELS
from warmkiln_service.rewrites.fp8 import FP8
from warmkiln_service.rewrites.fused_neighbours import FUSED_NEIGHBOURS
from warmkiln_service.rewrites.fused_qkv import FUSED_QKV
from warmkiln_service.rewrites.gpu.attention import GPU_ATTENTION
from warmkiln_service.rewrites.gpu.fused_qkv import GPU_FUSED_QKV
from warmkiln_service.rewrites.gpu.group_norm import GPU_GROUP_NORM
from warmkiln_service.rewrites.gpu.rotary import GPU_ROTARY
from warmkiln_service.rewrites.gpu.upsampler import GPU_UPSAMPLER
from warmkiln_service.rewrites.gpu.widening import GPU_WIDENING
from warmkiln_service.rewrites.graph import Graph
from warmkiln_service.rewrites.group_norm import GROUP_NORM
from warmkiln_service.rewrites.guidance_prefix import GUIDANCE_PREFIX
from warmkiln_service.rewrites.int8 import INT8
from warmkiln_service.rewrites.int8_neighbours import INT8_NEIGHBOURS
from warmkiln_service.rewrites.int8_weights import INT8_WEIGHTS
from warmkiln_service.rewrites.linear import LINEAR
from warmkiln_service.rewrites.one_frame import ONE_FRAME
from warmkiln_service.rewrites.prompt_projections import PROMPT_PROJECTIONS
from warmkiln_service.rewrites.strassen import STRASSEN
from warmkiln_service.rewrites.tidy import tidy
from warmkiln_service.rewrites.upsampler import UPSAMPLER
from warmkiln_service.rewrites.winograd import WINOGRAD

# In the order that they run: work is removed, then given to kernels, and then kernels are joined.
REWRITES = (
    GUIDANCE_PREFIX,
    PROMPT_PROJECTIONS,
    ONE_FRAME,
    INT8,
    INT8_WEIGHTS,
    FP8,
    GPU_WIDENING,
    UPSAMPLER,
    GPU_UPSAMPLER,
    WINOGRAD,
    CHANNELS_LAST,
    FEW_PIXELS,
    STRASSEN,
    LINEAR,
    ATTENTION,
    GPU_ATTENTION,
    FUSED_QKV,
    GPU_FUSED_QKV,
    GROUP_NORM,
    GPU_GROUP_NORM,
    GPU_ROTARY,
    DENSE_BLOCKS,
    FUSED_NEIGHBOURS,
    INT8_NEIGHBOURS,
)
EXACT = tuple(dict.fromkeys(rewrite.name for rewrite in REWRITES if not rewrite.methods))
LAYOUTS = MappingProxyType(
    {name: layout for rewrite in REWRITES for name, layout in rewrite.layouts.items()}
)


def enabled(recipe: Recipe) -> list[Rewrite]:
    return [
        rewrite
        for rewrite in REWRITES
        if rewrite.name not in recipe.disabled_rewrites
        and recipe.target in rewrite.targets
        and (rewrite.for_profiles or not recipe.for_profile)
        and not (recipe.precision == "fp16" and rewrite.uses_kernels)
        and not (recipe.lean and rewrite.enlarges_weights)
        and (not rewrite.methods or recipe.quantization in rewrite.methods)
    ]


def rewrite(graph: Graph, context: Context) -> dict[str, int]:
    """Change `graph`, and say in how many places each rewrite did."""
    tidy(graph, context.conv_1x1_as_mm)
    places: Counter[str] = Counter()
    for each in enabled(context.recipe):
        for old, new in each.find(graph, context):
            graph.replace(old, new)
            places[each.name] += 1
    return dict(places)
