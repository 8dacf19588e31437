"""A replica's anonymous memory with one shape of `random:sd15`, and with three more."""

import argparse
import tempfile
from pathlib import Path

from warmkiln import Client
from warmkiln_service.bench import memory
from warmkiln_service.config.settings import Settings
from warmkiln_service.system.processes import ServerProcess

SIZES = (512, 512), (256, 256), (768, 512), (384, 384)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data-dir", type=Path, default=Settings().data_dir)
    parser.add_argument("--cache", help="a cache service that may already have the engines")
    given = parser.parse_args()
    command = ["serve", "--model=sd15=random:sd15", "--device=cpu", "--precision=fp32"]
    command.append("--warm-from-traffic=0")
    command += [f"--cache={given.cache}"] if given.cache else []
    with (
        tempfile.NamedTemporaryFile() as log,
        ServerProcess(command, given.data_dir, Path(log.name)) as server,
        Client(server.address) as kiln,
    ):

        def anonymous() -> int:
            return memory.counter(server.process.pid, "RssAnon")

        for width, height in (*SIZES, SIZES[0]):
            with memory.watch(anonymous) as samples:
                kiln.generate("a circle", width=width, height=height, steps=2, miss_policy="wait")
            peak, after = max(samples) / 1e9, anonymous() / 1e9
            print(f"{width}x{height}: {peak:.2f} GB at the peak, {after:.2f} GB after", flush=True)


if __name__ == "__main__":
    main()
