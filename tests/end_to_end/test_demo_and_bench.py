import json
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from PIL import Image

from tests.support.checkpoints import write_tiny_sd2
from tests.support.pictures import EQUAL_DB, describe
from tests.support.servers import eventually

pytestmark = pytest.mark.slow
COMMAND = sys.executable, "-m", "warmkiln"


def warmkiln(*words):
    done = subprocess.run([*COMMAND, *words], capture_output=True, text=True, timeout=580)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def out(tmp_path_factory):
    return tmp_path_factory.mktemp("out")


@pytest.fixture(scope="module")
def printed(out):
    """Both spend their time in builds, which use one core, so they run side by side."""
    model = f"--model={write_tiny_sd2(out / 'sd2')}"
    flags = model, "--steps=2", "--rounds=1", f"--data-dir={out}", f"--json={out}/results.json"
    flags += "--device=cpu", "--skip", "torch-compile", "bf16", "deep-cache"
    with ThreadPoolExecutor(2) as threads:
        yield {
            "demo": threads.submit(warmkiln, "demo", f"--out={out}"),
            "bench": threads.submit(warmkiln, "bench", *flags),
        }


def test_the_demo_tells_the_story(printed, out):
    told = printed["demo"].result()
    assert re.findall(r"denoiser \(.*\): (\w+)", told) == ["EAGER", "LOADED", "FETCHED"]
    pictures = [Image.open(path) for path in out.glob("[123]-*.png")]
    assert [describe(picture) for picture in pictures] == [("red", "circle")] * 3


def test_the_benchmark_compares_engines_for_an_sd2_model_with_diffusers(printed, out):
    assert "default settings are" in printed["bench"].result()
    results = json.loads((out / "results.json").read_text())
    assert results["hardware"]["threads"] >= 1
    rows = {row["name"]: row for row in results["rows"]}
    if rows["warmkiln by default"]["precision"] == "auto":  # a row of its own, on a CPU with bf16
        rows["warmkiln by default"] = rows.pop("warmkiln inductor")
    exact = ["diffusers eager", "OpenVINO", "ONNX Runtime", "warmkiln by default"]
    exact.append("warmkiln on a miss")
    lossy = "warmkiln inductor + DeepCache 3 + int8_dynamic"
    assert (list(rows), results["absent"]) == ([*exact, lossy], [])
    for name, row in rows.items():
        assert (row["precision"], row["lossy"]) == ("fp32", name not in exact)
        assert min(row["seconds_per_image"], row["ready_seconds"], row["peak_rss_bytes"]) > 0
        assert 0 < row["unencoded_seconds"] < row["seconds_per_image"]
        assert row["psnr"] >= EQUAL_DB if name in exact else row["psnr"] < rows[exact[-1]]["psnr"]
    assert rows["warmkiln by default"]["build_peak_rss_bytes"] > 0
    assert Image.open(out / "results.png").width > 0


def test_a_demo_that_is_told_to_stop_ends_its_servers(tmp_path):
    with psutil.Popen([*COMMAND, "demo", f"--out={tmp_path}"]) as demo:
        eventually(lambda: len(demo.children()) == 2)
        servers = demo.children()
        eventually(lambda: any(server.net_connections() for server in servers[1:]))
        demo.terminate()
    assert [server for server in servers if server.is_running()] == []
