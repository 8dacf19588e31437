"""How strongly and when a ControlNet applies, and what kind of picture it is told that it has."""

from warmkiln.errors import InvalidArgumentError, quoted, suggestion
from warmkiln.v1 import inference_pb2 as pb
from warmkiln_service.models.parts import Part
from warmkiln_service.pipeline.controls.base import Control
from warmkiln_service.pipeline.controls.modes import MODE_NAMES, modes_of, plain_mode
from warmkiln_service.rpc.requests.checks import check_range

MAX_CONTROL_SCALE = 10


def read_control(given: pb.Control, net: Part) -> Control:
    scale = given.scale if given.HasField("scale") else 1.0
    end = given.end if given.HasField("end") else 1.0
    check_range("scale", scale, -MAX_CONTROL_SCALE, MAX_CONTROL_SCALE)
    check_range("start", given.start, 0, 1)
    check_range("end", end, 0, 1)
    if given.start >= end:
        raise InvalidArgumentError(
            f"start is {given.start:g}, and end is {end:g}: make start less than end", field="start"
        )
    return Control(scale, given.start, end, _mode(given, net))


def ignores_its_mode(given: pb.Control, net: Part) -> bool:
    return bool(given.mode and not modes_of(net.value.config))


def _mode(given: pb.Control, net: Part) -> int:
    modes = modes_of(net.value.config)
    name = plain_mode(given.mode)
    if modes and not name:
        raise InvalidArgumentError(
            f"{given.name} is a Union model, which must be told what kind of picture it has: "
            f"set mode to one of {', '.join(modes)}",
            field="mode",
        )
    if name and name not in (known := modes or MODE_NAMES):
        advice = suggestion(name, known) if modes else "it takes none, so leave mode unset"
        raise InvalidArgumentError(
            f"{given.name} has no mode {quoted(given.mode)}; {advice}", field="mode"
        )
    return modes.get(name, 0)
