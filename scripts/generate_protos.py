"""Generate all that comes from protos/, or with --check, fail if what is committed is stale."""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from reference import reference

ROOT = Path(__file__).resolve().parent.parent
PROGRAMS = os.pathsep.join(
    [str(Path(sys.executable).parent), f"{ROOT}/clients/node/node_modules/.bin", os.environ["PATH"]]
)
FOR_CALLERS = "warmkiln/v1/engine.proto", "warmkiln/v1/inference.proto"
ALL = "warmkiln/v1/cache.proto", *FOR_CALLERS
IMAGE, REFERENCE = "protos/api.binpb", "docs/reference.md"


def run(*command: object) -> None:
    environment = os.environ | {"PATH": PROGRAMS}
    if subprocess.run(list(map(str, command)), cwd=ROOT, env=environment).returncode:
        sys.exit(f"`{command[0]} {command[1]}` failed")


def protoc(*arguments: str) -> None:
    run(sys.executable, "-m", "grpc_tools.protoc", "-Iprotos", *arguments)


def generate(into: Path) -> list[str]:
    """Gives patterns for the files that it is in charge of."""
    python, node, go = (into / "clients" / name for name in ("python", "node/src/generated", "go"))
    for folder in (python, node, go, into / "docs", into / "protos"):
        folder.mkdir(parents=True)
    run("buf", "breaking", "--against", IMAGE)  # so that no new image can hide a break
    run("buf", "build", "--exclude-source-info", "--output", into / IMAGE)
    outputs = [f"--{kind}_out={python}" for kind in ("python", "grpc_python", "mypy", "mypy_grpc")]
    protoc(*outputs, "--include_source_info", f"--descriptor_set_out={into / 'set'}", *ALL)
    (into / REFERENCE).write_text(reference((into / "set").read_bytes()))
    patterns = [IMAGE, REFERENCE, "clients/python/warmkiln/v1/*_pb2*"]
    if is_installed("protoc-gen-es"):
        options = f"--es_out={node}", "--es_opt=target=ts,import_extension=js"
        protoc("-Iclients/node/proto", *options, "details.proto", *FOR_CALLERS)
        patterns.append("clients/node/src/generated/**/*.ts")
    if is_installed("protoc-gen-go") and is_installed("protoc-gen-go-grpc"):
        outputs = [f"--{kind}_out=module=warmkiln/clients/go:{go}" for kind in ("go", "go-grpc")]
        protoc(*outputs, *FOR_CALLERS)
        patterns.append("clients/go/warmkilnv1/*.go")
    return patterns


def is_installed(plugin: str) -> bool:
    if shutil.which(plugin, path=PROGRAMS):
        return True
    if os.environ.get("CI"):
        sys.exit(f"{plugin} is not installed")
    print(f"{plugin} is not installed, so its code is left as it is", file=sys.stderr)
    return False


def contents(root: Path, patterns: list[str]) -> set[tuple[Path, bytes]]:
    return {(p.relative_to(root), p.read_bytes()) for each in patterns for p in root.glob(each)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true")
    check = parser.parse_args().check
    with tempfile.TemporaryDirectory() as scratch:
        patterns = generate(fresh := Path(scratch))
        stale = sorted({name for name, _ in contents(fresh, patterns) ^ contents(ROOT, patterns)})
        if check and stale:
            sys.exit(f"generated files are stale ({', '.join(map(str, stale))}): run `make protos`")
        for name in stale:
            (ROOT / name).unlink(missing_ok=True)
            if (fresh / name).exists():
                (ROOT / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(fresh / name, ROOT / name)


if __name__ == "__main__":
    main()
