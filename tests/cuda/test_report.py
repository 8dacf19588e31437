"""`make gpu-report`, rehearsed. This driver draws nothing, so its tests of pictures fail."""

import json
import os
import subprocess
import sysconfig

import psutil
import pytest

from tests.cuda.null_gpu import ROOT

pytestmark = [pytest.mark.slow, pytest.mark.timeout(2400)]


@pytest.fixture
def report(gpu, tmp_path):
    """It needs pytest, which comes from this environment, after all that is in the server's."""
    packages = sysconfig.get_path("purelib")
    start = f"import sys; sys.path.append({packages!r}); sys.modules['pynvml'] = None"
    (tmp_path / "sitecustomize.py").write_text(start)  # this driver has no meters
    variables = (
        os.environ | gpu.variables() | {"PYTHONPATH": str(tmp_path), "REHEARSAL": str(tmp_path)}
    )

    def run(*flags):
        command = gpu.python, "-m", "benchmarks.gpu_report", f"--out={tmp_path}/out.json", *flags
        done = subprocess.run(command, env=variables, cwd=ROOT, capture_output=True, text=True)
        print(done.stdout, done.stderr)
        others = (each.info["environ"] or {} for each in psutil.process_iter(["environ"]))
        assert not [each for each in others if each.get("REHEARSAL") == str(tmp_path)]
        return done, json.loads((tmp_path / "out.json").read_text())

    return run


def test_it_has_every_job_and_a_failure_does_not_stop_the_rest(report):
    tests = "tests/end_to_end/test_gpu.py -k 'auto_takes or half_precision and auto'"
    done, found = report("--models=demo", f"--tests={tests}", "--seconds=2000")
    states = {name: each["state"] for name, each in found["jobs"].items()}
    assert states.pop("tests") == "failed"
    assert set(states.values()) == {"passed"}
    assert (found["jobs"]["tests"]["passed"], found["jobs"]["tests"]["failed"]) == (1, 1)
    assert (done.returncode, found["passed"], found["speeds"]["demo"]["speed"] > 0) == (
        1,
        False,
        True,
    )
    assert done.stdout.index("what_was_asked[auto-fp16] failed") < done.stdout.index(
        "tests: failed"
    )


def test_a_run_that_is_cut_short_has_a_report(report):
    done, found = report("--models=demo", "--seconds=30")
    assert (done.returncode, found["jobs"]["machine"]["sm"]) == (1, "sm_90")
    assert found["jobs"]["tests"]["state"] == "cut short"
