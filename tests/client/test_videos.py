"""Videos from the Python clients and the command, against a real server."""

import asyncio
import re
import shutil
from pathlib import Path

import pytest

from tests.support import loras
from tests.support.servers import cache_server, eventually, inference_server
from tests.support.video_zoo import frames_in, generate, picture
from tests.support.wan_files import with_makers_names
from tests.support.zoo import seeded
from warmkiln import AsyncClient, Client, InvalidArgumentError

SMALL = {"width": 128, "height": 32, "frames": 5, "steps": 1, "seed": 7}
FLAGS = "--size=128x32", "--frames=5", "--steps=1", "--seed=7"
EXPERTS = "wan-experts-first"


@pytest.fixture(scope="module")
def eager(video_zoo, tmp_path_factory):
    """In place of the usual one, so that `warmkiln` calls it."""
    home = tmp_path_factory.mktemp("videos")
    models = video_zoo.settings("wan", EXPERTS)["models"] | {"demo": "demo"}
    shutil.copytree(video_zoo.home / "wan", home / "models/closed")
    (home / "loras").mkdir()
    folders = {"model_dir": home / "models", "lora_dir": home / "loras"}
    server = inference_server(home / "data", backend="eager", models=models, **folders)
    with server as address, Client(address) as kiln:
        kiln.lora_dir = folders["lora_dir"]
        yield kiln


@pytest.fixture(scope="module")
def files(eager):
    return [each.data for each in generate(eager, prompt="a", **SMALL, batch_size=2).videos]


def test_both_clients_give_videos_that_can_be_saved(eager, files, tmp_path):
    async def by_a_job():
        async with AsyncClient(eager.address) as kiln:
            return await kiln.wait_for_job((await kiln.submit_job("a", **SMALL, batch_size=2)).id)

    result = eager.generate("a", **SMALL, batch_size=2)
    assert (result.images, result.files, result.seeds) == ([], files, [7, 8])
    assert result.videos == asyncio.run(by_a_job()).videos
    video = result.videos[1]
    assert (video.width, video.height, video.frames, video.fps, video.seed) == (128, 32, 5, 16, 8)
    video.save(tmp_path / "a.MP4")
    assert (tmp_path / "a.MP4").read_bytes() == files[1]
    with pytest.raises(InvalidArgumentError, match=r"in \.mp4"):
        video.save(tmp_path / "a.gif")


def test_the_command_saves_each_with_its_ending(warmkiln, files):
    status, out, error = warmkiln("generate", "a", *FLAGS)
    assert (status, error, out.startswith("warmkiln-7.mp4 (seed 7, 5 frames at 16 fps")) == (
        0,
        "",
        True,
    )
    job = warmkiln("jobs", "submit", "a", *FLAGS, "--batch=2")[1].strip()
    assert "makes videos" in warmkiln("jobs", "watch", job, "--out=b.png")[2]
    assert warmkiln("jobs", "watch", job, "--out=b.mp4")[0] == 0
    assert "end --out in .mp4" in warmkiln("jobs", "get", job, "--out=b.mkv")[2]
    saved = {each.name: each.read_bytes() for each in Path().iterdir()}
    assert saved == {"warmkiln-7.mp4": files[0], "b-0.mp4": files[0], "b-1.mp4": files[1]}


