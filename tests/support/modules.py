"""A module with all its weights, to compare with or to run."""

from warmkiln_service.memory.blocks import Cuts, blocks_of
from warmkiln_service.memory.materialized import materialize
from warmkiln_service.memory.placement import Placement


def whole(weights, precision="fp32"):
    device = str(weights.device)
    places = dict.fromkeys(blocks_of(weights, precision, Cuts(0)), device)
    return materialize(weights, precision, Placement(device, places, "kept"), False).module
