"""What `deploy/` holds, as its own tools read it."""

import functools
import os
import subprocess
import tempfile
from pathlib import Path

import yaml

from tests.support.programs import ROOT, find_program

DEPLOY = ROOT / "deploy"


def output_of(tool, *arguments):
    done = subprocess.run(
        [find_program(tool, "deploy"), *arguments], capture_output=True, text=True
    )
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


def render(folder):
    return list(yaml.safe_load_all(output_of("kustomize", "build", folder)))


@functools.cache
def base_with(*components):
    with tempfile.TemporaryDirectory() as folder:
        base, *added = (
            os.path.relpath(DEPLOY / n, folder) for n in ("kubernetes/base", *components)
        )
        overlay = {"namespace": "warmkiln", "resources": [base], "components": added}
        Path(folder, "kustomization.yaml").write_text(yaml.safe_dump(overlay))
        return render(folder)


def pods(objects):
    """Each workload's Pod template, by its component."""
    templates = filter(None, (each.get("spec", {}).get("template") for each in objects))
    return {each["metadata"]["labels"]["app.kubernetes.io/component"]: each for each in templates}


def container(pod):
    (only,) = pod["spec"]["containers"]
    return only
