"""`warmkiln generate`"""

import argparse
from collections.abc import Sequence
from pathlib import Path

from warmkiln.cli import arguments, connection, drawing, many, request_files, request_flags


def main(argv: Sequence[str]) -> None:
    given = (parser := _parser()).parse_args(argv)
    request_flags.check(parser, given)
    if given.source is None:
        _draw_one(given)
        return
    if given.preview:
        parser.error("--preview is for one prompt: leave it out")
    entries = request_files.read_entries(given.source)
    with connection.connect(given) as kiln:
        _, options = request_flags.request(given, kiln)
        batch = many.Batch(kiln, given.out or Path("warmkiln-images"), options, given.timeout)
        batch.run(entries, given.concurrency)


def _draw_one(given: argparse.Namespace) -> None:
    arguments.check_writable("--out", given.out or Path("warmkiln.png"))
    if given.preview:
        arguments.check_writable("--preview", given.preview)
    with connection.connect(given) as kiln, drawing.progress(given.preview) as show:
        prompt, options = request_flags.one_request(given, kiln)
        every = given.preview_every if given.preview else 0
        result = kiln.generate(
            prompt, on_event=show, preview_every=every, timeout=given.timeout, **options
        )
    drawing.save(result, given.out)
    drawing.print_what_ran(result)


def _parser() -> arguments.Parser:
    parser = arguments.Parser(
        "warmkiln generate",
        "Make images or videos. A flag that is left out takes the model's default.",
    )
    request_flags.add_flags(parser)
    add = parser.add_argument
    add(
        "--concurrency",
        type=arguments.count,
        metavar="N",
        help="with --from: calls at once (default: as many as one replica runs)",
    )
    add(
        "--out",
        type=Path,
        metavar="FILE",
        help="a .png, .jpg or .webp, or a video's .mp4 or lossless .mkv; a batch adds -0, -1, ... "
        "(default: warmkiln-SEED.png or .mp4). "
        "With --from, a folder (default: warmkiln-images); "
        "a second run draws only what is missing",
    )
    add("--preview", type=Path, metavar="FILE", help="a JPEG that is rewritten as the steps go")
    add("--preview-every", type=arguments.count, default=1, metavar="N", help="steps (default: 1)")
    add("--timeout", type=float, metavar="SECONDS", help="default: none")
    connection.add_flags(parser)
    return parser
