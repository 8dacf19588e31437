"""Eager requests through a real server, against diffusers' own pipeline."""

import io
import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import diffusers
import grpc
import pytest
import torch
from PIL import Image
from transformers import CLIPTextModel

from tests.support import checkpoints
from tests.support.pictures import (
    COLOURS,
    EQUAL_DB,
    SHAPES,
    describe,
    diffusers_pipeline,
    oracle,
    outcomes,
    psnr,
)
from tests.support.samplers import ThirdOrderSde
from tests.support.servers import inference_server
from warmkiln import Client, FailedPreconditionError, InvalidArgumentError
from warmkiln.v1 import inference_pb2 as pb
from warmkiln.v1.inference_pb2_grpc import InferenceServiceStub
from warmkiln_service.pipeline import schedulers
from warmkiln_service.serving.generation import generator

PROMPT = "a blue triangle"
SDE = {"algorithm_type": "sde-dpmsolver++"}
SCHEDULERS = {
    "default": ("EulerAncestralDiscreteScheduler", {}),
    "euler": ("EulerDiscreteScheduler", {}),
    "euler_a": ("EulerAncestralDiscreteScheduler", {}),
    "heun": ("HeunDiscreteScheduler", {}),
    "ddim": ("DDIMScheduler", {"clip_sample": False}),
    "dpmpp_2m": ("DPMSolverMultistepScheduler", {}),
    "dpmpp_2m_sde": ("DPMSolverMultistepScheduler", SDE),
    "dpmpp_3m_sde": ("DPMSolverMultistepScheduler", SDE | {"solver_order": 3}),
    "dpmpp_sde": ("DPMSolverSDEScheduler", {}),
    "unipc": ("UniPCMultistepScheduler", {}),
    "lcm": ("LCMScheduler", {}),
}


@pytest.mark.slow
def test_nine_in_ten_demo_pictures_show_what_was_asked(eager):
    right = []
    for seed, asked in enumerate(itertools.product(COLOURS, SHAPES)):
        result = eager.generate("a {} {}".format(*asked), seed=100 * seed, batch_size=4)
        right += [describe(image) == asked for image in result.images]
    assert sum(right) >= 0.9 * len(right), f"{sum(right)} of {len(right)}"


def test_the_measurement_refuses_other_pictures():
    triangle = oracle(PROMPT, 1)
    assert describe(triangle) == ("blue", "triangle")
    pair = Image.new("RGB", (256, 128))
    for left in (0, 128):
        pair.paste(triangle, (left, 0))
    blank, noise = Image.new("RGB", (64, 64), "white"), Image.effect_noise((64, 64), 90)
    for other in (triangle.rotate(180), pair, blank, noise.convert("RGB")):
        assert describe(other) is None


QUICK = *SCHEDULERS, "dpmpp_2m_karras", "dpmpp_3m_sde_exponential", "euler_beta"
SPACED = [
    f"{sampler}_{spacing}"
    for sampler in SCHEDULERS
    if sampler not in ("default", "euler_a", "ddim", "lcm")
    for spacing in ("karras", "exponential", "beta")
]


