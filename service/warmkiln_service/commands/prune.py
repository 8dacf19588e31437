"""`warmkiln prune`"""

import os
from collections.abc import Sequence
from contextlib import closing

from warmkiln.cli.arguments import Parser
from warmkiln.errors import InvalidArgumentError
from warmkiln.sizes import size_text
from warmkiln_hosting import settings
from warmkiln_hosting.files import FORMAT_FILE
from warmkiln_service.config.settings import Settings
from warmkiln_service.models.sources.weight_store import WEIGHTS_FOLDER, unused_weights
from warmkiln_service.system.scratch import Scratch


def main(argv: Sequence[str]) -> None:
    parser = Parser(
        "warmkiln prune",
        "Remove the copies and conversions of weights that no running server has open. They are\n"
        "made again from their originals if they are needed. Originals, engines and jobs stay.",
    )
    parser.add_argument("--data-dir", metavar="DIR", help="the server's (default: the usual one)")
    parser.add_argument("--dry-run", action="store_true", help="list them, and remove nothing")
    given = parser.parse_args(argv)
    variables = settings.from_environment(Settings, "WARMKILN_", os.environ)
    layer = {name: each for name, each in variables.items() if name == "data_dir"}
    layer |= {"data_dir": (given.data_dir, "--data-dir")} if given.data_dir else {}
    data_dir = settings.resolve(Settings, layer).data_dir
    if not (data_dir / WEIGHTS_FOLDER / FORMAT_FILE).exists():
        raise InvalidArgumentError(f"{data_dir} holds no weights: give the server's --data-dir")
    with unused_weights(data_dir) as unused:
        for each in unused:
            if not given.dry_run:
                each.remove()
            print(f"{each.path.relative_to(data_dir)}: {size_text(each.size)}")
    if not given.dry_run:
        with closing(Scratch(data_dir)):  # it clears up after killed servers
            pass
    total = size_text(sum(each.size for each in unused))
    print(f"{total} {'would be' if given.dry_run else 'was'} freed")
