"""`warmkiln plan`"""

import json
import os
from collections.abc import Sequence
from dataclasses import asdict

from warmkiln.cli import output
from warmkiln.cli.arguments import Parser
from warmkiln.sizes import size_text
from warmkiln_service.config.settings import add_flags, read_settings
from warmkiln_service.system.quiet import quiet_libraries


def main(argv: Sequence[str]) -> None:
    parser = Parser(
        "warmkiln plan",
        "Show each component's size and place, as `warmkiln serve` would have them, without\n"
        "loading any, and what each file of --model-dir is. It takes the same flags, variables\n"
        "and file.",
    )
    add_flags(parser)
    parser.add_json()
    given = parser.parse_args(argv)
    given.model = given.model and [
        each if "=" in each else f"model-{at}={each}" for at, each in enumerate(given.model, 1)
    ]
    settings = read_settings(given, os.environ)
    quiet_libraries()

    from warmkiln_service.commands.plan_forecast import forecast

    limits, rows, files, warnings = forecast(settings)
    for warning in warnings:
        output.warn(warning)
    if given.json:
        whole = {"format_version": 1, **asdict(limits), "parts": [asdict(each) for each in rows]}
        print(json.dumps(whole | {"files": [asdict(each) for each in files]}, indent=2))
        return
    for file in files:
        print(output.printable(f"{file.file}: {file.recognised or 'passed over'}"))
        for line in filter(None, [file.used_by and f"for {', '.join(file.used_by)}", file.problem]):
            print(output.printable(f"  {line}"))
    if files:
        print()
    budgets = ", ".join(f"{size_text(size)} on {name}" for name, size in limits.budgets.items())
    print(f"budget: {budgets}; watermarks: {size_text(limits.low)} and {size_text(limits.high)}\n")
    output.print_table(
        (
            "model",
            "part",
            "precision",
            "files",
            "in memory",
            "while it runs",
            "stays",
            "eager because",
        ),
        (
            (
                row.model,
                row.part,
                row.precision,
                size_text(row.file_bytes) if row.file_bytes else "-",
                size_text(row.memory_bytes),
                ", ".join(f"{place} {size_text(size)}" for place, size in row.places.items()),
                row.stays,
                row.eager_reason,
            )
            for row in rows
        ),
    )
