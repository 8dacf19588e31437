"""`warmkiln demo`: the product's story on the bundled model, with real servers and real times."""

import tempfile
import time
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from PIL import Image

from warmkiln import Client
from warmkiln.cli import output
from warmkiln.cli.arguments import Parser
from warmkiln.progress import progress_bar
from warmkiln.v1.inference_pb2 import CompileResponse
from warmkiln_service.system.processes import ServerProcess, unwind_on_sigterm

_COLOURS = ("red", "green", "blue", "yellow")
_SHAPES = ("circle", "square", "triangle")
_PROMPT = "a red circle"
_GAP = 4


def main(argv: Sequence[str]) -> None:
    parser = Parser("warmkiln demo", "Start both services, and make pictures on the demo model.")
    parser.add_argument(
        "--out", type=Path, default=Path("demo-output"), metavar="DIR", help="default: %(default)s"
    )
    out = parser.parse_args(argv).out
    out.mkdir(parents=True, exist_ok=True)
    unwind_on_sigterm()
    with ExitStack() as stack:
        home = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="warmkiln-demo-")))

        def start(name: str, *command: str) -> str:
            server = ServerProcess(command, home / name, home / f"{name}.log")
            return stack.enter_context(server).address

        def replica(name: str, *flags: str) -> Client:
            command = "serve", "--cache", cache, "--replica", name, "--device", "cpu", *flags
            return stack.enter_context(Client(start(name, *command)))

        _say("Starting an empty cache service, and a replica.")
        cache = start("cache", "cache", "serve")
        first = replica("first")
        _say("\n1. The first picture does not wait for a compiler.")
        eager_seconds = _draw(first, out / "1-eager.png")
        if unavailable := _unavailable_reason(first):
            _say(f"\nThe rest of the demo needs engines, and cannot build them: {unavailable}.")
        else:
            _say("\n2. Its engines build in the background.")
            _await_engines(first)
            _say("\n3. The same request now runs on them.")
            seconds = _draw(first, out / "2-engine.png")
            _say(
                f"   {eager_seconds / seconds:.1f} times as fast as the first, which shared the "
                "CPU with the build. `warmkiln bench` makes a fair comparison."
            )
            _say("\n4. A second replica starts from the cache, and compiles nothing.")
            _draw(replica("second", "--warm-from-traffic=0"), out / "3-second-replica.png")
        _gallery(first).save(out / "gallery.png")
        _say(f"\nThe pictures, and a gallery of twelve prompts, are in {out}")


def _say(text: str) -> None:
    print(text, flush=True)


def _draw(kiln: Client, path: Path) -> float:
    started = time.perf_counter()
    result = kiln.generate(_PROMPT, seed=1)
    seconds = time.perf_counter() - started
    path.write_bytes(result.files[0])
    _say(f'   "{_PROMPT}" in {seconds:.2f} s: {path}')
    for use in result.engines:
        _say(f"   {output.use_text(use)}")
    return seconds


def _unavailable_reason(kiln: Client) -> str:
    compilers = [each for each in kiln.server_info().backends if each.name != "eager"]
    return "" if any(each.can_build for each in compilers) else compilers[0].reason


def _await_engines(kiln: Client) -> None:
    with progress_bar() as bar:
        task = bar.add_task("", total=None)

        def show(event: CompileResponse) -> None:
            if event.HasField("progress"):
                bar.update(task, description=f"   {output.status_text(event.progress)}")

        kiln.compile(on_event=show)
    for engine in kiln.list_engines():
        _say(
            f"   {engine.component}: built in {engine.build_seconds:.0f} s; a plan of "
            f"{output.megabytes(engine.plan_bytes)}; within {engine.relative_error:.0e} of eager"
        )


def _gallery(kiln: Client) -> Image.Image:
    side = kiln.list_models()[0].defaults.width + _GAP
    sheet = Image.new("RGB", (len(_COLOURS) * side - _GAP, len(_SHAPES) * side - _GAP), "white")
    for row, shape in enumerate(_SHAPES):
        for column, colour in enumerate(_COLOURS):
            result = kiln.generate(f"a {colour} {shape}", seed=row * len(_COLOURS) + column)
            sheet.paste(result.images[0], (column * side, row * side))
    return sheet
