"""`warmkiln shapes`"""

from collections.abc import Sequence
from itertools import islice

import tomlkit
from google.protobuf.json_format import MessageToDict

from warmkiln.cli import arguments, output
from warmkiln.errors import FailedPreconditionError
from warmkiln.v1.cache_pb2 import Demand
from warmkiln.v1.engine_pb2 import RequestKind
from warmkiln_cache.commands.connection import connect, parser_for

_USUAL_TOP = 20
_HEADINGS = "model", "shape", "with", "requests", "share", "hit rate", "cached"


def main(argv: Sequence[str]) -> None:
    parser = parser_for("shapes", "List the kinds of request that a fleet gets most.")
    meaning = "how many to list (default: %(default)s)"
    parser.add_argument(
        "--top", type=arguments.count, default=_USUAL_TOP, metavar="N", help=meaning
    )
    parser.add_list("--model", str, "NAME", "only for these models")
    forms = parser.add_mutually_exclusive_group()
    forms.add_argument("--json", action="store_true", help="print JSON")
    forms.add_argument("--toml", action="store_true", help="print a config file's warm-up list")
    given = parser.parse_args(argv)
    with connect(given, "the fleet's cache counts the demand") as cache:
        demand = cache.demand()
    wanted = (each for each in demand if not given.model or each.kind.model in given.model)
    listed = list(islice(wanted, given.top))
    total = sum(map(_requests, demand))
    if given.json:
        output.print_json(listed)
    elif given.toml:
        print(_warm_up_list(listed), end="")
    elif listed:
        output.print_table(_HEADINGS, (_row(each, total) for each in listed))
    else:
        which = " for such a model" if given.model else ""
        print(f"no replica has reported a request{which} yet")


def _requests(demand: Demand) -> float:
    return demand.hits + demand.misses


def _row(demand: Demand, total: float) -> tuple[str, ...]:
    kind = demand.kind
    requests = _requests(demand)
    return (
        output.printable(kind.model),
        output.shape_text(kind.shape).replace("shallow step", "DeepCache"),
        output.printable(", ".join(_features(kind))),
        f"{requests:.1f}",
        f"{requests / (total or 1):.1%}",
        f"{demand.hits / (requests or 1):.0%}",
        "yes" if demand.cached else "no",
    )


def _features(kind: RequestKind) -> list[str]:
    described = [
        (kind.task not in ("text", "video"), kind.task),
        (kind.reference_images, f"references: {kind.reference_images}"),
        (kind.hires_width, f"hires {kind.hires_width}x{kind.hires_height}"),
        (kind.hires_upscaler, f"hires upscaler {kind.hires_upscaler}"),
        (kind.upscaler, f"upscaler {kind.upscaler}"),
        (kind.refiner, f"refiner {kind.refiner}"),
        (kind.vae, f"VAE {kind.vae}"),
        *((True, f"ControlNet {name}") for name in kind.controlnets),
        *((True, f"IP-Adapter {name}") for name in kind.ip_adapters),
        (kind.has_loras, "LoRAs"),
        (kind.has_negative_prompt, "a negative prompt"),
    ]
    return [text for is_there, text in described if is_there and text]


def _warm_up_list(listed: Sequence[Demand]) -> str:
    if not listed:
        raise FailedPreconditionError("no request has been reported, so there is no list to write")
    kinds = (MessageToDict(each.kind, preserving_proto_field_name=True) for each in listed)
    return tomlkit.dumps({"warmup": [{"kinds": [each]} for each in kinds]})
