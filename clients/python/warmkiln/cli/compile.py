"""`warmkiln compile`"""

import argparse
from collections.abc import Callable, Sequence

from rich.progress import TaskID

from warmkiln.calls import CompileOptions
from warmkiln.cli import arguments, output
from warmkiln.cli.listings import print_engines
from warmkiln.client import Client
from warmkiln.v1.inference_pb2 import CompileResponse


def main(argv: Sequence[str]) -> None:
    given = _parser().parse_args(argv)
    options = CompileOptions(
        model=given.model,
        guided=given.guided,
        prompt_tokens=given.prompt_tokens,
        deep_cache=given.deep_cache,
        components=given.component,
    )
    bar = output.progress_bar()
    tasks: dict[str, TaskID] = {}

    def show(event: CompileResponse) -> None:
        if event.HasField("progress"):
            status = event.progress
            if status.key not in tasks:
                tasks[status.key] = bar.add_task("", total=None)
            bar.update(tasks[status.key], description=output.status_text(status))
        elif event.HasField("warning"):
            output.warn(event.warning)
        elif event.HasField("engine") and not given.json:
            print(output.use_text(event.engine), flush=True)

    with Client(given.server) as kiln:
        if given.dry_run:
            statuses = kiln.compile_dry_run(given.size, given.batch, on_event=show, **options)
            print_engines(statuses, given.json)
            return
        with bar:
            uses = kiln.compile(given.size, given.batch, on_event=show, **options)
    if given.json:
        output.print_json(uses)


def _parser() -> arguments.Parser:
    parser = arguments.Parser(
        "warmkiln compile", "Get engines ready on a running server, for each size at each batch."
    )

    def add_list(flag: str, kind: Callable[[str], object], metavar: str, meaning: str) -> None:
        parser.add_argument(
            flag,
            type=kind,
            action="extend",
            nargs="+",
            default=[],
            metavar=metavar,
            help=meaning,
        )

    add_list("--size", arguments.size, "WxH", "default: the model's")
    add_list("--batch", arguments.count, "N", "images in a request (default: 1)")
    add_list("--component", str, "NAME", "such as denoiser (default: all that the server compiles)")
    add = parser.add_argument
    add("--model", metavar="NAME", help="default: the server's first")
    add("--guided", action=argparse.BooleanOptionalAction, help="default: as the model")
    add("--prompt-tokens", type=arguments.count, metavar="N", help="77 (default), 154, ...")
    add("--deep-cache", action="store_true", help="also the engine for DeepCache's shallow steps")
    add("--dry-run", action="store_true", help="say where each engine stands, and change nothing")
    parser.add_json()
    parser.add_server()
    return parser
