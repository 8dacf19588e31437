"""`warmkiln upscale`"""

from collections.abc import Sequence
from pathlib import Path

from warmkiln.cli import arguments, connection, drawing, formats, output
from warmkiln.client import Client
from warmkiln.errors import InvalidArgumentError

_MOST_NAMED = 20


def main(argv: Sequence[str]) -> None:
    given = _parser().parse_args(argv)
    destination = given.out or drawing.unused_path(f"{given.image.stem}-upscaled")
    arguments.check_writable("--out", destination)
    image_format = formats.image_format_of(destination)
    with connection.connect(given) as kiln, drawing.progress() as show:
        result = kiln.upscale(
            given.image,
            given.upscaler or _the_only_one(kiln, given.timeout),
            scale=given.scale,
            miss_policy=given.miss_policy,
            image_format=image_format,
            on_event=show,
            timeout=given.timeout,
        )
    destination.write_bytes(result.files[0])
    width, height = result.images[0].size
    print(f"{destination} ({width}x{height}, {result.timings.total_seconds:.2f} s)")
    drawing.print_what_ran(result)


def _the_only_one(kiln: Client, timeout: float | None) -> str:
    names = kiln.catalogue(timeout).upscalers
    if not names:
        raise InvalidArgumentError("the server has no upscaler: start it with --upscaler NAME=FILE")
    if names[1:]:
        listed = ", ".join(map(output.printable, names[:_MOST_NAMED]))
        raise InvalidArgumentError(
            f"choose one of the server's upscalers with --upscaler: {listed}"
        )
    return names[0]


def _parser() -> arguments.Parser:
    parser = arguments.Parser("warmkiln upscale", "Enlarge a picture with an upscaler.")
    add = parser.add_argument
    add("image", type=Path, metavar="FILE")
    add("--upscaler", metavar="NAME", help="default: the server's only one")
    add("--scale", type=float, metavar="X", help="from 1 to 8 (default: the upscaler's own)")
    add(
        "--out",
        type=Path,
        metavar="FILE",
        help="a .png, .jpg or .webp (default: NAME-upscaled.png)",
    )
    add("--miss-policy", choices=("eager", "wait", "fail"), help="when its engine must be built")
    add("--timeout", type=float, metavar="SECONDS", help="default: none")
    connection.add_flags(parser)
    return parser
