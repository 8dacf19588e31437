"""`warmkiln models`, `warmkiln loras`, `warmkiln engines` and `warmkiln info`"""

import argparse
import json
from collections.abc import Iterable, Sequence

from warmkiln.cli import arguments, connection, output
from warmkiln.sizes import size_text
from warmkiln.v1.engine_pb2 import EngineStatus
from warmkiln.v1.inference_pb2 import BackendInfo, GetServerInfoResponse, Hardware, Model

_TIMEOUT_SECONDS = 30


def models(argv: Sequence[str]) -> None:
    given = _parse("models", "List a server's models. The first is its default.", argv)
    with connection.connect(given) as kiln:
        catalogue = kiln.catalogue(_TIMEOUT_SECONDS)
    found = catalogue.models
    for failure in catalogue.failures:
        output.warn(f"the {failure.kind} {failure.name} did not load: {failure.error}")
    if not (found or catalogue.checkpoints or catalogue.failures):
        output.warn("this token may use no model: ask the server's operator to grant one")
    if given.json:
        output.print_json(found)
        return
    rows: list[Sequence[object]] = []
    for model in found:
        usual = model.defaults
        defaults = _size_text(model), usual.steps, usual.guidance_scale
        more = (", ".join(each) for each in (model.tasks, model.controlnets, model.vaes))
        family = f"{model.family} ({model.flavor})" if model.flavor else model.family
        rows.append((model.name, family, *defaults, model.model_hash, *more))
    headings = "name", "family", "size", "steps", "guidance", "hash", "tasks", "controlnets", "vaes"
    unread = sorted({*catalogue.checkpoints} - {each.name for each in found})
    rows += [(output.printable(name), "(read on first use)") for name in unread]
    output.print_table(headings, rows)
    if catalogue.upscalers:
        print(f"\nupscalers: {', '.join(map(output.printable, catalogue.upscalers))}")


def _size_text(model: Model) -> str:
    """The usual one, and for a video the lengths that it can make."""
    usual = model.defaults
    size = f"{usual.width}x{usual.height}"
    if not model.min_frames:
        return size
    lengths = f"{model.min_frames} + {model.frame_step}n"
    if model.max_frames == model.min_frames:
        lengths = "always"
    elif model.max_frames:
        lengths += f", up to {model.max_frames}"
    return f"{size}, {usual.frames} frames ({lengths}) at {usual.fps:g} fps"


def loras(argv: Sequence[str]) -> None:
    given = _parse("loras", "List the LoRAs that a request can name.", argv)
    with connection.connect(given) as kiln:
        names = list(kiln.catalogue(_TIMEOUT_SECONDS).loras)
    if given.json:
        print(json.dumps(names, indent=2))
        return
    for name in names:
        print(output.printable(name))


def engines(argv: Sequence[str]) -> None:
    given = _parse("engines", "List a server's loaded, pending and failed engines.", argv)
    with connection.connect(given) as kiln:
        print_engines(kiln.list_engines(_TIMEOUT_SECONDS), given.json)


def info(argv: Sequence[str]) -> None:
    given = _parse("info", "Describe a server: hardware, backends, memory and limits.", argv)
    with connection.connect(given) as kiln:
        server = kiln.server_info(_TIMEOUT_SECONDS)
    if given.json:
        output.print_json(server)
        return
    print(f"warmkiln {server.version} on {server.replica}: {server.backend} at {server.precision}")
    print_machine(server.hardware, server.backends)
    print()
    _print_memory(server)
    print()
    output.print_table(("limit", "value"), sorted(server.limits.items()))


def print_engines(statuses: Sequence[EngineStatus], as_json: bool) -> None:
    if as_json:
        output.print_json(statuses)
        return
    output.print_table(
        ("model", "component", "shape", "backend", "state", "differs in", "key"),
        (
            (
                status.model,
                status.component,
                output.extent_text(status),
                status.backend,
                output.state_text(status),
                ", ".join(status.mismatch),
                status.key[:12],
            )
            for status in statuses
        ),
    )
    for status in statuses:
        if status.error:
            print(f"\n{status.key[:12]}: {status.error}")


def print_machine(hardware: Hardware, backends: Iterable[BackendInfo]) -> None:
    print(
        f"{hardware.device}: {hardware.name} ({hardware.instruction_set}), "
        f"{hardware.threads} threads, {hardware.memory_bytes / 2**30:.0f} GiB\n"
    )
    words = {True: "yes", False: "no"}
    output.print_table(
        ("backend", "builds", "runs", ""),
        (
            (each.name, words[each.can_build], words[each.can_load], each.reason)
            for each in backends
        ),
    )


def _print_memory(server: GetServerInfoResponse) -> None:
    for each in server.memory:
        used, budget = map(size_text, (each.used_bytes, each.budget_bytes))
        print(f"{each.device}: {used} of a budget of {budget}")
    output.print_table(
        ("resident", "part", "kind", "LoRAs", "device", "size", ""),
        (
            (
                *(each.model, each.part, each.kind, ", ".join(each.loras), each.device),
                size_text(each.size_bytes),
                "in use" if each.in_use else "",
            )
            for each in server.residents
        ),
    )


def _parse(command: str, description: str, argv: Sequence[str]) -> argparse.Namespace:
    parser = arguments.Parser(f"warmkiln {command}", description)
    parser.add_json()
    connection.add_flags(parser)
    return parser.parse_args(argv)
