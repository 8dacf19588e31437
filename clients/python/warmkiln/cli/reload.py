"""`warmkiln reload`"""

import sys
from collections.abc import Sequence

from warmkiln.cli import arguments, connection, output
from warmkiln.v1.inference_pb2 import Change, ChangeOutcome, ReloadResponse


def main(argv: Sequence[str]) -> None:
    parser = arguments.Parser(
        "warmkiln reload", "Have a running server pick up new and changed models and LoRAs."
    )
    parser.add_json()
    connection.add_flags(parser)
    given = parser.parse_args(argv)
    changes = list[Change]()
    try:
        with connection.connect(given) as kiln, output.engine_states(sys.stderr) as states:

            def show(event: ReloadResponse) -> None:
                if event.HasField("progress"):
                    states(event.progress.key, output.status_text(event.progress))
                elif event.HasField("warning"):
                    output.warn(event.warning)
                elif event.HasField("change"):
                    changes.append(event.change)

            kiln.reload(on_event=show)
    finally:  # one failure does not undo the other changes
        if changes and given.json:
            output.print_json(changes)
        elif changes:
            output.print_table(("kind", "name", "outcome", "hash"), map(_row, changes))


def _row(change: Change) -> tuple[str, ...]:
    outcome = ChangeOutcome.Name(change.outcome).removeprefix("CHANGE_OUTCOME_").lower()
    return change.kind, output.printable(change.name), outcome, change.hash[:12]