@pytest.mark.parametrize(
    "name",
    [pytest.param(n, marks=[pytest.mark.slow] * (n not in QUICK)) for n in (*SCHEDULERS, *SPACED)],
)
def test_each_scheduler_equals_diffusers_for_each_image_of_a_batch(eager, name):
    sampler, _, spacing = name.rpartition("_") if name not in SCHEDULERS else (name, "", "")
    kind, settings = SCHEDULERS[sampler]
    settings = settings | ({f"use_{spacing}_sigmas": True} if spacing else {})
    pipeline, size = diffusers_pipeline(), {"width": 64, "height": 64, "steps": 6}
    config, result = (
        pipeline.scheduler.config,
        eager.generate(PROMPT, seed=5, batch_size=2, scheduler=name, **size),
    )
    assert result.seeds == [5, 6]
    assert psnr(*result.images) < 30
    for image, seed in zip(result.images, result.seeds, strict=True):
        own = {"noise_sampler_seed": seed} if sampler == "dpmpp_sde" else {}
        chosen = ThirdOrderSde if sampler == "dpmpp_3m_sde" else getattr(diffusers, kind)
        pipeline.scheduler = chosen.from_config(config, **settings, **own)
        assert psnr(image, oracle(PROMPT, seed, pipeline, **size)) >= EQUAL_DB
    if spacing:
        assert (
            psnr(image, eager.generate(PROMPT, seed=6, scheduler=sampler, **size).images[0])
            < EQUAL_DB
        )


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("Euler a", "euler_a"),
        ("euler_ancestral", "euler_a"),
        ("DPM++ 2M Karras", "dpmpp_2m_karras"),
        ("dpm++ sde, KARRAS", "dpmpp_sde_karras"),
        ("dpmpp_3m_sde_gpu/exponential", "dpmpp_3m_sde_exponential"),
        (" Heun normal", "heun_normal"),
        ("uni_pc_bh2 beta", "unipc_beta"),
        ("Euler a Karras", "euler_a_karras"),
        ("DPM++ 2M Automatic", "dpmpp_2m_karras"),
        ("DPM++ 2M SDE Heun", "DPM++ 2M SDE Heun"),
    ],
)
def test_a_sampler_goes_by_its_name_in_other_tools(eager, theirs, ours):
    assert schedulers.canonical(theirs) == ours
    request = {"prompt": "a", "seed": 1, "steps": 2, "width": 8, "height": 8}
    if ours in schedulers.NAMES:
        assert (
            eager.generate(**request, scheduler=theirs).files
            == eager.generate(**request, scheduler=ours).files
        )
    else:
        with pytest.raises(InvalidArgumentError, match="unknown scheduler"):
            eager.generate(**request, scheduler=theirs)


@pytest.mark.parametrize(
    "options",
    [
        {"width": 104, "height": 136},
        {"width": 8, "height": 8},
        {"guidance_scale": 0.0},
        {"guidance_scale": 1.0},
        {"guidance_scale": 8.0},
        {"negative_prompt": "a blue square"},
    ],
    ids=str,
)
def test_each_option_changes_the_image_as_in_diffusers(eager, options):
    (image,) = eager.generate(PROMPT, seed=0, steps=4, **options).images
    plain = oracle(PROMPT, 0, steps=4)
    assert image.size != plain.size or psnr(image, plain) < EQUAL_DB
    assert psnr(image, oracle(PROMPT, 0, steps=4, **options)) >= EQUAL_DB


def test_sd2_equals_diffusers(eager):
    pipeline = diffusers_pipeline(eager.sources["sd2"])
    expected = oracle(PROMPT, 3, pipeline, steps=4, guidance_scale=7.5)
    assert psnr(expected, oracle("red", 3, pipeline, steps=4, guidance_scale=7.5)) < EQUAL_DB
    assert psnr(eager.generate(PROMPT, model="sd2", seed=3, steps=4).images[0], expected) > 60


@pytest.mark.parametrize("options", [{}, {"negative_prompt": "red", "width": 96, "height": 48}])
def test_sdxl_equals_diffusers(eager, options):
    pipeline = diffusers_pipeline(eager.sources["sdxl"])
    result = eager.generate(PROMPT, model="sdxl", seed=3, steps=4, batch_size=2, **options)
    expected = oracle(PROMPT, 4, pipeline, steps=4, guidance_scale=5, **options)
    assert psnr(expected, oracle("red", 4, pipeline, steps=4, guidance_scale=5, **options)) < 50
    assert psnr(result.images[1], expected) > 60


