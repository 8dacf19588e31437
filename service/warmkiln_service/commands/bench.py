"""`warmkiln bench`"""

import json
import os
import sys
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path

from warmkiln.cli import arguments, output
from warmkiln.errors import FailedPreconditionError, InvalidArgumentError, quoted
from warmkiln.progress import progress_bar
from warmkiln_hosting import settings
from warmkiln_hosting.allocator import ask_for_huge_pages
from warmkiln_service.config.settings import DEVICES, Settings
from warmkiln_service.system.processes import unwind_on_sigterm
from warmkiln_service.system.quiet import quiet_libraries

_OPTIONAL = (
    *("torch-compile", "openvino", "openvino-int8", "onnxruntime", "sd-cpp"),
    *("bf16", "miss", "deep-cache", "int8"),
)
_BACKENDS = ("torch-compile", "tensorrt", "openvino", "onnxruntime", "fastest")


def main(argv: Sequence[str]) -> None:
    parser = arguments.Parser(
        "warmkiln bench",
        "Time whole images, through gRPC and on other runtimes. Run nothing else.",
    )
    add = parser.add_argument
    add("--model", default="random:sd15", metavar="SOURCE", help="default: %(default)s")
    add("--device", default="auto", help=f"{DEVICES} (default: a GPU if there is one)")
    add("--size", type=arguments.size, metavar="WxH", help="default: the model's")
    add("--steps", type=arguments.count, default=20, metavar="N", help="default: %(default)s")
    add("--rounds", type=arguments.count, default=3, metavar="N", help="default: %(default)s")
    add("--json", type=Path, metavar="FILE", help="also write the results here")
    add("--chart", type=Path, metavar="FILE", help="a .png or .svg (default: beside the JSON)")
    add("--skip", nargs="+", action="extend", default=[], choices=_OPTIONAL, help="rows to omit")
    add("--backend", nargs="+", action="extend", default=[], choices=_BACKENDS, help="rows to add")
    add("--cache", metavar="HOST:PORT", help="use its engines (default: an empty cache)")
    add("--data-dir", metavar="DIR", help="where models are kept, as for `serve`")
    given = parser.parse_args(argv)
    if given.json:
        arguments.check_writable("--json", given.json)
    chart = _chart_path(given.chart, given.json)
    if given.cache:
        settings.resolve(Settings, {"cache": (given.cache, "--cache")})
    kind = settings.ServerSettings
    data_dir = settings.resolve(
        kind,
        settings.from_environment(kind, "WARMKILN_", os.environ),
        settings.from_flags(kind, given),
    ).data_dir
    quiet_libraries()
    ask_for_huge_pages()
    unwind_on_sigterm()

    from warmkiln_service.bench import report
    from warmkiln_service.bench.run import Benchmark

    with progress_bar() as bar:
        task = bar.add_task("", completed=-1)

        def announce(text: str, total: int) -> None:
            bar.update(task, description=text, advance=1, total=total)
            if bar.disable:
                print(text, file=sys.stderr, flush=True)

        results = Benchmark(
            source=given.model,
            data_dir=data_dir,
            size=given.size,
            steps=given.steps,
            rounds=given.rounds,
            skip=given.skip,
            cache=given.cache,
            announce=announce,
            backends=given.backend,
            device=given.device,
        ).run()
    if given.json:
        given.json.write_text(json.dumps(results, indent=2) + "\n")
    report.print_results(results)
    if chart:
        report.draw_chart(results, chart)


def _chart_path(asked: Path | None, results: Path | None) -> Path | None:
    chart = asked or (results and results.with_suffix(".png"))
    if chart is None:
        return None
    if chart.suffix.lower() not in (".png", ".svg") or chart == results:
        raise InvalidArgumentError(
            f"--chart {quoted(str(chart))} must end in .png or .svg, and differ from --json"
        )
    if find_spec("matplotlib") is None:
        problem = "the chart needs matplotlib: pip install 'warmkiln[bench]'"
        if asked:
            raise FailedPreconditionError(problem)
        output.warn(problem)
        return None
    arguments.check_writable("--chart", chart)
    return chart
