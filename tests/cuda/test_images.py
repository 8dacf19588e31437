"""deploy/Dockerfile's images are built with buildah. The builder compiles, and the server serves.

It needs root, buildah and debootstrap. No registry of images is asked: the base image is made here
from Debian's packages, with this machine's settings for apt and pip.
"""

import os
import shutil
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.cuda.null_gpu import ROOT
from tests.support.pictures import EQUAL_DB, oracle, outcomes, psnr
from tests.support.programs import find_program
from tests.support.servers import cache_server, eventually, free_address
from warmkiln import Client, UnavailableError

pytestmark = [pytest.mark.slow, pytest.mark.timeout(3600)]
BASE = "docker.io/library/python:3.11-slim-bookworm"
# The official image has Python's headers too, which Triton needs.
PACKAGES = "python3,python3-venv,python-is-python3,libpython3-dev,ca-certificates"
REQUEST = {"width": 64, "height": 64, "seed": 1}


class Buildah:
    def __init__(self, home):
        self.command = [find_program("buildah"), f"--root={home}/root", f"--runroot={home}/run"]

    def __call__(self, *arguments):
        command = [*self.command, *map(str, arguments)]
        return subprocess.check_output(command, cwd=ROOT, text=True).strip()

    def build(self, target, *flags):
        flags += ("--isolation=chroot",)
        files = "--file=deploy/Dockerfile", "--ignorefile=deploy/Dockerfile.dockerignore"
        self(
            "build", "--layers", "--pull-never", *files, f"--target={target}", *flags, "-t", target
        )
        return self("from", "--pull-never", target)

    def in_container(self, container, *flags):
        return [*self.command, "run", "--isolation=chroot", *flags, container, "--"]


@pytest.fixture(scope="module")
def buildah(tmp_path_factory):
    home = tmp_path_factory.mktemp("images")
    made, system = Buildah(home), home / "system"
    strap = find_program("debootstrap"), "--variant=minbase", f"--include={PACKAGES}", "bookworm"
    subprocess.run([*strap, system], check=True)
    certificates = "etc/ssl/certs/ca-certificates.crt"
    shutil.copy(Path("/", certificates), system / certificates)
    base = made("from", "scratch")
    made("add", base, system, "/")
    pip = (f"--env={name}={value}" for name, value in os.environ.items() if name.startswith("PIP_"))
    made("config", "--env=PATH=/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin", *pip, base)
    made("commit", "--rm", base, BASE)
    yield made
    made("rm", "--all")
    made("rmi", "--all", "--force")
    if (home / "root/overlay").exists():  # buildah leaves it mounted on itself
        subprocess.run(["umount", home / "root/overlay"])


@contextmanager
def serving(command):
    address = free_address()
    with subprocess.Popen([*command, f"--listen={address}"], stdout=sys.stderr) as process:

        def is_ready():
            assert process.poll() is None
            try:
                return Client(address, retries=0).list_models()
            except UnavailableError:
                return False

        try:
            eventually(is_ready, 300)
            yield Client(address)
        finally:
            process.terminate()


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_the_server_runs_what_the_builder_has_compiled(buildah, gpu, tmp_path, device):
    flags = [f"--build-arg=DEVICE={device}", "--build-arg=CUDA_EXTRA=inductor-cuda"]
    if device == "cpu":  # a folder of wheels may have torch's much smaller build for it
        wheels = filter(os.path.isdir, os.environ.get("PIP_FIND_LINKS", "").split())
        flags, given = [*flags, *(f"--volume={each}:{each}:ro" for each in wheels)], []
    else:
        driver = shutil.copytree(gpu.driver, tmp_path / "driver")
        driver.chmod(0o755)
        given = [f"--volume={driver}:/usr/local/nvidia/lib64:ro"]
        given.append("--env=LD_PRELOAD=/usr/local/nvidia/lib64/libcuda.so.1")
    builder, server = (
        buildah.in_container(buildah.build(each, *flags), *given) for each in ("builder", "server")
    )
    assert (
        subprocess.run([*server, "sh", "-c", "! command -v g++ && [ $(id -u) != 0 ]"]).returncode
        == 0
    )
    with cache_server(tmp_path / "cache", insecure=True) as cache:
        usual = f"--cache={cache}", "--cache-account=root", f"--device={device}"
        usual += "--components=denoiser", f"--precision={'fp32' if device == 'cpu' else 'auto'}"
        subprocess.run([*builder, "warmkiln", "precompile", *usual, "--warmup=64x64"], check=True)
        with serving([*server, "warmkiln", "serve", *usual]) as kiln:
            result = kiln.generate("a red circle", **REQUEST, miss_policy="fail")
    assert (outcomes(result.engines), result.warnings) == (["FETCHED"], [])
    if device == "cpu":
        assert psnr(result.images[0], oracle("a red circle", **REQUEST)) >= EQUAL_DB
    else:
        assert result.engines[0].key_fields["hardware"].startswith("sm_90")
