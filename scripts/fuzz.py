"""Fuzzes one of our parsers with atheris: `python -m scripts.fuzz prompt_tags`."""

import argparse
import sys
import tempfile
from pathlib import Path

import atheris

from warmkiln_service.system.quiet import quiet_libraries


def main() -> None:
    quiet_libraries()
    packages = ["warmkiln", "warmkiln_hosting", "warmkiln_cache", "warmkiln_service"]
    with atheris.instrument_imports(include=packages):
        from tests.support.parsers import EXAMPLES

    targets = {each.__name__: each for each in EXAMPLES}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target", choices=targets)
    parser.add_argument("--seconds", type=int, default=600)
    given = parser.parse_args()
    corpus = Path(tempfile.mkdtemp(prefix="fuzz-"))  # what it finds is written here too
    for at, example in enumerate(EXAMPLES[targets[given.target]]):
        (corpus / str(at)).write_bytes(example)
    flags = f"-max_total_time={given.seconds}", "-max_len=33000", "-timeout=2"
    atheris.Setup(
        [sys.argv[0], *flags, f"-artifact_prefix={corpus}/", str(corpus)], targets[given.target]
    )
    atheris.Fuzz()


if __name__ == "__main__":
    main()
