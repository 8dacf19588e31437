"""`accelerate` in a script whose model is on a GPU."""

import ctypes
import json

import pytest

from tests.cuda.null_driver import Counts


@pytest.mark.slow
def test_a_transformer_builds_never_waits_and_keeps_its_engine_when_offloaded(gpu, tmp_path):
    (counts := tmp_path / "counts").write_bytes(bytes(ctypes.sizeof(Counts)))
    calls = json.loads(gpu.run("-m", "tests.cuda.script", tmp_path, NULL_CUDA_COUNTS=str(counts)))
    assert [each["outcome"] for each in calls.values()] == ["BUILT", "LOADED", "LOADED"]
    assert all(each["hardware"].startswith("sm_90") for each in calls.values())
    assert calls["first"]["stalls"] > 0 == calls["another size"]["stalls"]
