from contextlib import closing

import pytest

from tests.support.forks import Fleet


@pytest.fixture
def fleet(site):
    with closing(Fleet(site)) as processes:
        yield processes
