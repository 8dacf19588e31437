import pytest

import warmkiln
from tests.support.scripts import CallCompiler


@pytest.fixture
def call_compiler(monkeypatch):
    fake = CallCompiler()
    fake.may_finish.set()
    fake.install(monkeypatch)
    return fake


@pytest.fixture
def accelerate(call_compiler, tmp_path):
    """With the quick compiler. It waits, and leaves the VAE alone, unless told otherwise."""
    handles = []

    def start(pipeline, **settings):
        usual = {"wait": True, "data_dir": tmp_path, "components": ["denoiser"]}
        handles.append(warmkiln.accelerate(pipeline, **usual | settings))
        return handles[-1]

    yield start
    for each in handles:
        each.remove()
