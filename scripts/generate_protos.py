"""Generate the Python code for protos/, or with --check, fail if the committed code is stale."""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
COMMITTED = ROOT / "clients/python/warmkiln/v1"


def generate(into: Path) -> None:
    outputs = [f"--{kind}_out={into}" for kind in ("python", "grpc_python", "mypy", "mypy_grpc")]
    protos = sorted(str(path.relative_to(ROOT)) for path in ROOT.glob("protos/**/*.proto"))
    plugins_first = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    subprocess.run(
        [sys.executable, "-m", "grpc_tools.protoc", "-Iprotos", *outputs, *protos],
        cwd=ROOT,
        env=os.environ | {"PATH": plugins_first},
        check=True,
    )


def contents(folder: Path) -> set[tuple[str, bytes]]:
    return {(path.name, path.read_bytes()) for path in folder.glob("*_pb2*")}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true")
    check = parser.parse_args().check
    with tempfile.TemporaryDirectory() as scratch:
        generate(Path(scratch))
        fresh = Path(scratch, "warmkiln/v1")
        stale = sorted({name for name, _ in contents(fresh) ^ contents(COMMITTED)})
        if check and stale:
            sys.exit(f"generated code is stale ({', '.join(stale)}): run `make protos`")
        for name in stale:
            (COMMITTED / name).unlink(missing_ok=True)
            if (fresh / name).exists():
                shutil.copy(fresh / name, COMMITTED / name)


if __name__ == "__main__":
    main()
