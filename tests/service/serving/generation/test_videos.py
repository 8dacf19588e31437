"""Requests for videos through a real server: files, streams, options and refusals."""

import copy
import io
import math
import re
import shutil

import av
import diffusers
import numpy as np
import pytest
from diffusers.pipelines.ltx2.utils import DISTILLED_SIGMA_VALUES
from PIL import Image
from safetensors.torch import load_file, save_file

from tests.support import loras, video_models
from tests.support.checkpoints import WEIGHTS, add_safety_checker
from tests.support.pictures import EQUAL_DB
from tests.support.servers import inference_server
from tests.support.video_zoo import (
    frames_in,
    generate,
    picture,
    request_for,
    sound_in,
    streamed,
    worst_psnr,
)
from tests.support.wan_files import with_makers_names
from tests.support.zoo import seeded
from warmkiln import Client, FailedPreconditionError, InvalidArgumentError, ResourceExhaustedError
from warmkiln.v1 import inference_pb2 as pb
from warmkiln_service.pipeline.stages import filming
from warmkiln_service.serving.generation.run import Run

SAME_DB = EQUAL_DB + 10
MODELS = "wan", "wan-experts", "wan-experts-first", "wan-5b", "ltx2"


@pytest.fixture(scope="module")
def lora_dir(tmp_path_factory):
    return tmp_path_factory.mktemp("loras")


@pytest.fixture(scope="module")
def kiln(video_zoo, lora_dir, tmp_path_factory):
    models = video_zoo.settings(*MODELS)["models"] | {"demo": "demo"}
    models["distilled"] = {"source": models["ltx2"], "distilled": True}
    settings = {"backend": "eager", "models": models, "lora_dir": lora_dir, "memory_budget": "4GiB"}
    server = inference_server(tmp_path_factory.mktemp("videos"), **settings)
    with server as address, Client(address, retries=0) as client:
        assert not client.catalogue().failures
        yield client


def frames_of(kiln, **request):
    response = generate(kiln, **request)
    assert not response.warnings
    return frames_in(response.videos[0])


def test_each_has_the_defaults_of_its_makers(kiln):
    found = {
        m.name: (d.width, d.height, d.frames, d.fps, d.steps, d.guidance_scale, m.frame_step)
        for m, d in ((each, each.defaults) for each in kiln.list_models())
    }
    assert found.items() >= {
        ("wan", (832, 480, 81, 16, 50, 5, 4)),
        ("wan-experts", (1280, 720, 81, 16, 40, 4, 4)),
        ("wan-experts-first", (1280, 720, 81, 16, 40, 3.5, 4)),
        ("wan-5b", (1280, 704, 121, 24, 50, 5, 4)),
        ("ltx2", (768, 512, 121, 24, 30, 3, 8)),
    }
    assert found["demo"][2:4] == (0, 0)


def test_an_mp4_is_what_browsers_play(kiln):
    request = request_for("ltx2", frames=17, fps=29.97)
    exact, (video,) = (
        generate(kiln, **request | {"video_format": f}).videos for f in ("lossless", 0)
    )
    assert (video.mime_type, video.fps, video.has_sound) == ("video/mp4", 29.97, True)
    assert video.data.index(b"moov") < video.data.index(b"mdat")
    with av.open(io.BytesIO(video.data)) as file:
        (frames,), (sound,) = file.streams.video, file.streams.audio
        assert (frames.name, frames.pix_fmt, sound.name) == ("h264", "yuv420p", "aac")
        assert (frames.frames, float(frames.average_rate)) == (17, pytest.approx(29.97))
    # Noise does not survive compression, but its colours do.
    assert np.abs((frames_in(video).astype(int) - frames_in(exact[0])).mean((0, 1, 2))).max() < 2
    (heard, rate), (made, _) = sound_in(video), sound_in(exact[0])
    assert abs(made.shape[1] / rate - 17 / 29.97) < 0.05
    assert np.corrcoef(heard[0, : made.shape[1]], made[0])[0, 1] > 0.5


