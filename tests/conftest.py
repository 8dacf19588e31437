import os
import shutil

import pytest
from hypothesis import settings

from warmkiln import Client
from warmkiln_service.quiet import quiet_libraries

quiet_libraries()
for variable in [name for name in os.environ if name.startswith("WARMKILN_")]:
    del os.environ[variable]

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture
def demo_copy(tmp_path):
    """A checkpoint folder that a test may change."""
    from warmkiln_service.models.sources import DEMO_FOLDER

    return shutil.copytree(DEMO_FOLDER, tmp_path / "checkpoint")


@pytest.fixture(scope="session")
def eager(tmp_path_factory):
    """A client of a real server with no engines, which has the demo, a tiny SD 2 and SDXL."""
    from tests.support.checkpoints import write_tiny_sd2, write_tiny_sdxl
    from tests.support.servers import inference_server
    from warmkiln_service.models.sources import DEMO_FOLDER

    home = tmp_path_factory.mktemp("eager")
    sd2, sdxl = write_tiny_sd2(home / "sd2"), write_tiny_sdxl(home / "sdxl")
    models = {"demo": "demo", "sd2": str(sd2), "sdxl": str(sdxl)}
    with inference_server(home, backend="eager", models=models) as address, Client(address) as kiln:
        kiln.sources = models | {"demo": DEMO_FOLDER}
        yield kiln