def test_recent_prompts_are_encoded_once_and_for_their_own_model(eager, tmp_path):
    encoded = []

    def count(module, inputs):
        encoded.extend([module] * isinstance(module, CLIPTextModel))

    def encodings(prompt, model="demo"):
        before = len(encoded)
        kiln.generate(prompt, model=model, steps=1, guidance_scale=1)
        return len(encoded) - before

    models = {"demo": "demo", "sd2": eager.sources["sd2"]}
    with (
        torch.nn.modules.module.register_module_forward_pre_hook(count),
        inference_server(tmp_path, backend="eager", models=models, max_cached_prompts=2) as address,
        Client(address) as kiln,
    ):
        prompts = "red", "blue", "red", "green", "red", "blue"
        assert list(map(encodings, prompts)) == [1, 1, 0, 1, 0, 1]
        full = "red " * 75  # with no padding, both models read the same tokens
        assert [encodings(full), encodings(full, "sd2"), encodings(full)] == [1, 1, 0]


def test_a_request_runs_while_anothers_image_is_encoded(eager, monkeypatch):
    encoding, may_finish, encode = threading.Event(), threading.Event(), generator.encode

    def held(image, image_format, seed, *text):
        if seed == 1:
            encoding.set()
            assert may_finish.wait(60)
        return encode(image, image_format, seed, *text)

    monkeypatch.setattr(generator, "encode", held)
    with ThreadPoolExecutor(1) as caller:
        first = caller.submit(eager.generate, PROMPT, seed=1, steps=1)
        assert encoding.wait(60)
        assert eager.generate(PROMPT, seed=2, steps=1).images
        assert not first.done()
        may_finish.set()
    assert first.result().images


def test_a_model_that_embeds_guidance_equals_diffusers(tmp_path):
    folder = checkpoints.write_tiny_sd2(tmp_path / "lcm", time_cond_proj_dim=16)
    with inference_server(tmp_path, backend="eager", models={"m": str(folder)}) as address:
        result = Client(address).generate(PROMPT, seed=3, steps=2, guidance_scale=5)
    assert not result.engines[0].shape.guided
    expected = oracle(PROMPT, 3, diffusers_pipeline(folder), steps=2, guidance_scale=5)
    assert psnr(result.images[0], expected) > 60


@pytest.mark.parametrize(("count", "padded"), [(75, 77), (76, 154), (151, 231)])
def test_no_token_of_a_long_prompt_is_cut(eager, count, padded):
    words = ["red"] * (count - 1)
    result, other = (
        eager.generate(" ".join([*words, last]), seed=1, steps=4) for last in ("circle", "square")
    )
    assert (result.engines[0].shape.prompt_tokens, result.warnings) == (padded, [])
    assert result.images[0].tobytes() != other.images[0].tobytes()
    pipeline, words = diffusers_pipeline(), [*words, "circle"]

    def embed(pieces):
        return torch.cat([pipeline.encode_prompt(each, "cpu", 1, False)[0] for each in pieces], 1)

    pieces = [" ".join(words[at : at + 75]) for at in range(0, count, 75)]
    embeds = {"prompt_embeds": embed(pieces), "negative_prompt_embeds": embed([""] * len(pieces))}
    assert psnr(result.images[0], oracle(None, 1, pipeline, steps=4, **embeds)) >= EQUAL_DB


def test_requests_at_once_equal_their_solo_results(eager):
    def draw(seed):
        name = ("unipc", "dpmpp_2m_sde", "default")[seed % 3]
        return eager.generate(PROMPT + " red" * 20 * seed, seed=seed, steps=5, scheduler=name).files

    with ThreadPoolExecutor(6) as callers:
        assert list(callers.map(draw, range(6))) == list(map(draw, range(6)))