@pytest.mark.parametrize("model", ["wan", pytest.param("ltx2", marks=pytest.mark.slow)])
def test_a_stream_has_steps_previews_and_each_video_in_chunks(kiln, model):
    request = request_for(model, width=96, batch_size=2, steps=2)
    events = streamed(kiln, 1, **request)
    steps = [(e.step.step, e.step.total) for e in events if e.HasField("step")]
    assert steps == [(1, 4), (2, 4), (3, 4), (4, 4)]
    previews = [image for each in events for image in each.preview.images]
    assert [(each.seed, each.width, each.height) for each in previews] == [
        (seed, 96, 64) for seed in (7, 7, 8, 8)
    ]
    assert len({Image.open(io.BytesIO(each.data)).tobytes() for each in previews}) == 4
    done = events[-1].done
    assert done.usage.output_pixels == 2 * 96 * 64 * 9
    assert min(done.timings.decode_seconds, done.timings.image_encoding_seconds) > 0
    for index, video in enumerate(done.videos):
        chunks = (e.video_chunk.data for e in events if e.video_chunk.index == index)
        (alone,) = generate(kiln, **request | {"batch_size": 1, "seed": 7 + index}).videos
        assert (video.data, video.seed, b"".join(chunks)) == (b"", 7 + index, alone.data)


@pytest.mark.slow
def test_a_long_video_comes_in_several_chunks_and_from_a_job(kiln):
    request = request_for("wan", width=192, height=128, frames=33, steps=1)
    chunks = [e.video_chunk.data for e in streamed(kiln, 0, **request) if e.video_chunk.data]
    assert len(chunks) > 1
    assert max(map(len, chunks)) <= 1 << 20
    job = kiln.submit_job(**request)
    *_, ended = kiln._stub.WatchJob(pb.WatchJobRequest(id=job.id, omit_data=True))
    assert [(each.frames, each.data) for each in ended.response.videos] == [(33, b"")]
    stored = kiln._stub.DownloadJob(pb.DownloadJobRequest(id=job.id))
    assert b"".join(each.video_chunk.data for each in stored) == b"".join(chunks)


def test_every_call_of_both_experts_goes_through_compute(kiln, monkeypatch):
    parts = []
    compute = Run._compute

    def noted(run, call, *others):
        parts.append(call.component.part)
        return compute(run, call, *others)

    monkeypatch.setattr(Run, "_compute", noted)
    generate(kiln, **request_for("wan-experts", frames=1, steps=4))
    assert parts == ["transformer"] * 4 + ["transformer_2"] * 4


def euler(pipeline):
    pipeline.scheduler = diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0)


def shifted(pipeline):
    pipeline.scheduler = video_models.unipc(8.0)


def unshifted(pipeline):
    pipeline.scheduler = diffusers.FlowMatchEulerDiscreteScheduler()


UNGUIDED = {
    **dict.fromkeys(("guidance_scale", "audio_guidance_scale"), 1),
    **dict.fromkeys(("modality_scale", "audio_modality_scale"), 1),
    **dict.fromkeys(("guidance_rescale", "audio_guidance_rescale"), 0),
}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "options", "arguments", "change"),
    [
        ("wan", {"negative_prompt": "blue"}, {"negative_prompt": "blue"}, None),
        ("wan", {"guidance_scale": 1}, {"guidance_scale": 1}, None),
        ("wan", {"scheduler": "euler"}, {}, euler),
        ("wan", {"flow_shift": 8}, {}, shifted),
        ("wan-experts", {"guidance_scale_2": 9}, {"guidance_scale_2": 9}, None),
        ("wan-experts", {"guidance_scale": 9}, {"guidance_scale": 9, "guidance_scale_2": 9}, None),
        ("ltx2", {"fps": 8}, {"frame_rate": 8}, None),
        ("ltx2", {"guidance_rescale": 0}, {"guidance_rescale": 0}, None),
        ("ltx2", {"guidance_scale": 1}, UNGUIDED, None),
        (
            "ltx2",
            {"model": "distilled", "steps": 8},
            UNGUIDED | {"sigmas": DISTILLED_SIGMA_VALUES},
            unshifted,
        ),
    ],
)
def test_an_option_does_what_it_does_in_diffusers(
    kiln, video_zoo, model, options, arguments, change
):
    request = request_for(model)
    pipeline = copy.copy(video_zoo.pipeline(model))
    if change:
        change(pipeline)
    expected, _ = video_zoo.film(**request, pipeline=pipeline, arguments=arguments)
    assert worst_psnr(expected, video_zoo.film(**request)[0]) < SAME_DB - 5
    assert worst_psnr(frames_of(kiln, **request | options), expected) >= SAME_DB + 5


