import pytest

from tests.support.named_files import Stock


@pytest.fixture(scope="session")
def stock(tmp_path_factory):
    return Stock(tmp_path_factory.mktemp("stock"))
