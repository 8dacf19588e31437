"""What a build needs of its machine, and what it takes from other libraries."""

import json

import pytest

from tests.cuda.counting import one_step
from tests.cuda.null_gpu import ENVIRONMENT
from tests.support.transformer_zoo import request_for

pytestmark = pytest.mark.timeout(1800)
MODEL = "krea2-turbo"
# With the signatures of the real ones, whose kernels this driver cannot launch.
FLASH_ATTENTION_3 = """
def flash_attn_func(q, k, v, softmax_scale=None, causal=False):
    assert q.is_cuda and q.shape[1] == k.shape[1] > q.shape[2], "tokens come before heads"
    assert softmax_scale == q.shape[3] ** -0.5
    with open(__file__ + ".calls", "a") as file:
        print(q.shape[1], file=file)
    return q + v
"""
FLASH_ATTENTION_4 = """
def flash_attn_func(q, k, v, qv=None, gather_kv_indices=None, softmax_scale=None):
    raise AssertionError("Only SM 10.x is supported")
"""


def install(folder, package, version, files):
    metadata = f"Metadata-Version: 2.1\nName: {package}\nVersion: {version}\n"
    files |= {f"{package.replace('-', '_')}-{version}.dist-info/METADATA": metadata}
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def inductor_by_doctor(gpu, **variables):
    backends = json.loads(gpu.run("-m", "warmkiln", "doctor", "--json", **variables))["backends"]
    return next(each for each in backends if each["name"] == "inductor")


def test_doctor_builds_and_loads_a_plan(gpu):
    found = inductor_by_doctor(gpu)
    assert (found["can_build"], found["reason"]) == (True, "")


@pytest.mark.parametrize("lacking", ["nv", pytest.param("cuda_fp16.h", marks=pytest.mark.slow)])
def test_doctor_names_the_extra_that_brings_a_missing_header(gpu, tmp_path, lacking):
    """The first is known to come in a wheel of its own. Only a build shows the second."""
    (headers,) = ENVIRONMENT.glob("lib/python*/site-packages/nvidia/cu13/include")
    install(tmp_path, "nvidia-cuda-runtime", "13.0.0", {"nvidia/cu13/include/empty": ""})
    for each in (each for each in headers.iterdir() if each.name != lacking):
        (tmp_path / "nvidia/cu13/include" / each.name).symlink_to(each)
    found = inductor_by_doctor(gpu, PYTHONPATH=str(tmp_path))
    assert not found["can_build"]
    assert "pip install 'warmkiln[inductor-cuda]'" in found["reason"]


def test_a_plan_calls_the_flash_attention_that_works(gpu, transformer_zoo, tmp_path):
    install(tmp_path, "flash-attn-3", "3.0.0", {"flash_attn_interface.py": FLASH_ATTENTION_3})
    install(tmp_path, "flash-attn-4", "4.0.0", {"flash_attn/cute/__init__.py": FLASH_ATTENTION_4})
    settings = transformer_zoo.settings(MODEL) | {"components": ["denoiser"]}
    calls, request = tmp_path / "flash_attn_interface.py.calls", request_for(MODEL)
    with gpu.serve(variables={"PYTHONPATH": str(tmp_path)}, **settings) as kiln:
        (built,) = kiln.compile(requests=[request])
        versions = [built.key_fields[f"flash_attention_{each}_version"] for each in (3, 4)]
        assert versions == ["3.0.0", "4.0.0"]
        assert one_step(kiln, request, miss_policy="fail").waits == 0
        calls.unlink()
        kiln.generate(**request, miss_policy="fail")
        blocks = transformer_zoo.pipeline(MODEL).transformer.transformer_blocks
        assert len(calls.read_text().split()) == request["steps"] * len(blocks)
        held = kiln.counts.device_bytes
        kiln.generate(**request | {"steps": 150}, miss_policy="fail")
        assert kiln.counts.device_bytes == held  # no handle of a tensor is left behind