@pytest.mark.slow
@pytest.mark.parametrize("scheduler", ["unipc", "euler_simple", "res_multistep", "lcm"])
@pytest.mark.parametrize("model", ["wan-experts", "ltx2"])
def test_other_samplers_repeat_and_differ(kiln, model, scheduler):
    request = request_for(model, scheduler=scheduler, steps=4)
    first = frames_of(kiln, **request)
    assert (first == frames_of(kiln, **request)).all()
    assert (first != frames_of(kiln, **request | {"scheduler": "er_sde"})).any()


@pytest.mark.parametrize(
    ("name", "expert", "experts"),
    [
        ("style_low_noise", "", ["transformer_2"]),
        *(
            pytest.param(*each, marks=pytest.mark.slow)
            for each in [
                ("StyleHighNoise", "", ["transformer"]),
                ("plain", "", ["transformer", "transformer_2"]),
                ("misnamed_high_noise", "low_noise", ["transformer_2"]),
            ]
        ),
    ],
)
def test_a_lora_changes_its_expert_alone(kiln, video_zoo, lora_dir, name, expert, experts):
    pipeline = copy.copy(video_zoo.pipeline("wan-experts"))
    for part in experts:
        setattr(pipeline, part, copy.deepcopy(getattr(pipeline, part)))
        with seeded():
            tensors = loras.trained(
                getattr(pipeline, part), [*loras.ATTENTION, "net.2", "time_proj"]
            )
    named = {f"diffusion_model.{key}": each for key, each in with_makers_names(tensors).items()}
    loras.save(named, lora_dir / f"{name}.safetensors")
    request = request_for("wan-experts", frames=5)
    expected, _ = video_zoo.film(**request, pipeline=pipeline)
    assert worst_psnr(expected, video_zoo.film(**request)[0]) < EQUAL_DB
    made = frames_of(kiln, **request, loras=[{"name": name, "expert": expert}])
    assert worst_psnr(made, expected) >= SAME_DB
    with pytest.raises(InvalidArgumentError, match="has one denoiser") as caught:
        generate(kiln, **request_for("wan"), loras=[{"name": name, "expert": "low_noise"}])
    assert caught.value.field == "loras[0].expert"


@pytest.mark.slow
@pytest.mark.parametrize(("model", "stretches"), [("wan", 1), ("wan-experts", 2), ("ltx2", 1)])
def test_the_step_cache_skips_steps_and_starts_again_for_each_expert(kiln, model, stretches):
    request = request_for(model, steps=20)
    exact = frames_of(kiln, **request)
    never, always = (generate(kiln, **request, step_cache_threshold=each) for each in (1e-9, 1))
    assert (never.skipped_steps, worst_psnr(frames_in(never.videos[0]), exact)) == (0, math.inf)
    assert 5 < always.skipped_steps <= 20 - stretches
    assert 15 < worst_psnr(frames_in(always.videos[0]), exact) < math.inf


def test_a_given_frame_sets_the_proportions_and_not_the_area(kiln, monkeypatch):
    shapes = []

    def run(stage, job, hooks, batch):
        shapes.append((job.passes[0].image.size, job.request_shape.shape.frames))
        return batch

    monkeypatch.setattr(filming.Film, "run", run)
    generate(kiln, model="wan-5b", init_image=picture(0, (300, 400)), frames=5)
    generate(kiln, model="wan-5b", init_image=picture(0, (300, 400)), width=96)
    assert shapes == [((832, 1088), 5), ((96, 128), 121)]


@pytest.mark.parametrize(
    ("model", "options", "field", "message"),
    [
        ("wan", {"frames": 16}, "frames", "in steps of 4; the nearest is 17"),
        ("ltx2", {"frames": 1}, "frames", "the nearest is 9"),
        ("wan", {"frames": -3}, "frames", "the nearest is 1"),
        ("wan", {"frames": 2**31 - 1}, "frames", "the nearest is 1021"),
        ("wan", {"frames": 201, "width": 1920, "height": 1088}, "frames", "at most 141 frames"),
        ("wan", {"fps": 500}, "fps", "the nearest is 120"),
        ("wan", {"fps": math.nan}, "fps", "from 1 to 120"),
        ("wan", {"video_format": 9}, "video_format", "knows 0 to 2"),
        ("wan", {"init_image": picture(0)}, "init_image", "takes no first frame"),
        ("wan-5b", {"init_image": picture(0), "last_image": picture(0)}, "last_image", "no last"),
        ("wan-experts-first", {"init_image": None}, "init_image", "needs the video's first frame"),
        ("wan-experts-first", {"last_image": picture(0), "frames": 1}, "frames", "no room"),
        ("ltx2", {"last_image": b"not a picture"}, "last_image", "is damaged"),
        ("wan", {"hires": 2}, "hires", "makes videos"),
        ("wan", {"upscale": "any"}, "upscale", "makes videos"),
        ("ltx2", {"mask_image": picture(0)}, "mask_image", "makes videos"),
        ("wan", {"model": "demo"}, "frames", "makes images"),
    ],
)
def test_bad_input_is_refused_with_its_field(kiln, model, options, field, message):
    with pytest.raises(InvalidArgumentError, match=message) as caught:
        generate(kiln, **request_for(model) | options)
    assert caught.value.field == field


