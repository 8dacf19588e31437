import pytest

from tests.cuda import null_driver
from tests.cuda.null_gpu import ENVIRONMENT, NullGpu


@pytest.fixture(scope="session")
def gpu(tmp_path_factory):
    assert ENVIRONMENT.exists(), "run these tests with `make test-cuda`"
    null_driver.build(driver := tmp_path_factory.mktemp("driver"), ENVIRONMENT)
    return NullGpu(driver, tmp_path_factory.mktemp("gpu"))
