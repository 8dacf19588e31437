"""Installs into clean environments, away from the checkout."""

import os
import re
import subprocess
import sys
import zipfile

import pytest
from PIL import Image

from tests.support.pictures import describe
from tests.support.programs import ROOT
from tests.support.servers import cache_server

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]


def run(*command, cwd, status=0):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    environment["WARMKILN_DATA_DIR"] = str(cwd / "data")
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout + done.stderr


def install(requirement, home):
    """Gives the environment's folder of programs."""
    run(sys.executable, "-m", "venv", "--without-pip", "environment", cwd=home)
    programs = home / "environment/bin"
    pip = sys.executable, "-m", "pip", "--python", programs / "python", "install", "--no-compile"
    run(*pip, "--constraint", ROOT / "constraints.txt", requirement, cwd=home)
    return programs


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", ROOT, cwd=folder)
    return next(folder.glob("*.whl"))


def test_a_plain_install_has_no_torch_calls_a_server_and_names_the_extra(wheel, eager, tmp_path):
    names = zipfile.ZipFile(wheel).namelist()
    assert {"warmkiln/v1/inference.proto", "warmkiln_service/gateway/page/index.html"} < set(names)
    programs = install(wheel, tmp_path)
    assert "No module" in run(programs / "python", "-c", "import torch", cwd=tmp_path, status=1)
    warmkiln = programs / "warmkiln"
    flags = f"--server={eager.address}", "--seed=1", "--out=circle.png"
    run(warmkiln, "generate", "a red circle", *flags, cwd=tmp_path)
    assert describe(Image.open(tmp_path / "circle.png").convert("RGB")) == ("red", "circle")
    assert "--max-size" in run(warmkiln, "cache", "serve", "--help", cwd=tmp_path)
    with cache_server(tmp_path / "cache") as cache:
        flags = {"precompile": [f"--cache={cache}"], "serve": ["--listen=127.0.0.1:0"]}
        for command in ("bench", "demo", "doctor", "fetch", "plan", "precompile", "serve"):
            said = run(warmkiln, command, *flags.get(command, []), cwd=tmp_path, status=1)
            assert said.endswith("pip install 'warmkiln[service]'\n"), said


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_demo_runs_from_an_install(source, wheel, tmp_path):
    clone = ROOT.as_uri().replace("file://", "git+file://localhost")  # older pips need a host
    place = wheel.as_uri() if source == "wheel" else clone
    programs = install(f"warmkiln[service] @ {place}", tmp_path)
    told = run(programs / "warmkiln", "demo", "--out=out", cwd=tmp_path)
    assert re.findall(r"denoiser \(.*\): (\w+)", told) == ["EAGER", "LOADED", "FETCHED"]
    pictures = [Image.open(path) for path in tmp_path.glob("out/[123]-*.png")]
    assert [describe(picture) for picture in pictures] == [("red", "circle")] * 3