@pytest.mark.parametrize(
    "options", [{"image_format": "jpeg"}, {"guidance_scale_2": 2}, {"strength": 0.5}]
)
def test_a_field_with_no_effect_is_named(kiln, options):
    response = generate(kiln, **request_for("wan", frames=1, steps=1, **options))
    assert [each.split()[0] for each in response.warnings] == list(options)


@pytest.mark.slow
def test_what_the_budget_has_no_room_for_is_refused_before_any_step(video_zoo, tmp_path):
    model = "wan-experts-first"
    settings = video_zoo.settings(model) | {"backend": "eager", "memory_budget": "8MiB"}
    with inference_server(tmp_path, **settings) as address, Client(address, retries=0) as kiln:
        with pytest.raises(ResourceExhaustedError, match="ask for a smaller width") as caught:
            generate(kiln, **request_for(model, width=256, height=256))
        assert caught.value.field == "width"
        with pytest.raises(ResourceExhaustedError, match=r"at most \d+ frames") as caught:
            generate(kiln, **request_for(model, width=48, height=48, frames=1001))
        assert caught.value.field == "frames"
        assert not kiln.server_info().residents
        most = int(re.search(r"at most (\d+)", str(caught.value))[1])
        fitting = request_for(model, width=48, height=48, frames=most, steps=1, guidance_scale=1)
        assert generate(kiln, **fitting).videos[0].frames == most


@pytest.mark.slow
def test_a_safety_checker_sees_every_frame_before_anything_is_sent(
    video_zoo, tmp_path, monkeypatch
):
    video_zoo.pipeline("wan")
    folder = shutil.copytree(video_zoo.home / "wan", tmp_path / "wan")
    add_safety_checker(folder, threshold=2)
    seen = []
    kind = diffusers.pipelines.stable_diffusion.safety_checker.StableDiffusionSafetyChecker
    forward = kind.forward

    def catches_the_last(checker, clip_input, images):
        images, verdicts = forward(checker, clip_input, images)
        seen.extend(verdicts)
        return images, [*verdicts[:-1], len(seen) == 2 * 17]

    monkeypatch.setattr(kind, "forward", catches_the_last)
    server = inference_server(tmp_path, backend="eager", models={"wan": str(folder)})
    request = request_for("wan", frames=17)
    with server as address, Client(address) as kiln:
        (passed,) = generate(kiln, **request).videos
        events = streamed(kiln, 1, **request)
    assert (passed.safety, seen) == (pb.SAFETY_PASSED, [False] * 2 * 17)
    assert worst_psnr(frames_in(passed), video_zoo.film(**request)[0]) >= SAME_DB
    assert not any(each.HasField("preview") for each in events)
    (caught,) = events[-1].done.videos
    caught.data = b"".join(each.video_chunk.data for each in events)
    assert (caught.safety, caught.frames, frames_in(caught).max()) == (pb.SAFETY_BLOCKED, 17, 0)
    assert events[-1].done.warnings[-1].startswith("video 0 is black")


@pytest.mark.slow
def test_nan_from_the_vae_is_an_error_and_no_black_video(video_zoo, tmp_path):
    video_zoo.pipeline("wan")
    folder = shutil.copytree(video_zoo.home / "wan", tmp_path / "wan")
    tensors = load_file(file := folder / "vae" / WEIGHTS)
    save_file(
        tensors | {"decoder.conv_out.bias": tensors["decoder.conv_out.bias"] * math.nan}, file
    )
    server = inference_server(tmp_path, backend="eager", models={"wan": str(folder)})
    refused = pytest.raises(FailedPreconditionError, match="NaN or infinity in its frames")
    with server as address, Client(address) as kiln, refused:
        generate(kiln, **request_for("wan"))
