import gc
import logging
import os
import shutil
import sys
from contextlib import closing, contextmanager

import pytest
from hypothesis import settings

from warmkiln import Client
from warmkiln_service.system.quiet import quiet_libraries

quiet_libraries()
gc.set_threshold(20_000)  # models are made of many objects, and few are garbage
pytest.register_assert_rewrite("tests.support.cases")
for variable in [name for name in os.environ if name.startswith(("WARMKILN_", "AWS_"))]:
    del os.environ[variable]

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_collection_finish():
    """Each of these would slow every export."""
    if torch := sys.modules.get("torch"):
        torch.fx.config.do_not_emit_stack_traces = True
        # pytest gives a handler to a logger that does not propagate, and torch then writes to it.
        logging.getLogger("torch.__trace").propagate = True


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not pytest.importorskip("torch").cuda.is_available():
        pytest.skip("needs a CUDA GPU")


@pytest.fixture(scope="module", autouse=True)
def _quick_collections():
    """As `warmkiln serve` does. Each full collection would walk all that has been imported."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="module")
def forked_builds(tmp_path_factory):
    from tests.support import forked_builds

    home = tmp_path_factory.getbasetemp() / "builds"
    home.mkdir(exist_ok=True)
    with pytest.MonkeyPatch.context() as patch:
        forked_builds.install(patch, home)
        yield


@pytest.fixture
def without_tf32():
    """For a comparison with diffusers on a GPU.

    TF32 turns a difference in a last bit into one in the third digit, which leaves about 60 dB. A
    second pass over a picture, with the test models' amplified encoders, takes that below 50.
    """
    import torch

    from warmkiln_service.engines.loading.verification import true_fp32

    with true_fp32(torch.device("cuda" if torch.cuda.is_available() else "cpu")):
        yield


@pytest.fixture(scope="session")
def s3(tmp_path_factory):
    """A real S3 server, and the variables that point to it."""
    from tests.support.s3 import seaweedfs

    with (
        seaweedfs(tmp_path_factory.mktemp("s3")) as variables,
        pytest.MonkeyPatch.context() as patch,
    ):
        for name, value in variables.items():
            patch.setenv(name, value)
        yield


@pytest.fixture(scope="session")
def postgresql():
    from tests.support.postgresql import postgresql

    with postgresql() as server:
        yield server


@pytest.fixture(params=["disk", "s3"])
def site(request, tmp_path):
    """An empty place for a cache."""
    from tests.support.sites import Site

    if request.param == "s3":
        request.getfixturevalue("s3")
    return Site(tmp_path, on_s3=request.param == "s3")


@pytest.fixture
def fleet(site):
    from tests.support.forks import Fleet

    with closing(Fleet(site)) as processes:
        yield processes


@pytest.fixture
def compiler(monkeypatch):
    """Replicas in this process get one that takes no time."""
    from tests.support.fakes import FakeCompiler

    fake = FakeCompiler()
    fake.may_finish.set()
    fake.install(monkeypatch)
    return fake


@pytest.fixture
def graph_compiler(monkeypatch):
    """The same, with block plans."""
    from tests.support.fakes import GraphCompiler

    fake = GraphCompiler()
    fake.may_finish.set()
    fake.install(monkeypatch)
    return fake


@pytest.fixture
def block_replica(graph_compiler, transformer_zoo, tmp_path):
    """Starts replicas with block plans on one data directory, so they share its cache."""
    from tests.support.servers import inference_server

    @contextmanager
    def start(*models, **changes):
        settings = transformer_zoo.settings(*models) | {"components": ["denoiser"]} | changes
        with inference_server(tmp_path, **settings) as address, Client(address) as kiln:
            yield kiln

    return start


@pytest.fixture
def demo_copy(tmp_path):
    """A checkpoint folder that a test may change."""
    from warmkiln_service.models.sources.source import DEMO_FOLDER

    return shutil.copytree(DEMO_FOLDER, tmp_path / "checkpoint")


@pytest.fixture(scope="session")
def eager(tmp_path_factory):
    """A client of a real server with no engines, which has the demo, a tiny SD 2 and SDXL."""
    from tests.support.checkpoints import write_tiny_sd2, write_tiny_sdxl
    from tests.support.servers import inference_server
    from warmkiln_service.models.sources.source import DEMO_FOLDER

    home = tmp_path_factory.mktemp("eager")
    sd2, sdxl = write_tiny_sd2(home / "sd2"), write_tiny_sdxl(home / "sdxl")
    models = {"demo": "demo", "sd2": str(sd2), "sdxl": str(sdxl)}
    with inference_server(home, backend="eager", models=models) as address, Client(address) as kiln:
        kiln.sources = models | {"demo": DEMO_FOLDER}
        yield kiln


@pytest.fixture(scope="session")
def zoo(tmp_path_factory):
    from tests.support.zoo import Zoo

    return Zoo(tmp_path_factory.mktemp("zoo")).write()


@pytest.fixture(scope="session")
def transformer_zoo(tmp_path_factory):
    """It writes each model when that is first asked for."""
    from tests.support.transformer_zoo import TransformerZoo

    return TransformerZoo(tmp_path_factory.mktemp("transformers"))


@pytest.fixture(scope="session")
def video_zoo(tmp_path_factory):
    from tests.support.video_zoo import VideoZoo

    return VideoZoo(tmp_path_factory.mktemp("videos"))


@pytest.fixture(scope="session")
def keeper(zoo, tmp_path_factory):
    """A client of a real server with no engines, which has the whole zoo."""
    from tests.support.servers import inference_server

    server = inference_server(tmp_path_factory.mktemp("keeper"), backend="eager", **zoo.settings())
    with server as address, Client(address) as kiln:
        assert not kiln.catalogue().failures
        yield kiln


@pytest.fixture
def offer(zoo, tmp_path):
    """Puts a LoRA into the zoo's folder, and gives its name."""
    from tests.support import loras

    folder = zoo.home / "loras" / tmp_path.name

    def put(tensors, file="new.safetensors", **metadata):
        loras.save(tensors, folder / file, **metadata)
        return f"{folder.name}/new"

    put.folder = folder
    folder.mkdir()
    yield put
    shutil.rmtree(folder)
