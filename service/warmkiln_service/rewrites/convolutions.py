"""Which convolutions the Winograd kernel can take. It is apart, so that GPU keys have no C++."""

from typing import Any

from warmkiln_service.kernels.base import LINE
from warmkiln_service.kernels.winograd_forms import PANEL
from warmkiln_service.rewrites.base import Context
from warmkiln_service.rewrites.graph import Graph, shape


def suits_kernel(graph: Graph, context: Context, given: dict[str, Any]) -> bool:
    outputs, inputs, *size = shape(given["weight"])
    return (
        size == [3, 3]
        and given["stride"] == given["padding"] == given["dilation"] == [1, 1]
        and given["groups"] == 1
        and given["bias"] is not None
        and graph.is_stored_weight(given["weight"])
        and context.suits_kernels(given["weight"], given["bias"])
        and inputs % LINE == 0
        and outputs % PANEL == 0
    )