def test_the_unary_reply_says_what_ran(eager):
    with grpc.insecure_channel(eager.address) as channel:
        request = pb.GenerateRequest(prompt=PROMPT, steps=2, guidance_scale=1, negative_prompt="x")
        reply = InferenceServiceStub(channel).Generate(request, metadata=[("x-request-id", "r 1")])
    (image,) = reply.images
    assert (image.mime_type, image.width, image.height) == ("image/png", 128, 128)
    assert image.seed < 2**53
    assert eager.generate(PROMPT, steps=2, guidance_scale=1, seed=image.seed).files == [image.data]
    assert (reply.request_id, reply.replica) == ("r 1", eager.server_info().replica)
    assert reply.model_hash == eager.list_models()[0].model_hash
    assert [use.component for use in reply.engines] == ["denoiser", "vae_decoder"]
    assert outcomes(reply.engines) == ["EAGER", "EAGER"]
    assert reply.warnings == ["negative_prompt had no effect, because guidance is off"]
    parts = {field.name: seconds for field, seconds in reply.timings.ListFields()}
    assert parts.pop("total_seconds") == pytest.approx(sum(parts.values()))
    assert {f"{name}_seconds" for name in ("text", "denoise", "decode")} < parts.keys()


@pytest.mark.parametrize("name", ["jpeg", "webp"])
def test_lossy_formats_hold_the_same_picture(eager, name):
    (image,) = eager.generate(PROMPT, seed=1, steps=4, image_format=name).images
    assert image.format == name.upper()
    assert psnr(image, oracle(PROMPT, 1, steps=4)) > 30


def test_the_stream_reports_steps_and_previews(eager):
    events = []
    result = eager.generate(PROMPT, seed=1, steps=6, preview_every=3, on_event=events.append)
    kinds = [event.WhichOneof("event") for event in events]
    assert kinds == ["queued", *(["step"] * 3 + ["preview"]) * 2]
    assert [(e.step.step, e.step.total) for e in events if e.HasField("step")] == [
        (step, 6) for step in range(1, 7)
    ]
    preview = Image.open(io.BytesIO(events[-1].preview.images[0].data))
    others = [eager.generate(f"a {name} square", seed=1, steps=6).images[0] for name in COLOURS]
    assert psnr(preview, result.images[0]) > max(psnr(preview, each) for each in others)
    assert result.files == eager.generate(PROMPT, seed=1, steps=6).files


def test_a_caller_who_leaves_stops_the_work(tmp_path, monkeypatch):
    steps, forward = [], diffusers.UNet2DConditionModel.forward

    def counted(*arguments, **keywords):
        steps.append(1)
        return forward(*arguments, **keywords)

    def leave(event):
        if event.HasField("step"):
            raise KeyboardInterrupt

    monkeypatch.setattr(diffusers.UNet2DConditionModel, "forward", counted)
    with inference_server(tmp_path, backend="eager", max_running_requests=1) as address:
        with pytest.raises(KeyboardInterrupt):
            Client(address).generate(PROMPT, steps=150, batch_size=8, on_event=leave)
        Client(address).generate(PROMPT, steps=1)
    assert len(steps) < 100


def test_nan_is_an_error_and_not_a_black_image(demo_copy, tmp_path):
    checkpoints.edit_weights(
        demo_copy / "vae" / checkpoints.WEIGHTS,
        lambda tensors: tensors["decoder.conv_out.bias"].fill_(float("nan")),
    )
    with (
        inference_server(tmp_path, backend="eager", models={"m": str(demo_copy)}) as address,
        pytest.raises(FailedPreconditionError, match="vae_decoder of m gave NaN"),
    ):
        Client(address).generate(PROMPT, steps=1)


@pytest.mark.parametrize(("threshold", "caught"), [(2.0, False), (-2.0, True)])
def test_a_checkpoints_safety_checker_runs(demo_copy, tmp_path, threshold, caught):
    checkpoints.add_safety_checker(demo_copy, threshold)
    with inference_server(tmp_path, backend="eager", models={"m": str(demo_copy)}) as address:
        result = Client(address).generate(PROMPT, steps=1)
    assert (result.images[0].getbbox() is None, result.blocked) == (caught, [caught])
    assert ["safety checker" in warning for warning in result.warnings] == [True] * caught
