"""How long a server takes to start with one checkpoint in `--model-dir`, and with 500."""

import json
import statistics
import tempfile
import time
from pathlib import Path

from warmkiln import Client
from warmkiln_service.system.processes import ServerProcess

COUNTS, ROUNDS, FILE_BYTES = (1, 500), 3, 2 << 30


def seconds_to_start(home: Path, count: int) -> float:
    """The files are sparse. To read even one would show in the time."""
    for number in range(count):
        file = home / f"models-{count}" / f"style {number % 10}" / f"mix {number}.safetensors"
        file.parent.mkdir(parents=True, exist_ok=True)
        with file.open("wb") as opened:
            opened.truncate(FILE_BYTES)
    started, command = time.perf_counter(), ["serve", f"--model-dir={home}/models-{count}"]
    with ServerProcess(command, home, home / "log") as server, Client(server.address) as kiln:
        assert len(kiln.catalogue().checkpoints) == count
        return time.perf_counter() - started


def main() -> None:
    with tempfile.TemporaryDirectory() as home:
        seconds_to_start(Path(home), 1)  # so that the libraries' files are cached
        rounds = [[seconds_to_start(Path(home), each) for each in COUNTS] for _ in range(ROUNDS)]
    medians = map(statistics.median, zip(*rounds, strict=True))
    print(json.dumps(dict(zip(COUNTS, medians, strict=True))))


if __name__ == "__main__":
    main()
