import json
import re
import subprocess
import sys

from PIL import Image

from tests.support.checkpoints import write_tiny_sd2
from tests.support.pictures import EQUAL_DB, describe


def warmkiln(*words):
    done = subprocess.run(
        [sys.executable, "-m", "warmkiln", *words], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_the_demo_tells_the_story(tmp_path):
    told = warmkiln("demo", f"--out={tmp_path}")
    assert re.findall(r"denoiser \(.*\): (\w+)", told) == ["EAGER", "LOADED", "FETCHED"]
    pictures = [Image.open(path) for path in tmp_path.glob("[123]-*.png")]
    assert [describe(picture) for picture in pictures] == [("red", "circle")] * 3


def test_the_benchmark_compares_engines_for_an_sd2_model_with_diffusers(tmp_path):
    model, file = write_tiny_sd2(tmp_path / "sd2"), tmp_path / "results.json"
    flags = f"--model={model}", "--steps=2", "--rounds=1", f"--data-dir={tmp_path}"
    assert "warmkiln inductor" in warmkiln("bench", *flags, f"--json={file}")
    results = json.loads(file.read_text())
    assert results["hardware"]["threads"] >= 1
    for row in results["rows"]:
        assert (row["precision"], row["lossy"]) == ("fp32", False)
        assert min(row["seconds_per_image"], row["ready_seconds"], row["peak_rss_bytes"]) > 0
        assert row["psnr"] >= EQUAL_DB
    assert [row["name"].startswith("warmkiln") for row in results["rows"]] == [False, True]
    assert results["rows"][1]["build_peak_rss_bytes"] > 0
