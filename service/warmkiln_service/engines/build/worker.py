"""The build subprocess: `python -m warmkiln_service.engines.build.worker FOLDER`.

It gets a config and shapes, and weights only to bake in, so most builds cost no copy of the model.
"""

import json
import os
import re
import signal
import sys
import threading
from pathlib import Path

from warmkiln_service.quiet import quiet_libraries

ORDER_FILE = "order.json"
PLAN_FOLDER = "plan"
WEIGHTS_FILE = "weights.safetensors"
_NICENESS = 10


def _end_with_the_server() -> None:
    # The server holds the other end of stdin, which closes however the server dies.
    while os.read(sys.stdin.fileno(), 1):
        pass
    os.killpg(0, signal.SIGKILL)


def _plain_name(folder: str) -> str:
    """Inductor puts its own and torch's paths into commands unquoted: name them with no spaces."""
    aliases = Path(f"/proc/{os.getpid()}/fd")
    if re.fullmatch(r"[\w./+-]*", folder) or not (Path(folder).is_dir() and aliases.is_dir()):
        return folder
    return str(aliases / str(os.open(folder, os.O_RDONLY)))


def _build(folder: Path) -> None:
    import torch

    from warmkiln_service.backends import open_backends
    from warmkiln_service.backends.base import Blueprint, Signature, Span
    from warmkiln_service.models.architecture import without_weights
    from warmkiln_service.pipeline import components
    from warmkiln_service.pipeline.families import FAMILIES
    from warmkiln_service.recipe import Recipe

    order = json.loads((folder / ORDER_FILE).read_bytes())

    def sizes(listed: dict[str, list[int]]) -> Signature:
        return {name: tuple(size) for name, size in listed.items()}

    family = FAMILIES[order["family"]]
    component = family.component(order["component"], order["variant"])
    blueprint = Blueprint(
        without_weights(component.kind, order["config"]),
        component.run,
        sizes(order["signature"]),
        Recipe(**order["recipe"]),
        exact=components.EXACT_INPUTS,
        repeated=component.repeated if order["guided"] else (),
        lasting=component.lasting,
        span=order["span"] and Span(**{name: sizes(each) for name, each in order["span"].items()}),
        weights_file=folder / WEIGHTS_FILE if order["recipe"]["baked"] else None,
    )
    name = order["backend"]
    backend = open_backends(torch.device(order["device"]), {name: order["options"]})[name]
    backend.build(blueprint, folder / PLAN_FOLDER, folder)


if __name__ == "__main__":
    quiet_libraries()
    os.nice(_NICENESS)
    threading.Thread(target=_end_with_the_server, daemon=True).start()
    sys.path[:] = map(_plain_name, sys.path)
    _build(Path(_plain_name(sys.argv[1])))
