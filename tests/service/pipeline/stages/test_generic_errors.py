"""Whose fault a ValueError in a generic pipeline is."""

import grpc
import numpy as np
import pytest
from diffusers import ChromaPipeline

from tests.support.servers import inference_server
from tests.support.transformer_zoo import request_for
from warmkiln import Client, InvalidArgumentError, WarmkilnError
from warmkiln_service.memory.request_memory import RequestMemory
from warmkiln_service.pipeline.schedulers import paired
from warmkiln_service.scheduling.run_ahead import FiniteChecks


@pytest.fixture(scope="module")
def kiln(transformer_zoo, tmp_path_factory):
    settings = transformer_zoo.settings("chroma") | {"backend": "eager"}
    with (
        inference_server(tmp_path_factory.mktemp("chroma"), **settings) as address,
        Client(address) as kiln,
    ):
        yield kiln


@pytest.mark.parametrize(
    ("owner", "name", "fault"),
    [
        (FiniteChecks, "add", lambda *_: int("/a/secret")),  # on the request's thread
        (RequestMemory, "with_modules", lambda *_: np.stack([])),  # in a library, on the device's
    ],
)
def test_one_from_our_code_is_internal(kiln, monkeypatch, caplog, owner, name, fault):
    monkeypatch.setattr(owner, name, fault)
    with pytest.raises(WarmkilnError, match=r"^internal error") as caught:
        kiln.generate(**request_for("chroma"))
    assert (caught.value.code, "ValueError" in caplog.text) == (grpc.StatusCode.INTERNAL, True)


def test_the_pipelines_own_is_a_refusal(kiln, monkeypatch):
    check = ChromaPipeline.check_inputs

    def of_a_long_prompt(*arguments, **keywords):
        return check(*arguments, **keywords | {"max_sequence_length": 513})

    monkeypatch.setattr(ChromaPipeline, "check_inputs", of_a_long_prompt)
    with pytest.raises(InvalidArgumentError, match=r"chroma refused the request: .*513"):
        kiln.generate(**request_for("chroma"))


def test_so_is_a_schedule_that_it_cannot_take(kiln, monkeypatch):
    monkeypatch.setattr(paired, "_is_even", lambda sigmas: sigmas is None)
    with pytest.raises(InvalidArgumentError, match="refused the request: it spaces its steps"):
        kiln.generate(**request_for("chroma"), scheduler="euler_beta")
