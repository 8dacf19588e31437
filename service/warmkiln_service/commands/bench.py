"""`warmkiln bench`"""

import json
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from warmkiln.cli import arguments, output
from warmkiln_cache.hosting import settings
from warmkiln_service.commands.quiet import quiet_libraries
from warmkiln_service.processes import unwind_on_sigterm


def main(argv: Sequence[str]) -> None:
    parser = arguments.Parser(
        "warmkiln bench",
        "Time whole images on the CPU, through gRPC and in diffusers. Run nothing else meanwhile.",
    )
    add = parser.add_argument
    add("--model", default="random:sd15", metavar="SOURCE", help="default: %(default)s")
    add("--size", type=arguments.size, metavar="WxH", help="default: the model's")
    add("--steps", type=arguments.count, default=20, metavar="N", help="default: %(default)s")
    add("--rounds", type=arguments.count, default=3, metavar="N", help="default: %(default)s")
    add("--json", type=Path, metavar="FILE", help="also write the results here")
    add("--data-dir", metavar="DIR", help="where models are kept, as for `serve`")
    given = parser.parse_args(argv)
    if given.json:
        arguments.check_writable("--json", given.json)
    kind = settings.ServerSettings
    data_dir = settings.resolve(
        kind,
        settings.from_environment(kind, "WARMKILN_", os.environ),
        settings.from_flags(kind, given),
    ).data_dir
    quiet_libraries()
    unwind_on_sigterm()

    from warmkiln_service.bench.run import Benchmark

    with output.progress_bar() as bar:
        task = bar.add_task("", total=3 + 2 * given.rounds, completed=-1)

        def announce(text: str) -> None:
            bar.update(task, description=text, advance=1)
            if bar.disable:
                print(text, file=sys.stderr, flush=True)

        benchmark = Benchmark(
            given.model, data_dir, given.size, given.steps, given.rounds, announce
        )
        results = benchmark.run()
    _print(results)
    if given.json:
        given.json.write_text(json.dumps(results, indent=2) + "\n")


def _print(results: dict[str, Any]) -> None:
    machine, (reference, ours) = results["hardware"], results["rows"]
    print(
        f"{results['model']}, {results['width']}x{results['height']}, {results['steps']} steps, "
        f"on {machine['name']} ({machine['instruction_set']}, {machine['threads']} threads)\n"
    )
    output.print_table(
        ("", "precision", "s/image", "speed", "ready", "peak memory", "PSNR"),
        (
            (
                row["name"],
                row["precision"],
                f"{row['seconds_per_image']:.2f}",
                f"{reference['seconds_per_image'] / row['seconds_per_image']:.2f}x",
                f"{row['ready_seconds']:.1f} s",
                f"{row['peak_rss_bytes'] / 1e9:.1f} GB",
                "reference" if row is reference else f"{row['psnr']:.0f} dB",
            )
            for row in results["rows"]
        ),
    )
    plans = (f"{name} {output.megabytes(size)}" for name, size in ours["plan_bytes"].items())
    print(
        f"\nengines ready: {ours['cold_engine_ready_seconds']:.0f} s from an empty cache, "
        f"{ours['cached_engine_ready_seconds']:.1f} s from a warm one\n"
        f"a build's peak memory: {ours['build_peak_rss_bytes'] / 1e9:.2f} GB\n"
        f"plans: {', '.join(plans)}"
    )
