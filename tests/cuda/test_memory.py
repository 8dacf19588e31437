"""What the budget counts, against what the driver is asked for."""

import pytest

pytestmark = pytest.mark.timeout(1800)


def test_a_lack_of_memory_inside_a_plans_convolution_is_known_for_one(gpu, tmp_path):
    said = gpu.run("-m", "tests.cuda.probes", "out_of_memory_in_a_convolution", tmp_path)
    assert "aoti_torch_cuda_convolution" in said
    assert said.split()[-1] == "True"


def test_pinned_weights_take_what_is_counted(gpu):
    settings = {"backend": "eager", "offload": "model", "non_blocking": True, "precision": "fp32"}
    with gpu.serve(**settings) as kiln:
        kiln.generate("a", width=32, height=32, steps=1)
        counted = kiln.metric("warmkiln_memory_used_bytes", device="cpu")
        assert 0 < counted <= kiln.counts.pinned_bytes < 1.05 * counted


def test_and_are_given_back(gpu, tmp_path):
    assert gpu.run("-m", "tests.cuda.probes", "pinned", tmp_path).split() == ["True", "False"]