@pytest.mark.slow
@pytest.mark.parametrize("command", [["generate"], ["jobs", "submit"]])
def test_each_flag_reaches_its_field(warmkiln, eager, video_zoo, command):
    with seeded():
        module = video_zoo.pipeline(EXPERTS).transformer
        tensors = loras.trained(type(module).from_config(module.config), loras.ATTENTION)
    named = {f"diffusion_model.{key}": each for key, each in with_makers_names(tensors).items()}
    loras.save(named, eager.lora_dir / "ink.safetensors")
    for seed in (0, 1):
        picture(seed).save(f"{seed}.png")
    flags = [f"--model={EXPERTS}", "--init-image=0.png", "--last-image=1.png", "--fps=8"]
    flags += "--guidance-scale-2=9", "--lora=ink:0.5,expert=low_noise", "--steps=4", "--out=a.mkv"
    status, _, error = warmkiln(*command, "a", *FLAGS, *flags)
    assert status == 0, error
    fields = {"model": EXPERTS, "init_image": "0.png", "last_image": "1.png", "fps": 8}
    fields |= {"guidance_scale_2": 9, "steps": 4, "video_format": "lossless"}
    same, other = (
        eager.generate("a", **SMALL | fields, loras={"name": "ink", "scale": 0.5, "expert": each})
        for each in ("low_noise", "both")
    )
    assert Path("a.mkv").read_bytes() == same.files[0] != other.files[0]
    assert frames_in(same.videos[0]).shape == (5, 32, 128, 3)


@pytest.mark.parametrize("command", [["generate"], ["jobs", "submit"]])
@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["--out=a.png"], "'wan' makes videos: end --out in .mp4"),
        (["--out=a.mp4", "--model=demo"], "'demo' makes images: end --out in .png"),
        (["--out=a.png", "--model=closed"], "'closed' makes videos"),
        (["--out=a.webm"], "for a video in .mp4"),
        (["--out=a.mp4", "--video-format=lossless"], "leave --video-format out"),
        (["--frames=4"], "the nearest is 5"),
    ],
)
def test_an_ending_that_cannot_be_right_is_refused_before_any_work(
    warmkiln, eager, command, words, said
):
    before = len(list(eager.list_jobs()))
    status, out, error = warmkiln(*command, "a", "--size=16x16", "--steps=1", *words)
    assert (bool(status), out, said in error, error.count("\n")) == (True, "", True, 1)
    assert (len(list(eager.list_jobs())), list(Path().iterdir())) == (before, [])


def test_a_file_of_requests_gives_videos_and_images_once(warmkiln, files):
    rows = "prompt,model,frames,video_format", "a,wan,5,", "b,wan,1,lossless", "c,demo,,"
    Path("all.csv").write_text("\n".join(rows))
    words = "generate", "--from=all.csv", "--out=made", "--size=128x32", "--steps=1", "--seed=7"
    assert [warmkiln(*words)[2] for _ in range(2)] == [
        "3 drawn, 0 already there\n",
        "0 drawn, 3 already there\n",
    ]
    made = sorted(Path("made").iterdir())
    assert [each.suffix for each in made] == [".mp4", ".mkv", ".png"]
    assert made[0].read_bytes() == files[0]


def test_models_says_the_lengths(warmkiln):
    assert "832x480, 81 frames (1 + 4n, up to 4093) at 16 fps" in warmkiln("models")[1]


@pytest.mark.slow
def test_compile_and_shapes_know_frames(warmkiln, graph_compiler, video_zoo, tmp_path):
    settings = video_zoo.settings("wan-5b") | {"components": ["denoiser"]}
    with (
        cache_server(tmp_path / "cache") as cache,
        inference_server(tmp_path / "data", cache=cache, demand_report_seconds=1, **settings) as at,
    ):
        picture(0).save("0.png")
        words = "compile", f"--server={at}", "--size=128x32", "--frames"
        for more in ([], ["--init-image=0.png"]):
            status, out, error = warmkiln(*words, "5", "9", *more)
            assert status == 0, error
            assert re.findall(r"128x32, batch 1, (\d+) frames", out) == ["5", "9"]
            assert "the nearest is 9" in warmkiln(*words, "5", "8", *more)[2]
        assert "any size" in warmkiln("engines", f"--server={at}")[1]
        assert warmkiln("generate", "a", *FLAGS, f"--server={at}", "--miss-policy=fail")[0] == 0
        eventually(lambda: "5 frames" in warmkiln("shapes", f"--cache={cache}")[1])
        assert "frames = 5" in warmkiln("shapes", f"--cache={cache}", "--toml")[1]
